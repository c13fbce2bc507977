"""The scale that pixels are on."""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError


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
        """What puts the images on this scale: 1, or 1/255 for bytes. Else it refuses."""
        if not images.size or not (found := PixelRange.of(images)).peak:
            return 1.0
        factor = 1 / 255 if found.are_bytes and self.is_unit and not self.are_bytes else 1.0
        span = self.high - self.low
        outside = found.low * factor < self.low - span / 2 or found.high * factor > self.high + span
        outside |= self.low >= 0 and found.low < -0.2 * found.peak  # they have been centred
        if (
            found.are_bytes and self.high <= 255
        ):  # however dark they are, but 0s and 1s may be a mask
            faint = found.is_unit and factor != 1
        else:
            faint = (found.is_unit and not self.is_unit) or found.peak < self.peak / 100
        if outside or faint:
            raise InputError(
                f"these {images.dtype} pixels run from {found.low:g} to {found.high:g}, but the "
                f"model was trained on {'bytes' if self.are_bytes else 'floats'} from "
                f"{self.low:g} to {self.high:g}. Put them on that scale, in that type."
            )
        return factor


ALL_BYTES = PixelRange(0.0, 255.0, are_bytes=True)
