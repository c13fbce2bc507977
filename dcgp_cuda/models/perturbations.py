"""Mild changes to images and signals, of the kinds that another camera or scanner would make.

The novelty score learns from them which unfamiliar images a model can still be trusted with. Each
takes floats of shape (N, C, H, W) and a strength from −1 to 1 for each image, as (N, 1, 1, 1).
Amounts follow the pixels' own spread, so any scale will do.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def _spread(x: Tensor) -> Tensor:
    return x.std((0, 2, 3), correction=0, keepdim=True)


def _ends(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.amin((0, 2, 3), keepdim=True), x.amax((0, 2, 3), keepdim=True)


def _brightness(x: Tensor, strength: Tensor) -> Tensor:
    return x + 0.6 * strength * _spread(x)


def _gain(x: Tensor, strength: Tensor) -> Tensor:
    return x * 1.5**strength


def _contrast(x: Tensor, strength: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True).lerp(x, 1.7**strength)


def _gamma(x: Tensor, strength: Tensor) -> Tensor:
    low, high = _ends(x)
    return low.lerp(high, ((x - low) / (high - low).clamp_min(1e-30)) ** 1.8**strength)


def _sharpness(x: Tensor, strength: Tensor) -> Tensor:
    blurred = x
    for _ in range(2):
        blurred = functional.avg_pool2d(functional.pad(blurred, (1, 1, 1, 1), "replicate"), 3, 1)
    return x.lerp(blurred, strength)


def _resolution(x: Tensor, strength: Tensor) -> Tensor:
    half = [(side + 1) // 2 for side in x.shape[2:]]
    coarse = functional.interpolate(x, half, mode="bilinear", antialias=True)
    return x.lerp(functional.interpolate(coarse, x.shape[2:], mode="bilinear"), strength.abs())


def _noise(x: Tensor, strength: Tensor) -> Tensor:
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    return x + 0.4 * strength * _spread(x) * noise


PERTURBATIONS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    _brightness,
    _gain,
    _contrast,
    _gamma,
    _sharpness,
    _resolution,
    _noise,
)
