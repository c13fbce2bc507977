"""A dense ARD layer: a patch layer on 1×1 images whose channels were divided by lengthscales."""

import math

import torch
from torch import Tensor, nn

from ..modules import noise_on
from ..ops.arguments import Prior
from ..ops.update import ParameterGroup
from .sparse import Rates, SparseGP

JITTER = 1e-6  # absolute: tables are standardised, and held in float64
MIN_NOISE = 1e-6
_HELD_NOISE = 0.3  # the fraction of a run for which the noise keeps its low first value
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


class DenseLayer(SparseGP):
    """R Gaussian processes of a row of D inputs, each with Gaussian noise of its own.

    The covariance function has a lengthscale for each input, which is known as automatic relevance
    determination (ARD). They all start at one.

    Args:
        z: The inducing points to start from, (M, D).
        outputs: The number of functions, R.
        variance: The covariance function's variance at the start.
        noise: The noise's variance at the start.
        q_std: The posterior starts as N(0, q_std² I).
        full: Whether the posterior's covariance is full, and not diagonal.
        jitter: What is added to the diagonal of k(Z, Z).
        mean_map: A fixed linear mean function, (D, R).
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".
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
        kernel: str = "rbf",
    ) -> None:
        patches = z[:, :, None, None]
        super().__init__(
            patches, outputs, 1.0, variance, q_std, full, jitter, kernel=kernel, ard=True
        )
        self.log_noise = nn.Parameter(z.new_full((outputs,), math.log(noise)))
        self.register_buffer("mean_map", mean_map)

    @property
    def noise(self) -> Tensor:
        """The variance of each output's noise, (R,)."""
        return self.log_noise.exp() + MIN_NOISE

    def prior(self) -> Prior:
        """Give what k(Z, Z) depends on, with Z already divided by the lengthscales."""
        scaled = self.z / self.lengthscale[:, None, None]
        return Prior(scaled, None, self.kernel.log_variance, self.jitter, kernel=self.kernel.name)

    def posterior(self, whitener: Tensor | None = None) -> Posterior:
        """Give L⁻¹, the whitened means, S's diagonal and the rest of S, as `forward` takes them."""
        return self.given_or_own(whitener), self.q_mu, self.log_q_diag.exp(), self.q_lower

    def parameter_groups(self, rates: Rates) -> dict[nn.Parameter, ParameterGroup]:
        """Hold the noise at first, or it would explain what the functions have yet to learn."""
        return {self.log_noise: rates.group()._replace(held=_HELD_NOISE)}

    @torch.no_grad()
    def quick_posterior(self) -> Posterior:
        """Give an equal `posterior` that costs half as much a row, for one output and a full S.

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
        """Compute the mean and variance of each function, without the noise.

        Args:
            x: The rows, (..., D).
            posterior: The result of `posterior()`, if it has already been computed.

        Returns:
            The mean and the variance, both (..., R).
        """
        z, images = self.prior().z, (x / self.lengthscale).flatten(0, -2)[:, :, None, None]
        posterior = posterior or self.posterior()
        moments = self.operators.whitened_conditional(
            images, z, *posterior, 1.0, self.variance, kernel=self.kernel.name
        )
        mean, var = (moment.view(*x.shape[:-1], len(self.q_mu)) for moment in moments)
        return mean if self.mean_map is None else mean + x @ self.mean_map, var

    def features(self, x: Tensor, whitener: Tensor | None = None) -> Tensor:
        """Compute a = L⁻¹ k(Z, row) as (N, M), for (N, D) rows."""
        return self.kernel_matrix(x, self.z.flatten(1)) @ self.given_or_own(whitener).T

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute an output layer's (R, N) mean and (R, N, N) covariance, noise included."""
        a = self.features(x)
        spread, noise = a @ self.q_sqrt, self.noise[:, None].expand(-1, len(x)).diag_embed()
        open_part = self.kernel_matrix(x, x) - a @ a.T
        return self.q_mu @ a.T, open_part + spread @ spread.mT + noise

    def draw(
        self, x: Tensor, generator: torch.Generator | None = None, whitener: Tensor | None = None
    ) -> Tensor:
        """Sample the functions, without the noise, jointly over each of G groups of P rows.

        Args:
            x: The rows, (G, P, D).
            generator: The source of randomness, if not the usual one.
            whitener: This layer's L⁻¹, if it has already been computed.

        Returns:
            The values, (G, P, R).
        """

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, **noise_on(x.device, generator)).to(x)

        groups, rows, _ = x.shape
        if rows == 1:
            mean, var = self(x, self.posterior(whitener))
            return torch.addcmul(mean, (var + 1e-12).sqrt(), normal(*mean.shape))
        # f = aᵀv for a draw of v, and what the inducing points leave open, with covariance K − aᵀa.
        a = self.features(x.flatten(0, 1), whitener).unflatten(0, (groups, rows))
        noise, q_sqrt = normal(groups, *self.q_mu.shape), self.q_sqrt
        spread = q_sqrt * noise if q_sqrt.ndim == 2 else torch.einsum("rij,grj->gri", q_sqrt, noise)
        scaled = (x - x[:, :1]) / self.lengthscale
        norms = scaled.square().sum(-1, keepdim=True)
        prior = self.variance * self.kernel.correlation(norms + norms.mT - 2 * scaled @ scaled.mT)
        eye = torch.eye(rows, device=x.device)
        lower, failed = torch.linalg.cholesky_ex(prior - a @ a.mT + JITTER * eye)
        f = a @ (self.q_mu + spread).mT + lower @ normal(groups, rows, len(self.q_mu))
        f = f.where(failed[:, None, None] == 0, torch.nan)
        return f if self.mean_map is None else f + x @ self.mean_map
