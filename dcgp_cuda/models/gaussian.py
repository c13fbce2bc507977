"""The likelihood of continuous targets, and its predictions."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..limits import require_range
from .deep import Likelihood

_NEWTON_STEPS, _BISECTIONS = 8, 40


class Mixture(NamedTuple):
    """For each row and target, a mixture of equally likely Gaussians."""

    mean: Tensor  # (K, N, T)
    sd: Tensor

    def rescaled(self, centre: Tensor, scale: Tensor) -> "Mixture":
        return Mixture(centre + scale * self.mean, scale * self.sd)

    def moments(self) -> Tensor:
        """(N, 2, T): the mean and the variance."""
        centre = self.mean.mean(0)
        return torch.stack([centre, (self.sd.square() + (self.mean - centre).square()).mean(0)], 1)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """(N, levels, T)"""
        return torch.stack([self._quantile(level) for level in levels], 1)

    def _quantile(self, level: float) -> Tensor:
        """Newton's method on Φ⁻¹(CDF), which is nearly straight, and bisection where that fails."""
        require_range("a level", level, 1e-12, 1 - 1e-12)
        (mean, sd), goal = self, NormalDist().inv_cdf(level)
        # It lies between the least and the greatest of the components' own.
        low, high = (mean + sd * goal).aminmax(dim=0)
        guess, tolerance = (low + high) / 2, 1e-6 * sd.amin(0)
        for step in range(_NEWTON_STEPS + _BISECTIONS):
            each = (guess - mean) / sd
            z = torch.special.ndtri(torch.special.ndtr(each).mean(0))
            newton = guess + (goal - z) / (((z.square() - each.square()) / 2).exp() / sd).mean(0)
            low, high = guess.where(z < goal, low), high.where(z < goal, guess)
            close = (newton - guess).abs() < tolerance
            trusted = close | (low < newton) & (newton < high) & (step < _NEWTON_STEPS)
            guess = newton.where(trusted, (low + high) / 2)
            if (close | (high - low < tolerance)).all():
                break
        return guess

    def log_density(self, y: Tensor) -> Tensor:
        """(N,): of each row of y, whose columns are the first targets."""
        mean, sd = (part[..., : y.shape[1]] for part in self)
        logs = -0.5 * ((y.to(mean) - mean) / sd).square() - sd.log()
        return (logs - 0.5 * math.log(2 * math.pi)).sum(-1).logsumexp(0) - math.log(len(mean))


class Gaussian(Likelihood):
    """y = f + noise. Each owner has the variances of some columns as its attribute `noise`."""

    def __init__(self, *owners: Any) -> None:
        super().__init__()
        self.owners = owners  # in a tuple, so that their parameters keep one name

    @property
    def noise(self) -> Tensor:
        return torch.cat([owner.noise.view(-1) for owner in self.owners])

    def targets(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values)

    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        if y.shape != mean.shape[-2:]:
            raise ValueError(f"y must have shape {tuple(mean.shape[-2:])}; found {tuple(y.shape)}")
        noise = self.noise
        return -0.5 * (((y - mean).square() + var) / noise + (2 * math.pi * noise).log()).sum(-1)

    def predictive(self, mean: Tensor, var: Tensor) -> Mixture:
        return Mixture(mean, (var + self.noise).sqrt())

    def outcomes(self, prediction: Mixture, y: Tensor) -> Tensor:
        """For each row: its log density, then each target's squared error."""
        mean = prediction.mean.mean(0)[:, : y.shape[1]]
        return torch.column_stack([prediction.log_density(y), (mean - y.to(mean)).square()])

    def scores(self, outcomes: Tensor, y: Tensor) -> dict[str, Any]:
        """`rmse`, which is a list for several targets, and a row's mean `log_density`."""
        means = outcomes.mean(0)
        return {"rmse": means[1:].sqrt().squeeze().tolist(), "log_density": float(means[0])}
