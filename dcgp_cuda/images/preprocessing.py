"""From raw pixels to the model's inputs."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops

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

    def forward(
        self, images: Tensor, flip: bool = False, shift: int = 0, cutout: int = 0
    ) -> Tensor:
        """For training, it also mirrors half of the images, moves each by up to `shift` pixels, and
        sets a square of side `cutout` to zero."""
        moves = flips = cuts = None
        n, device = images.shape[0], images.device
        if flip or shift:
            moves = torch.randint(-shift, shift + 1, (2, n, 1), device=device)
        if flip:
            flips = torch.rand(n, 1, device=device).to(self.mean.dtype)
        if cutout:
            cuts = torch.rand(2, n, device=device).to(self.mean.dtype)
        return ops.prepare_batch(images, self.mean, self.std, self.zca, moves, flips, cuts, cutout)

    def fit(self, images: Tensor) -> None:
        std, mean = torch.std_mean(images.double(), (0, 2, 3), correction=0)
        self.mean.copy_(mean.view_as(self.mean))
        self.std.copy_(torch.where(std > 0, std, 1).view_as(self.std))
        if self.zca is None:
            return
        step = math.ceil(min(images.shape[2:]) / 8)
        x = ops.prepare_batch(images, self.mean, self.std)
        x = functional.pad(x, (_ZCA_SIDE // 2,) * 4, "replicate")
        patches = functional.unfold(x, _ZCA_SIDE, stride=step).mT.flatten(0, 1).double()
        covariance = patches.T @ patches / len(patches)
        values, vectors = torch.linalg.eigh(covariance)
        matrix = vectors / (values + _ZCA_RIDGE * values.mean() + 1e-12).sqrt() @ vectors.T
        rows = matrix[_ZCA_SIDE**2 // 2 :: _ZCA_SIDE**2]
        scale = float((rows @ covariance @ rows.T).diagonal().mean().sqrt()) or 1.0
        self.zca.copy_(rows.view_as(self.zca) / scale)
