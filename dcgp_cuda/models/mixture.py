"""A predictive distribution: for each row and target, a mixture of equally likely Gaussians."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..limits import require_range

_BISECTIONS = 40


class Mixture(NamedTuple):
    mean: Tensor  # (K, N, T)
    sd: Tensor

    def moments(self) -> Tensor:
        """(N, 2, T): the mean and the variance."""
        centre = self.mean.mean(0)
        return torch.stack([centre, (self.sd.square() + (self.mean - centre).square()).mean(0)], 1)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """(N, levels, T)"""
        return torch.stack([self._quantile(level) for level in levels], 1)

    def _quantile(self, level: float) -> Tensor:
        require_range("a level", level, 1e-12, 1 - 1e-12)
        mean, sd = self
        # It lies between the least and the greatest of the components' own.
        low, high = (mean + sd * torch.special.ndtri(sd.new_tensor(level))).aminmax(dim=0)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            below = torch.special.ndtr((middle - mean) / sd).mean(0) < level
            low, high = middle.where(below, low), high.where(below, middle)
        return (low + high) / 2

    def log_density(self, y: Tensor) -> Tensor:
        """(N,): of each row of y, whose columns are the first targets."""
        mean, sd = (part[..., : y.shape[1]] for part in self)
        logs = -0.5 * ((y.to(mean) - mean) / sd).square() - sd.log()
        return (logs - 0.5 * math.log(2 * math.pi)).sum(-1).logsumexp(0) - math.log(len(mean))
