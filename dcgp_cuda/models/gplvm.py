"""The Bayesian GP-LVM of Titsias and Lawrence: a GP whose inputs are unknown."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from .. import ops
from . import lbfgs
from .dense_layers import JITTER, MIN_NOISE
from .kernel import WithRBF

_BOUNDS = {"lengthscale": (1e-2, 1e4), "variance": (1e-6, 1e3), "noise": (MIN_NOISE, 1e2)}


class BayesianGPLVM(WithRBF):
    """(N, T) standardised y, with q(X) = N(x_mean, x_var) of shape (N, Q) and the prior N(0, I)."""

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
        super().__init__(lengthscale * z.new_ones(z.shape[1]), variance)
        self.jitter = jitter
        self.register_buffer("y", y)
        self.x_mean, self.z = nn.Parameter(x_mean.clone()), nn.Parameter(z.clone())
        self.log_x_var = nn.Parameter(x_var.log())
        self.log_noise = nn.Parameter(z.new_tensor(math.log(noise)))

    def extra_repr(self) -> str:
        (rows, outputs), (inducing, latent) = self.y.shape, self.z.shape
        return f"{latent=}, {outputs=}, {inducing=}, {rows=}"

    @classmethod
    def fit(
        cls, y: Tensor, latent: int, inducing: int = 30, iterations: int = 2000, seed: int = 0
    ) -> Self:
        """L-BFGS from the principal components. An unused dimension gets a long lengthscale."""
        y, generator = torch.as_tensor(y).double(), torch.Generator().manual_seed(seed)
        x = 0.01 * torch.randn(len(y), latent, generator=generator).to(y)
        components = torch.linalg.svd(y - y.mean(0), full_matrices=False).U[:, :latent]
        x[:, : components.shape[1]] += components * len(y) ** 0.5
        z = x[torch.randperm(len(x), generator=generator)[:inducing]]
        model = cls(y, x, torch.full_like(x, 0.1), z, lengthscale=latent**0.5)
        lbfgs.maximise(model, model.elbo, iterations, _BOUNDS)
        return model

    def expectations(self) -> tuple[Tensor, Tensor, Tensor]:
        """Under q(x_n): E k(x, x) as (N,), E k(x, Z) as (N, M), E k(Z, x)k(x, Z) as (N, M, M)."""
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
        """The collapsed bound. With A = L⁻¹Ψ₂L⁻ᵀ/σ², B = I + A and c = L⁻¹Ψ₁ᵀy/σ², it is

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
