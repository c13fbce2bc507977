"""Samples from the priors of stacked maps, which show what depth does before any data."""

import torch
from torch import Tensor

from .. import ops
from ..limits import MAX_JOINT_ROWS, require_range
from .dense_layers import JITTER


def stacked_gps(x: Tensor, layers: int, lengthscale: float = 1.0, seed: int = 0) -> list[Tensor]:
    """Send (N, D) points through layers of D independent GPs, of zero mean and unit variance.

    Returns:
        The points themselves, and then each layer's output. All are (N, D), in float64.
    """
    require_range("the number of points", len(x), 1, MAX_JOINT_ROWS)
    values, generator = [torch.as_tensor(x).double()], torch.Generator().manual_seed(seed)
    for _ in range(layers):
        x = values[-1]
        k = ops.patch_rbf(x[:, :, None, None], x[:, :, None, None], lengthscale, 1.0).flatten(1)
        lower = torch.linalg.cholesky(k + JITTER * torch.eye(len(x)).to(x))
        values.append(lower @ torch.randn(x.shape, generator=generator).to(x))
    return values


def stacked_linear_maps(x: Tensor, layers: int, seed: int = 0) -> list[Tensor]:
    """Send (N, D) points through layers that each multiply by a matrix of N(0, 1/D) entries.

    Returns:
        The points themselves, and then each layer's output. All are (N, D), in float64.
    """
    values, generator = [torch.as_tensor(x).double()], torch.Generator().manual_seed(seed)
    width = x.shape[1]
    for _ in range(layers):
        weights = torch.randn(width, width, generator=generator).to(values[0]) / width**0.5
        values.append(values[-1] @ weights)
    return values
