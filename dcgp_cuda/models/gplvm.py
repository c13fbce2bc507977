"""The Bayesian GP-LVM of Titsias and Lawrence: a GP whose inputs are unknown."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from .. import ops
from ..kernels import RBF
from . import lbfgs
from .dense_layers import JITTER, MIN_NOISE
from .sparse import WithKernel

_BOUNDS = {"lengthscale": (1e-2, 1e4), "variance": (1e-6, 1e3), "noise": (MIN_NOISE, 1e2)}


class BayesianGPLVM(WithKernel):
    """A GP latent variable model: it finds Q unknown inputs for each of N rows of observations.

    The inputs have the prior N(0, I) and a diagonal Gaussian posterior. The covariance function is
    the RBF, whose expectations under that posterior have a closed form.
    `fit` builds and trains one.

    Args:
        y: The standardised observations, (N, T).
        x_mean: The inputs' posterior means at the start, (N, Q).
        x_var: Their variances at the start, (N, Q).
        z: The inducing points to start from, (M, Q).
        lengthscale: The lengthscale at the start: one for all inputs, or (Q,).
        variance: The covariance function's variance at the start.
        noise: The noise's variance at the start.
        jitter: What is added to the diagonal of k(Z, Z).
    """

    y: Tensor

    def __init__(
        self,
        y: Tensor,
        x_mean: Tensor,
        x_var: Tensor,
        z: Tensor,
        lengthscale: Tensor | float = 1.0,
        variance: float = 1.0,
        noise: float = 0.1,
        jitter: float = JITTER,
    ) -> None:
        super().__init__()
        self.kernel = RBF(lengthscale * z.new_ones(z.shape[1]), variance)
        self.jitter = jitter
        self.register_buffer("y", y)
        self.x_mean, self.z = nn.Parameter(x_mean.clone()), nn.Parameter(z.clone())
        self.log_x_var = nn.Parameter(x_var.log())
        self.log_noise = nn.Parameter(z.new_tensor(math.log(noise)))

    def extra_repr(self) -> str:
        """Show the model's sizes when it is printed."""
        (rows, outputs), (inducing, latent) = self.y.shape, self.z.shape
        return f"{latent=}, {outputs=}, {inducing=}, {rows=}"

    @classmethod
    def fit(
        cls, y: Tensor, latent: int, inducing: int = 30, iterations: int = 2000, seed: int = 0
    ) -> Self:
        """Fit a model by L-BFGS, starting from the principal components of y.

        Args:
            y: The standardised observations, (N, T).
            latent: The number of unknown inputs, Q. One that is not needed gets a long lengthscale.
            inducing: The number of inducing points, M.
            iterations: The most iterations of L-BFGS.
            seed: Decides the start.
        """
        y, generator = torch.as_tensor(y).double(), torch.Generator().manual_seed(seed)
        x = 0.01 * torch.randn(len(y), latent, generator=generator).to(y)
        components = torch.linalg.svd(y - y.mean(0), full_matrices=False).U[:, :latent]
        x[:, : components.shape[1]] += components * len(y) ** 0.5
        z = x[torch.randperm(len(x), generator=generator)[:inducing]]
        model = cls(y, x, torch.full_like(x, 0.1), z, lengthscale=latent**0.5)
        lbfgs.maximise(model, model.elbo, iterations, _BOUNDS)
        return model

    def expectations(self) -> tuple[Tensor, Tensor, Tensor]:
        """Give, under q(x_n), E k(x, x), E k(x, Z) and E k(Z, x)k(x, Z).

        Their shapes are (N,), (N, M) and (N, M, M).
        """
        mean, var, z = self.x_mean, self.log_x_var.exp(), self.z
        scale, variance = self.lengthscale.square(), self.variance

        def log_smoothed(points: Tensor, scale: Tensor) -> Tensor:
            """log E exp(−Σ_q (x_q − point_q)² / 2·scale_q), as (N, points)"""
            width = scale + var
            own = ((width / scale).log() + mean.square() / width).sum(1, keepdim=True)
            return (mean / width) @ points.T - 0.5 * (own + (1 / width) @ points.square().T)

        apart = ((z[:, None] - z).square() / scale).sum(-1)
        between = log_smoothed(((z[:, None] + z) / 2).flatten(0, 1), scale / 2)
        psi2 = variance.square() * (between.view(-1, *apart.shape) - apart / 4).exp()
        return variance.expand(len(mean)), variance * log_smoothed(z, scale).exp(), psi2

    def elbo(self) -> Tensor:
        """Compute the collapsed bound.

        With A = L⁻¹Ψ₂L⁻ᵀ/σ², B = I + A and c = L⁻¹Ψ₁ᵀy/σ², it is

        Σ_t ½[cᵀB⁻¹c − yᵀy/σ² − N log 2πσ² − log|B| − ψ₀/σ² + tr A] − KL[q(X) ‖ N(0, I)]
        """
        (psi0, psi1, psi2), noise, y = self.expectations(), self.log_noise.exp(), self.y
        z = (self.z / self.lengthscale)[:, :, None, None]
        whitener = ops.whitener(z, 1.0, self.variance, self.jitter).to(y.dtype)
        a = whitener @ psi2.sum(0) @ whitener.T / noise
        lower = torch.linalg.cholesky(a + torch.eye(len(a), device=a.device))
        c = torch.linalg.solve_triangular(lower, whitener @ psi1.T @ y, upper=False) / noise
        shared = a.trace() - psi0.sum() / noise - 2 * lower.diagonal().log().sum()
        shared = shared - len(y) * (2 * math.pi * noise).log()
        kl = (self.x_mean.square() + self.log_x_var.expm1() - self.log_x_var).sum()
        return 0.5 * (c.square().sum() - y.square().sum() / noise + y.shape[1] * shared - kl)
