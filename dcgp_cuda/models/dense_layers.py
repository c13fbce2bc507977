"""A dense ARD layer: a patch layer on 1×1 images whose channels were divided by lengthscales."""

import math

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.arguments import Prior
from .kernel import ard_rbf
from .layers import PatchGP

JITTER = 1e-6  # absolute: tables are standardised, and held in float64
MIN_NOISE = 1e-6
_MAX_GROWTH = 1e4  # of rounding errors, in a factorisation without pivots

Posterior = tuple[Tensor, Tensor, Tensor, Tensor | None]  # as `ops.whitened_conditional` takes it


def _signed_root(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A lower triangle T and signs d with Tᵀ diag(d) T = matrix, which need not be definite."""
    rest, root = matrix.clone(), torch.zeros_like(matrix)
    for i in reversed(range(len(matrix))):
        row, pivot = rest[i, : i + 1], rest[i, i]
        root[i, : i + 1] = row / pivot.abs().sqrt()
        rest[:i, :i].addr_(row[:i], row[:i] / -pivot)
    return root, rest.diagonal().sign()


class DenseLayer(PatchGP):
    """R functions of a row, each with Gaussian noise of its own. z is given as (M, D).

    `mean_map`, of shape (D, R), is a fixed linear mean.
    """

    mean_map: Tensor | None
    printed = ()  # it has no patches

    def __init__(
        self,
        z: Tensor,
        outputs: int,
        *,
        variance: float = 1.0,
        noise: float = 0.01,
        q_std: float = 0.1,
        full: bool = True,
        jitter: float = JITTER,
        mean_map: Tensor | None = None,
    ) -> None:
        super().__init__(
            z[:, :, None, None],
            outputs,
            lengthscale=z.new_ones(z.shape[1]),
            variance=variance,
            q_std=q_std,
            full=full,
            stride=1,
            padding=0,
            jitter=jitter,
        )
        self.log_noise = nn.Parameter(z.new_full((outputs,), math.log(noise)))
        self.register_buffer("mean_map", mean_map)

    @property
    def noise(self) -> Tensor:
        """The variance of each output's noise."""
        return self.log_noise.exp() + MIN_NOISE

    def prior(self) -> Prior:
        return Prior(self.z / self.lengthscale[:, None, None], None, self.log_variance, self.jitter)

    def posterior(self) -> Posterior:
        return self.whitener(self.z.dtype), self.q_mu, self.log_q_diag.exp(), self.q_lower

    @torch.no_grad()
    def quick_posterior(self) -> Posterior:
        """The same function at half of the cost for a row, if it has one output and a full S.

        With Tᵀ diag(d) T = I − SSᵀ, the whitener T L⁻¹ goes with the diagonal S² = 1 − d.
        """
        whitener, q_mu, _, q_lower = plain = self.posterior()
        if q_lower is None or len(q_mu) > 1:
            return plain
        (s,) = self.q_sqrt
        root, signs = _signed_root(torch.eye(len(s)).to(s) - s @ s.T)
        if not root.square().sum(0).max() < _MAX_GROWTH:  # NaN too
            return plain
        q_mu = torch.linalg.solve_triangular(root, q_mu, upper=False, left=False)
        return root @ whitener, q_mu, (1 - signs).sqrt()[None], None

    def forward(self, x: Tensor, posterior: Posterior | None = None) -> tuple[Tensor, Tensor]:
        """The marginal mean and variance without the noise, both (..., R), for rows (..., D)."""
        z, images = self.prior().z, (x / self.lengthscale).flatten(0, -2)[:, :, None, None]
        posterior = posterior or self.posterior()
        moments = ops.whitened_conditional(images, z, *posterior, 1.0, self.variance)
        mean, var = (moment.view(*x.shape[:-1], len(self.q_mu)) for moment in moments)
        return mean if self.mean_map is None else mean + x @ self.mean_map, var

    def features(self, x: Tensor) -> Tensor:
        """a = L⁻¹ k(Z, row) as (N, M)."""
        k = ard_rbf(x, self.z.flatten(1), self.lengthscale, self.variance)
        return k @ self.whitener(k.dtype).T

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (R, N) and the covariance (R, N, N) of an output layer, noise included."""
        a = self.features(x)
        spread, noise = a @ self.q_sqrt, self.noise[:, None].expand(-1, len(x)).diag_embed()
        open_part = ard_rbf(x, x, self.lengthscale, self.variance) - a @ a.T
        return self.q_mu @ a.T, open_part + spread @ spread.mT + noise

    def draw(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """One draw of the functions for each of G groups of rows: (G, P, D) to (G, P, R)."""

        def normal(*shape: int) -> Tensor:
            device = x.device if generator is None else generator.device
            return torch.randn(shape, generator=generator, device=device).to(x)

        groups, rows, _ = x.shape
        if rows == 1:
            mean, var = self(x)
            return torch.addcmul(mean, (var + 1e-12).sqrt(), normal(*mean.shape))
        # f = aᵀv for a draw of v, and what the inducing points leave open, with covariance K − aᵀa.
        a = self.features(x.flatten(0, 1)).unflatten(0, (groups, rows))
        noise, q_sqrt = normal(groups, *self.q_mu.shape), self.q_sqrt
        spread = q_sqrt * noise if q_sqrt.ndim == 2 else torch.einsum("rij,grj->gri", q_sqrt, noise)
        scaled = (x - x[:, :1]) / self.lengthscale
        norms = scaled.square().sum(-1, keepdim=True)
        prior = self.variance * (scaled @ scaled.mT - 0.5 * (norms + norms.mT)).exp()
        eye = torch.eye(rows, device=x.device)
        lower, failed = torch.linalg.cholesky_ex(prior - a @ a.mT + JITTER * eye)
        f = a @ (self.q_mu + spread).mT + lower @ normal(groups, rows, len(self.q_mu))
        f = f.where(failed[:, None, None] == 0, torch.nan)
        return f if self.mean_map is None else f + x @ self.mean_map
