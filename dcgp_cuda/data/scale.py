"""The scale that pixels are on."""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError

BYTE, WORD = 255, 65535  # white, in 8 bits and in 16


@dataclass(frozen=True)
class PixelRange:
    """The scale of some images.

    Attributes:
        low: Their least value.
        high: Their greatest value.
        are_bytes: Whether they came as uint8.
    """

    low: float
    high: float
    are_bytes: bool

    @classmethod
    def of(cls, images: np.ndarray) -> "PixelRange":
        """Measure an array of images."""
        return cls(float(images.min()), float(images.max()), images.dtype == np.uint8)

    @property
    def is_unit(self) -> bool:
        """Whether the values lie within 0–1, or nearly."""
        return self.low >= -0.1 and self.high <= 1.1  # resizing can overshoot

    @property
    def peak(self) -> float:
        """The greatest distance of a value from zero."""
        return max(-self.low, self.high)

    def factor_for(self, images: np.ndarray) -> float:
        """Check that images are on this scale, or can be put on it.

        They may reach twice as far from zero. They may be any amount darker, unless their type or
        their lying within 0–1 hints at another scale. A signal of floats may be quiet or have a
        spike, so the novelty score alone judges its scale.

        Args:
            images: (N, C, H, W).

        Returns:
            The factor that puts them on this scale: 1, or 1/255 for bytes.

        Raises:
            InputError: They are on another scale.
        """
        if images.shape[2:3] == (1,) and images.shape[3] > 1 and images.dtype != np.uint8:
            return 1.0
        if not images.size or not (own := PixelRange.of(images)).peak:
            return 1.0
        factor = 1 / BYTE if own.are_bytes and self.is_unit and not self.are_bytes else 1.0
        far = own.peak * factor > 2 * self.peak
        far |= own.low < 2 * min(self.low, 0) - own.peak / 5
        if own.is_unit:
            dark = not (self.are_bytes if own.are_bytes else self.is_unit)
        else:
            reach = BYTE if own.are_bytes else own.peak
            dark = own.are_bytes != self.are_bytes and reach < self.peak / 10
        if far or dark:
            raise InputError(
                f"these {images.dtype} pixels run from {own.low:g} to {own.high:g}, but the "
                f"model was trained on {'bytes' if self.are_bytes else 'floats'} from "
                f"{self.low:g} to {self.high:g}. Put them on that scale, in that type."
            )
        return factor


ALL_BYTES = PixelRange(0.0, 255.0, are_bytes=True)
