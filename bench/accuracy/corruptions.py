"""Changes that leave an image's class as it is, each at three strengths.

They share no code with the perturbations that the novelty score learns from, and the strongest go
further than those. JPEG compression is a kind that the score never meets.
"""

import io
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from dcgp_cuda.data.arrays import resized


def _contrast(x: np.ndarray, factor: float) -> np.ndarray:
    mean = x.mean((1, 2, 3), keepdims=True)
    return mean + factor * (x - mean)


def _blur(x: np.ndarray, sd: float) -> np.ndarray:
    return gaussian_filter(x, (0, 0, sd, sd))


def _resize(x: np.ndarray, factor: float) -> np.ndarray:
    return resized(resized(x, tuple(round(factor * side) for side in x.shape[2:])), x.shape[2:])


def _jpeg(x: np.ndarray, quality: float) -> np.ndarray:
    def compressed(image: np.ndarray) -> np.ndarray:
        picture = Image.fromarray(image.transpose(1, 2, 0).squeeze().astype(np.uint8))
        picture.save(file := io.BytesIO(), "JPEG", quality=quality)
        return np.atleast_3d(Image.open(file)).transpose(2, 0, 1)

    return np.stack([compressed(image) for image in x])


# By name: the change of (N, C, H, W) floats from 0 to 255, and its amount at each strength.
CORRUPTIONS: dict[str, tuple[Callable[[np.ndarray, float], np.ndarray], tuple[float, ...]]] = {
    "brightness": (lambda x, levels: x + levels, (10, 20, 50)),
    "exposure": (lambda x, factor: x * factor, (1.1, 0.75, 0.5)),
    "contrast": (_contrast, (0.85, 0.7, 0.4)),
    "gamma": (lambda x, gamma: 255 * (x / 255) ** gamma, (0.8, 1.5, 0.5)),
    "blur": (_blur, (0.4, 0.6, 1.5)),
    "sharpening": (lambda x, amount: x + amount * (x - _blur(x, 1)), (0.5, 1, 3)),
    "resizing": (_resize, (0.9, 0.7, 0.4)),
    "noise": (lambda x, sd: x + np.random.default_rng(0).normal(0, sd, x.shape), (5, 20, 50)),
    "JPEG": (_jpeg, (90, 60, 20)),
}


def corrupted(images: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Give each corruption of (N, C, H, W) bytes, as bytes, under a name such as "blur 0.6"."""
    for name, (change, amounts) in CORRUPTIONS.items():
        for amount in amounts:
            pixels = change(images.astype(np.float32), amount)
            yield f"{name} {amount:g}", pixels.round().clip(0, 255).astype(np.uint8)
