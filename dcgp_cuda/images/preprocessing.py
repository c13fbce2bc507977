"""From raw pixels to the model's inputs."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..models.layers import convolve

_ZCA_SIDE, _ZCA_RIDGE = 5, 0.1  # the ridge is a share of the mean eigenvalue


class Standardise(nn.Module):
    """Gives each channel a mean of zero and a variance of one, and optionally whitens by ZCA.

    The whitening is a filter: the rows of a small patch's ZCA matrix that give its centre pixel.
    Unlike a matrix over whole images, it is cheap at any image size, and commutes with shifts.
    """

    mean: Tensor
    std: Tensor
    zca: Tensor | None

    def __init__(self, channels: int, whiten: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))
        zca = torch.zeros(channels, channels, _ZCA_SIDE, _ZCA_SIDE) if whiten else None
        self.register_buffer("zca", zca)

    def _scaled(self, images: Tensor) -> Tensor:
        x = (images.to(self.mean.dtype) - self.mean) / self.std
        return x if self.zca is None else functional.pad(x, (_ZCA_SIDE // 2,) * 4, "replicate")

    def forward(self, images: Tensor) -> Tensor:
        x = self._scaled(images)
        return x if self.zca is None else convolve(x, self.zca)

    def fit(self, images: Tensor) -> None:
        std, mean = torch.std_mean(images.double(), (0, 2, 3), correction=0)
        self.mean.copy_(mean.view_as(self.mean))
        self.std.copy_(torch.where(std > 0, std, 1).view_as(self.std))
        if self.zca is None:
            return
        step = math.ceil(min(images.shape[2:]) / 8)
        patches = (
            functional.unfold(self._scaled(images), _ZCA_SIDE, stride=step)
            .mT.flatten(0, 1)
            .double()
        )
        covariance = patches.T @ patches / len(patches)
        values, vectors = torch.linalg.eigh(covariance)
        matrix = vectors / (values + _ZCA_RIDGE * values.mean() + 1e-12).sqrt() @ vectors.T
        rows = matrix[_ZCA_SIDE**2 // 2 :: _ZCA_SIDE**2]
        scale = float((rows @ covariance @ rows.T).diagonal().mean().sqrt()) or 1.0
        self.zca.copy_(rows.view_as(self.zca) / scale)


def augment(images: Tensor, flip: bool, shift: int) -> Tensor:
    """Mirror half of the images, and move each by up to `shift` pixels, repeating its edge."""
    if not flip and not shift:
        return images
    (n, channels, height, width), device = images.shape, images.device
    moves = torch.randint(-shift, shift + 1, (2, n, 1), device=device)
    rows = (torch.arange(height, device=device) + moves[0]).clamp(0, height - 1)
    columns = (torch.arange(width, device=device) + moves[1]).clamp(0, width - 1)
    if flip:
        columns = torch.where(torch.rand(n, 1, device=device) < 0.5, width - 1 - columns, columns)
    sources = (rows[:, :, None] * width + columns[:, None]).view(n, 1, -1)
    return images.flatten(2).gather(2, sources.expand(-1, channels, -1)).view(images.shape)
