"""The likelihood of the dense models, whose noise is a parameter, and its predictions."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..limits import require_range
from .base import Likelihood, require_shape

_NEWTON_STEPS, _BISECTIONS = 8, 40


class Mixture(NamedTuple):
    """A mixture of K equally likely Gaussians for each of N rows and T targets.

    Attributes:
        mean: The components' means, (K, N, T).
        sd: Their standard deviations, (K, N, T).
    """

    mean: Tensor
    sd: Tensor

    def rescaled(self, centre: Tensor, scale: Tensor) -> "Mixture":
        """Give the mixture of centre + scale · y, for (T,) centres and scales."""
        return Mixture(centre + scale * self.mean, scale * self.sd)

    def moments(self) -> Tensor:
        """Give the mean and the variance together, as (N, 2, T)."""
        centre = self.mean.mean(0)
        return torch.stack([centre, (self.sd.square() + (self.mean - centre).square()).mean(0)], 1)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """Find the quantiles at these levels between 0 and 1, as (N, levels, T)."""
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
        """Compute the (N,) log densities of the rows of y, whose columns are the first targets."""
        mean, sd = (part[..., : y.shape[1]] for part in self)
        logs = -0.5 * ((y.to(mean) - mean) / sd).square() - sd.log()
        return (logs - 0.5 * math.log(2 * math.pi)).sum(-1).logsumexp(0) - math.log(len(mean))


class Gaussian(Likelihood):
    """y = f + noise, where each output has a learnt noise variance. y is (N, outputs).

    Args:
        *owners: The layers or the model that hold those variances, as their attribute `noise`.
    """

    def __init__(self, *owners: Any) -> None:
        super().__init__()
        self.owners = owners  # in a tuple, so that their parameters keep one name

    @property
    def noise(self) -> Tensor:
        """The noise variance of each output, (outputs,)."""
        return torch.cat([owner.noise.view(-1) for owner in self.owners])

    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        """Sum E[log N(y | f, noise)] over the outputs, in closed form."""
        require_shape(y, mean.shape[-2:])
        noise = self.noise
        return -0.5 * (((y - mean).square() + var) / noise + (2 * math.pi * noise).log()).sum(-1)

    def predictive(self, mean: Tensor, var: Tensor) -> Mixture:
        """Give the distribution of y, with a component for each sample."""
        return Mixture(mean, (var + self.noise).sqrt())
