"""The scale that pixels are on."""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError

BYTE, WORD = 255, 65535  # white, in 8 bits and in 16


@dataclass(frozen=True)
class PixelRange:
    """The least and greatest value in some images, and whether they came as bytes."""

    low: float
    high: float
    are_bytes: bool

    @classmethod
    def of(cls, images: np.ndarray) -> "PixelRange":
        return cls(float(images.min()), float(images.max()), images.dtype == np.uint8)

    @property
    def is_unit(self) -> bool:
        return self.low >= -0.1 and self.high <= 1.1  # resizing can overshoot

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def factor_for(self, images: np.ndarray) -> float:
        """What puts the images on this scale: 1, or 1/255 for bytes. Else it refuses.

        They may reach twice as far from zero. They may be any amount darker, unless their type
        or their lying within 0–1 hints at another scale. A signal of floats may be quiet or have
        a spike, so the novelty score alone judges its scale.
        """
        if images.shape[2:3] == (1,) and images.shape[3] > 1 and images.dtype != np.uint8:
            return 1.0
        if not images.size or not (found := PixelRange.of(images)).peak:
            return 1.0
        factor = 1 / BYTE if found.are_bytes and self.is_unit and not self.are_bytes else 1.0
        far = found.peak * factor > 2 * self.peak
        far |= found.low < 2 * min(self.low, 0) - found.peak / 5
        if found.is_unit:
            dark = not (self.are_bytes if found.are_bytes else self.is_unit)
        else:
            reach = BYTE if found.are_bytes else found.peak
            dark = found.are_bytes != self.are_bytes and reach < self.peak / 10
        if far or dark:
            raise InputError(
                f"these {images.dtype} pixels run from {found.low:g} to {found.high:g}, but the "
                f"model was trained on {'bytes' if self.are_bytes else 'floats'} from "
                f"{self.low:g} to {self.high:g}. Put them on that scale, in that type."
            )
        return factor


ALL_BYTES = PixelRange(0.0, 255.0, are_bytes=True)
