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
        """Compute k / variance, element by element. It is 1 at a distance of zero.

        Args:
            squared_distance: r² = |a − b|² / lengthscale², in any shape.

        Returns:
            The correlations, in the same shape.
        """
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


def _bounded_root(squared: Tensor) -> Tensor:
    """Take a root whose gradient is finite at zero, and whose value is finite at infinity."""
    return squared.clamp_min(1e-30).clamp_max(1e6).sqrt()


class Matern32(Kernel):
    """Matérn 3/2: k = σ² (1 + s) exp(−s), where s = √3 |a − b| / lengthscale.

    Its sample functions have one derivative, so they are the roughest of those here.
    """

    name = "matern32"

    @staticmethod
    def correlation(squared_distance: Tensor) -> Tensor:
        """Compute (1 + s) exp(−s) from r² = s² / 3."""
        s = _bounded_root(3 * squared_distance)
        return (1 + s) * torch.exp(-s)


class Matern52(Kernel):
    """Matérn 5/2: k = σ² (1 + s + s² / 3) exp(−s), where s = √5 |a − b| / lengthscale.

    Its sample functions have two derivatives.
    """

    name = "matern52"

    @staticmethod
    def correlation(squared_distance: Tensor) -> Tensor:
        """Compute (1 + s + s² / 3) exp(−s) from r² = s² / 5."""
        s = _bounded_root(5 * squared_distance)
        return (1 + s + s.square() / 3) * torch.exp(-s)


KERNELS: dict[str, type[Kernel]] = {kernel.name: kernel for kernel in (RBF, Matern32, Matern52)}
"""The covariance functions, by name."""


def named(name: str) -> type[Kernel]:
    """Look a covariance function up by its name.

    Args:
        name: One of the keys of `KERNELS`, such as "rbf".

    Returns:
        Its class.

    Raises:
        InputError: The name is unknown. The message lists those that are known.
    """
    require_choice("kernel", name, tuple(KERNELS))
    return KERNELS[name]
