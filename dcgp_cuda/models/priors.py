"""Draws from the priors of stacked maps. Each gives its input, then every layer's output."""

import torch
from torch import Tensor

from ..limits import MAX_JOINT_ROWS, require_range
from .dense_layers import JITTER
from .kernel import ard_rbf


def stacked_gps(x: Tensor, layers: int, lengthscale: float = 1.0, seed: int = 0) -> list[Tensor]:
    """Each layer is D independent GPs, with a zero mean and unit variance, on (N, D) points."""
    require_range("the number of points", len(x), 1, MAX_JOINT_ROWS)
    values, generator = [torch.as_tensor(x).double()], torch.Generator().manual_seed(seed)
    for _ in range(layers):
        x = values[-1]
        k = ard_rbf(x, x, x.new_tensor(lengthscale), 1.0)
        lower = torch.linalg.cholesky(k + JITTER * torch.eye(len(x)).to(x))
        values.append(lower @ torch.randn(x.shape, generator=generator).to(x))
    return values


def stacked_linear_maps(x: Tensor, layers: int, seed: int = 0) -> list[Tensor]:
    """Each layer multiplies (N, D) points by a matrix of N(0, 1/D) entries."""
    values, generator = [torch.as_tensor(x).double()], torch.Generator().manual_seed(seed)
    width = x.shape[1]
    for _ in range(layers):
        weights = torch.randn(width, width, generator=generator).to(values[0]) / width**0.5
        values.append(values[-1] @ weights)
    return values
