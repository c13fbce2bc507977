"""Covariance functions, which GP libraries call kernels.

Each is stationary: k(a, b) = variance · correlation(|a − b|² / lengthscale²). The fused operators
compute that correlation with a functor of the same name in csrc/covariance.h.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from .limits import require_choice


class Kernel(nn.Module):
    """The base class of covariance functions. It holds the lengthscale and the variance.

    Both are learnt as logarithms, `log_lengthscale` and `log_variance`, which keeps them positive.

    Args:
        lengthscale: The distance over which function values stay correlated. It is one number, or
            a tensor with one for each input. A tensor also sets the dtype and the device.
        variance: The prior variance of a function value, σ².
    """

    name: ClassVar[str]
    """What `kernel=` calls this covariance function, in the operators and the layers."""

    def __init__(self, lengthscale: Tensor | float = 1.0, variance: float = 1.0) -> None:
        super().__init__()
        if not isinstance(lengthscale, Tensor):
            lengthscale = torch.tensor(float(lengthscale))
        self.log_lengthscale = nn.Parameter(lengthscale.log())
        self.log_variance = nn.Parameter(lengthscale.new_full((), math.log(variance)))

    @staticmethod
    def correlation(squared_distance: Tensor) -> Tensor:
        """Compute k / variance, element by element, from |a − b|² / lengthscale²."""
        raise NotImplementedError

    @property
    def lengthscale(self) -> Tensor:
        """The lengthscale, as a 0-d tensor or with one value for each input."""
        return self.log_lengthscale.exp()

    @property
    def variance(self) -> Tensor:
        """The prior variance σ², as a 0-d tensor."""
        return self.log_variance.exp()


class RBF(Kernel):
    """The radial basis function: k = σ² exp(−r² / 2), where r = |a − b| / lengthscale.

    It is also called the squared exponential. Its sample functions are infinitely smooth.
    """

    name = "rbf"

    @staticmethod
    def correlation(squared_distance: Tensor) -> Tensor:
        """Compute exp(−r² / 2) from r²."""
        return torch.exp(-0.5 * squared_distance)


KERNELS: dict[str, type[Kernel]] = {kernel.name: kernel for kernel in (RBF,)}


def named(name: str) -> type[Kernel]:
    """Look a covariance function up by its name. An unknown name is an `InputError`."""
    require_choice("kernel", name, tuple(KERNELS))
    return KERNELS[name]
