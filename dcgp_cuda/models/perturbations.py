"""Mild changes to images and signals, of the kinds that another camera or sensor would make.

The novelty score learns from them which unfamiliar images a model can still be trusted with. Each
takes floats of shape (N, C, H, W), and a strength from −1 to 1 for each image, as (N, 1, 1, 1).
Amounts follow each image's own spread, so pixels may be on any scale.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional


def _spread(x: Tensor) -> Tensor:
    return x.std((2, 3), correction=0, keepdim=True)


def _brightness(x: Tensor, strength: Tensor) -> Tensor:
    return x + 0.6 * strength * _spread(x).mean(1, keepdim=True)


def _gain(x: Tensor, strength: Tensor) -> Tensor:
    return x * 1.5**strength


def _contrast(x: Tensor, strength: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True).lerp(x, 1.7**strength)


def _gamma(x: Tensor, strength: Tensor) -> Tensor:
    low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    return low.lerp(high, ((x - low) / (high - low).clamp_min(1e-30)) ** (1.8**strength))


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
    seed = int(1e6 * strength.abs().sum())  # so that each batch has noise of its own
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(seed)).to(x)
    return x + 0.4 * strength * _spread(x) * noise


_PERTURBATIONS = _brightness, _gain, _contrast, _gamma, _sharpness, _resolution, _noise
_EACH_WAY = 50  # copies for each perturbation's negative strengths, and for its positive ones
COPIES = 2 * _EACH_WAY * len(_PERTURBATIONS)


def plan(count: int) -> tuple[Tensor, Tensor]:
    """Say what `perturbed` makes of so many images.

    Returns:
        Each copy's original, and its kind: a number for each perturbation and direction.
    """
    order = torch.randperm(COPIES, generator=torch.Generator().manual_seed(0))
    return order % count, torch.arange(COPIES) // _EACH_WAY


def perturbed(images: Tensor, batch_size: int) -> Iterator[Tensor]:
    """Make `COPIES` perturbed copies of (N, C, H, W) images, as batches of floats.

    Every other copy is clipped to the images' range, as it would be in a picture's file.
    """
    like = images if images.is_floating_point() else images[:0].float()
    low, high = (float(end) for end in images.aminmax())
    strengths = torch.linspace(-1, 1, 2 * _EACH_WAY).to(like).view(-1, 1, 1, 1)
    sources = plan(len(images))[0].view(len(_PERTURBATIONS), -1)
    for perturb, rows in zip(_PERTURBATIONS, sources, strict=True):
        for batch in torch.arange(len(rows)).split(batch_size):
            copies = perturb(images[rows[batch]].to(like), strengths[batch])
            copies[::2].clamp_(low, high)
            yield copies
