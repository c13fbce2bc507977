"""Fits the last layer's posterior again, with all else fixed, from a few numbers for each image.

With the hidden layers, Z, w and the kernel fixed, the last layer sees an image only through
a = L⁻¹ Σ_p w_p k(Z, x_p) and the variance that Z leaves unexplained:

    mean_r = aᵀ q_mu_r      var_r = residual + |S_rᵀ a|²

Training did not end at the ELBO's optimum for those: it augmented its images, and stopped in time.
So the ELBO is tilted by a linear term, which makes the trained means its optimum for the known
images. Only new images then move them, and the known ones resist as their likelihood says. For the
softmax, that is the same as replacing the known images' labels by the model's own probabilities.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..likelihoods import Likelihood
from ..modules import noise_from
from ..ops import linalg
from . import lbfgs
from .convolutional import OutputLayer
from .projection import Projection
from .sparse import OFF_DIAGONAL_SCALE

_ITERATIONS = 30
_CURVATURE = 0.05  # of a typical image's log likelihood in f, which only speeds the search up
_IMPOSSIBLE = -100.0  # the f of a class that the model does not know yet


class Posterior(NamedTuple):
    """The last layer's q(v), on the CPU in float64."""

    q_mu: Tensor  # (R, M)
    q_sqrt: Tensor  # (R, M, M)

    @classmethod
    def of(cls, layer: OutputLayer) -> "Posterior":
        """Copy a layer's."""
        return cls(layer.q_mu.detach().cpu().double(), layer.q_sqrt.detach().cpu().double())

    def put_into(self, layer: OutputLayer) -> None:
        """Make it the layer's, which may gain outputs by that."""
        diagonal, lower = linalg.split_factor(self.q_sqrt)
        stored = {
            "q_mu": self.q_mu,
            "log_q_diag": diagonal.log(),
            "raw_q_lower": lower / OFF_DIAGONAL_SCALE,
        }
        for name, values in stored.items():
            old = getattr(layer, name)
            setattr(layer, name, nn.Parameter(values.to(old).contiguous(), old.requires_grad))

    def moments(self, images: Projection) -> tuple[Tensor, Tensor]:
        """Give the mean and variance of f, both (N, R)."""
        spreads = torch.stack([(images.a @ s).square().sum(1) for s in self.q_sqrt], 1)
        return images.a @ self.q_mu.T, images.residual[:, None] + spreads


class Refit:
    """The problem of adding new images to a trained posterior.

    Args:
        trained: The posterior that the known images gave.
        likelihood: The model's, on the CPU.
        images: The known and the new images.
        y: Their observations.
        known: How many of the first images are known.
        added: The number of new classes, whose outputs come last.
        kl_weight: The weight of the KL term.
    """

    def __init__(
        self,
        trained: Posterior,
        likelihood: Likelihood,
        images: Projection,
        y: Tensor,
        known: int,
        added: int,
        kl_weight: float,
    ) -> None:
        self.trained, self.likelihood, self.a, self.y = trained, likelihood, images.a, y
        self.known, self.added, self.kl_weight = known, added, kl_weight
        mean, var = trained.moments(images)
        # Until its own is fitted, a new class has the others' mean variance.
        self.var = torch.cat([var, var.mean(1, keepdim=True).expand(-1, added)], 1)
        self.q_mu = functional.pad(trained.q_mu, (0, 0, 0, added))
        slopes = self._slopes(functional.pad(mean, (0, added), value=_IMPOSSIBLE))[0]
        slopes = slopes[:, : mean.shape[1]]
        if added:  # label smoothing has now given the new classes a share
            slopes = slopes - slopes.mean(1, keepdim=True)
        self.tilt = functional.pad(slopes[:known], (0, added, 0, len(y) - known))

    def _log_probs(self, mean: Tensor, var: Tensor) -> Tensor:
        """(N,). A likelihood that samples gets the same noise each time."""
        with noise_from(torch.Generator().manual_seed(0)):
            return self.likelihood.expected_log_prob(mean[None], var[None], self.y)[0]

    @torch.enable_grad()
    def _slopes(self, mean: Tensor) -> tuple[Tensor, ...]:
        """Give the gradients of each image's expected log likelihood in its mean and variance."""
        moments = mean.clone().requires_grad_(), self.var.clone().requires_grad_()
        return torch.autograd.grad(self._log_probs(*moments).sum(), moments)

    def means(self, weights: Tensor) -> Tensor:
        """Find the best q_mu, where each image stands for so many, as (N,) weights say."""
        eye = torch.eye(self.a.shape[1], dtype=self.a.dtype)
        curvature = _CURVATURE * self.a.T @ (weights[:, None] * self.a) + self.kl_weight * eye
        basis = torch.linalg.solve_triangular(torch.linalg.cholesky(curvature), eye, upper=False)
        start, in_basis = self.a @ self.q_mu.T, self.a @ basis.T
        fitted = nn.ParameterDict({"step": torch.zeros_like(self.q_mu)})

        def objective() -> Tensor:
            change = in_basis @ fitted["step"].T
            tilted = self._log_probs(start + change, self.var) - (self.tilt * change).sum(1)
            return weights @ tilted - self.kl_weight / 2 * (fitted["step"] @ basis).square().sum()

        lbfgs.maximise(fitted, objective, _ITERATIONS, {})
        return self.q_mu + fitted["step"].detach() @ basis

    def posterior(self, weights: Tensor) -> Posterior:
        """Find the means, and add each image's −2 ∂E[log p]/∂var · a aᵀ to the precisions.

        A known output already holds the known images. A new one starts at the prior.
        """
        q_mu, old = self.means(weights), self.trained.q_sqrt
        curvatures = (-2 * self._slopes(self.a @ q_mu.T)[1]).clamp_min(0)
        gains = weights[:, None] * curvatures / self.kl_weight
        gains[: self.known, : len(old)] = 0
        eye, factors = torch.eye(old.shape[1], dtype=old.dtype), []
        for s, gain in zip([*old, *[eye] * self.added], gains.T, strict=True):
            b = (gain[gain > 0].sqrt()[:, None] * self.a[gain > 0]) @ s
            # The covariance is S (I + BᵀB)⁻¹ Sᵀ, and S times a lower factor is a lower factor.
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(eye + b.T @ b))
            factors.append(s @ torch.linalg.cholesky(inverse))
        return Posterior(q_mu, torch.stack(factors))
