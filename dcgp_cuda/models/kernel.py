"""The RBF kernel's parameters, for every model that has one."""

import math

from torch import Tensor, nn

from .. import ops


class WithRBF(nn.Module):
    """k(a, b) = variance · exp(−|(a − b) / lengthscale|² / 2), with one lengthscale or several.

    It is a base class, not a part, because model files name its tensors after their owner.
    """

    def __init__(self, lengthscale: Tensor, variance: float) -> None:
        super().__init__()
        self.log_lengthscale = nn.Parameter(lengthscale.log())
        self.log_variance = nn.Parameter(lengthscale.new_full((), math.log(variance)))

    @property
    def lengthscale(self) -> Tensor:
        return self.log_lengthscale.exp()

    @property
    def variance(self) -> Tensor:
        return self.log_variance.exp()


def ard_rbf(a: Tensor, b: Tensor, lengthscale: Tensor, variance: Tensor | float) -> Tensor:
    """k(a_i, b_j) for rows (A, D) and (B, D), with a lengthscale for each column."""
    a, b = ((rows / lengthscale)[:, :, None, None] for rows in (a, b))
    return ops.patch_rbf(a, b, 1.0, variance).flatten(1)
