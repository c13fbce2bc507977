"""From raw pixels to the model's inputs."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..modules import FusedModule, noise_on

_ZCA_SIDE = 5
ZCA_RIDGE = 0.1


class Standardise(FusedModule):
    """Gives each channel a mean of zero and a variance of one, and optionally whitens the image.

    The whitening is ZCA (zero-phase component analysis), which removes the correlation between
    nearby pixels. It is done as a filter: the rows of a small patch's ZCA matrix that give its
    centre pixel. Unlike a matrix over whole images, that is cheap at any size, and commutes with
    shifts. Until `fit` is called, a module without whitening changes nothing.

    Args:
        channels: The images' channels.
        whiten: Whether to whiten.
        centre: Whether each image's own mean is first subtracted from each of its channels.
    """

    mean: Tensor
    std: Tensor
    zca: Tensor | None

    def __init__(self, channels: int, whiten: bool = False, centre: bool = False) -> None:
        super().__init__()
        self.centre = centre
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))
        zca = torch.zeros(channels, channels, _ZCA_SIDE, _ZCA_SIDE) if whiten else None
        self.register_buffer("zca", zca)

    def forward(
        self, images: Tensor, flip: bool = False, shift: int = 0, cutout: int = 0
    ) -> Tensor:
        """Standardise raw pixels and, for training, augment them at random.

        Args:
            images: Bytes or floats, (N, C, H, W).
            flip: Whether to mirror half of the images.
            shift: The most pixels by which to move each, along each axis.
            cutout: The side of a square in each that is set to zero.

        Returns:
            The model's input, (N, C, H, W).
        """
        images = self._centred(images)
        moves = flips = cuts = None
        n, random = images.shape[0], noise_on(images.device)
        if flip or shift:
            moves = torch.randint(-shift, shift + 1, (2, n, 1), **random)
        if flip:
            flips = torch.rand(n, 1, **random).to(self.mean.dtype)
        if cutout:
            cuts = torch.rand(2, n, **random).to(self.mean.dtype)
        return self.operators.prepare_batch(
            images, self.mean, self.std, self.zca, moves, flips, cuts, cutout
        )

    def _centred(self, images: Tensor) -> Tensor:
        if not self.centre:
            return images
        images = images.to(self.mean.dtype)
        return images - images.mean((2, 3), keepdim=True)

    def fit(self, images: Tensor, ridge: float = ZCA_RIDGE) -> None:
        """Measure the means, deviations and whitening.

        Args:
            images: Raw training images, (N, C, H, W).
            ridge: The fraction of the patches' mean eigenvalue that is added to each before the
                whitening. The larger it is, the less are fine detail and noise amplified.
        """
        images = self._centred(images)
        std, mean = torch.std_mean(images.double(), (0, 2, 3), correction=0)
        self.mean.copy_(mean.view_as(self.mean))
        self.std.copy_(torch.where(std > 0, std, 1).view_as(self.std))
        if self.zca is None:
            return
        step = math.ceil(min(images.shape[2:]) / 8)
        x = self.operators.prepare_batch(images, self.mean, self.std)
        x = functional.pad(x, (_ZCA_SIDE // 2,) * 4, "replicate")
        patches = functional.unfold(x, _ZCA_SIDE, stride=step).mT.flatten(0, 1).double()
        covariance = patches.T @ patches / len(patches)
        values, vectors = torch.linalg.eigh(covariance)
        matrix = vectors / (values + ridge * values.mean() + 1e-12).sqrt() @ vectors.T
        rows = matrix[_ZCA_SIDE**2 // 2 :: _ZCA_SIDE**2]
        scale = float((rows @ covariance @ rows.T).diagonal().mean().sqrt()) or 1.0
        self.zca.copy_(rows.view_as(self.zca) / scale)
