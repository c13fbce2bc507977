"""Exact GP regression with an ARD kernel: the baseline, and the start of a deep GP."""

import math
from collections.abc import Iterable, Iterator
from typing import Self

import torch
from torch import Tensor, nn

from .. import kernels
from ..errors import InputError
from ..likelihoods import Gaussian, Mixture
from ..limits import MAX_EXACT_ROWS, require_memory
from . import lbfgs
from .dense_layers import MIN_NOISE
from .sparse import WithKernel

# The lengthscale over √D, and the noise: from smooth and noisy to rough and clean.
_STARTS = (3.0, 0.5), (1.0, 0.1), (0.3, 0.01), (0.05, 0.01)
_SEARCH_ROWS = 1000  # the starts are compared on so many rows, and the best goes on with all
_BOUNDS = {"lengthscale": (1e-3, 1e5), "variance": (1e-8, 1e3), "noise": (MIN_NOISE, 1e2)}


class ExactGP(WithKernel):
    """Exact GP regression, with a lengthscale for each input. All targets share kernel and noise.

    Args:
        x: The training inputs, (N, D).
        y: The standardised training targets, (N, T).
        lengthscale: The lengthscale at the start: one for all inputs, or (D,).
        variance: The covariance function's variance at the start.
        noise: The noise's variance at the start.
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".
    """

    x: Tensor
    y: Tensor

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        lengthscale: Tensor | float = 1.0,
        variance: float = 1.0,
        noise: float = 1.0,
        kernel: str = "rbf",
    ) -> None:
        super().__init__()
        self.kernel = kernels.named(kernel)(lengthscale * x.new_ones(x.shape[1]), variance)
        if len(x) > MAX_EXACT_ROWS:
            raise InputError(
                f"the exact GP holds at most {MAX_EXACT_ROWS:,} rows; found {len(x):,}. "
                "With --layers 1 or more, any number will do."
            )
        require_memory({"Use --layers 1 or more.": 5 * x.element_size() * len(x) ** 2}, x.device)
        self.register_buffer("x", x)
        self.register_buffer("y", y)
        self.log_noise = nn.Parameter(x.new_tensor(math.log(noise)))
        self.likelihood = Gaussian(self)

    def extra_repr(self) -> str:
        """Show the model's sizes when it is printed."""
        return f"inputs={self.x.shape[1]}, outputs={self.y.shape[1]}, rows={len(self.x)}"

    @classmethod
    def fit(
        cls, x: Tensor, y: Tensor, seed: int = 0, iterations: int = 100, kernel: str = "rbf"
    ) -> Self:
        """Fit to standardised (N, D) x and (N, T) y from several starts, and keep the best."""
        model = cls(x, y, kernel=kernel)
        rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[:_SEARCH_ROWS]
        tries = [
            cls(x[rows], y[rows], scale * x.shape[1] ** 0.5, 1, n, kernel) for scale, n in _STARTS
        ]
        best = max(tries, key=lambda each: each.optimise(iterations))
        model.load_state_dict(dict(best.named_parameters()), strict=False)
        if len(x) > len(rows):
            model.optimise(iterations // 4)
        return model

    def optimise(self, iterations: int = 100) -> float:
        """Run L-BFGS from the present values, and return the log marginal likelihood."""
        return lbfgs.maximise(self, self.log_marginal_likelihood, iterations, _BOUNDS)

    @property
    def noise(self) -> Tensor:
        """The noise's variance."""
        return self.log_noise.exp()

    def _with_noise(self, matrix: Tensor) -> Tensor:
        return matrix.diagonal_scatter(matrix.diagonal() + self.noise)

    def log_marginal_likelihood(self) -> Tensor:
        """Compute Σ_t log N(y_t | 0, K), where K = k(X, X) + noise·I."""
        k, outputs = self._with_noise(self.kernel_matrix(self.x, self.x)), self.y.shape[1]
        with torch.no_grad():
            lower = torch.linalg.cholesky(k)
            alpha = torch.cholesky_solve(self.y, lower)
            value = -0.5 * ((alpha * self.y).sum() + self.y.numel() * math.log(2 * math.pi))
            value -= outputs * lower.diagonal().log().sum()
            # The gradient in K is ½(ααᵀ − T·K⁻¹): far cheaper than autograd's way through L.
            slope = torch.cholesky_inverse(lower).addmm_(
                alpha, alpha.T, beta=-outputs / 2, alpha=0.5
            )
        linear = (slope * k).sum()
        return value + (linear - linear.detach())

    def _conditionals(self, batches: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """For each batch, the mean (N, T) and a = L⁻¹k as (N, rows)."""
        lower = torch.linalg.cholesky(self._with_noise(self.kernel_matrix(self.x, self.x)))
        white = torch.linalg.solve_triangular(lower, self.y, upper=False)
        for x in batches:
            a = torch.linalg.solve_triangular(lower, self.kernel_matrix(x, self.x).T, upper=False).T
            yield a @ white, a

    def predict_f(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Give the (N, T) mean of f at (N, D) rows, and the (N, N) covariance that all share."""
        ((mean, a),) = self._conditionals([x])
        return mean, self.kernel_matrix(x, x) - a @ a.T

    def mixtures(
        self, batches: Iterable[Tensor], draws: int, matched: bool = False
    ) -> Iterator[Mixture]:
        """Yield the distribution of y for each batch of rows. It is exact, so needs no draws."""
        for mean, a in self._conditionals(batches):
            var = (self.variance - a.square().sum(1, keepdim=True)).clamp_min(0)
            yield self.likelihood.predictive(mean[None], var.expand_as(mean)[None])

    def covariance(self, x: Tensor, draws: int) -> Tensor:
        """Compute the covariance of y between (N, D) rows, as (T, N, N). It needs no draws."""
        return self._with_noise(self.predict_f(x)[1]).expand(self.y.shape[1], -1, -1)

    def sample(self, x: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Sample y jointly over the (N, D) rows x, so many times, as (count, N, T)."""
        mean, covariance = self.predict_f(x)
        noise = torch.randn(count, *mean.shape, generator=generator, dtype=x.dtype).to(x)
        return mean + torch.linalg.cholesky(self._with_noise(covariance)) @ noise
