"""What images a model takes, how a source is brought to that form, and which it has seen."""

import base64
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ..data import Split, Streamed, datasets, sources
from ..data.arrays import Shape
from ..data.scale import ALL_BYTES, PixelRange
from ..data.streams import Form
from ..errors import InputError


@dataclass
class Intake:
    shape: Shape
    pixel_range: PixelRange
    resizes: bool = False  # whether arrays of another size are resized, or refused
    trained_on: np.ndarray = field(default_factory=lambda: np.empty(0, "<i8"))  # marks

    @classmethod
    def of(cls, data: Split | Streamed, resizes: bool) -> Self:
        if (pixel_range := data.pixel_range).low == pixel_range.high:
            raise InputError(f"every pixel in {data.name} is {pixel_range.low:g}")
        if data.marks is not None:  # picture files have one scale, however dark these were
            return cls(data.shape, ALL_BYTES, resizes=True)
        return cls(data.shape, pixel_range, resizes)

    def description(self) -> dict[str, Any]:
        return {
            "image_shape": self.shape,
            "pixel_range": astuple(self.pixel_range),
            "resizes": self.resizes,
            "trained_on": base64.b64encode(self.trained_on.tobytes()).decode(),
        }

    @classmethod
    def described(cls, description: dict[str, Any]) -> Self:
        return cls(
            tuple(description["image_shape"]),
            PixelRange(*description["pixel_range"]),
            description.get("resizes", False),
            np.frombuffer(base64.b64decode(description.get("trained_on", "")), "<i8"),
        )

    def inherit(self, other: Self, data: Split | Streamed) -> None:
        """Go on from a trained model, with this data."""
        if other.pixel_range.factor_for(data[:500].images) != 1:
            raise InputError("the model to grow from was trained on 0–1 floats, not on bytes")
        self.trained_on = other.trained_on

    def remember(self, data: Split | Streamed) -> None:
        """Keep these pictures out of `test_part`."""
        if data.marks is not None:
            self.trained_on = np.union1d(self.trained_on, data.marks)

    def test_part(self, source: str | Path) -> Split | Streamed:
        """What to evaluate on. Of class folders without a test part, the pictures held out."""
        return sources.test_part(source, self.shape, self.resizes, self.trained_on)

    def unlabelled(self, source: str | Path) -> Split | Streamed:
        """What to predict: a picture, a folder of them, or DATA's test part."""
        return sources.unlabelled(source, self.shape, self.resizes)

    def _arrays(self, images: Any, layout: str | None) -> Iterable[np.ndarray]:
        form = Form(self.shape, self.resizes, layout)
        if isinstance(images, str | Path):
            images = self.unlabelled(images)
        if isinstance(images, Split):
            return [replace(form, layout="NCHW").images(images.images)]
        if isinstance(images, Streamed):
            return replace(images, form=replace(form, layout=images.form.layout)).chunks()
        if datasets.is_dataset(images):
            return datasets.chunks(images, form)
        return [form.pixels(images)[None] if isinstance(images, Image) else form.images(images)]

    def batches(self, images: Any, size: int, layout: str | None = None) -> Iterator[Tensor]:
        """Anything that `predict` takes, as (N, C, H, W) pixels on the training images' scale."""
        for array in self._arrays(images, layout):
            factor = self.pixel_range.factor_for(array)
            for start in range(0, max(len(array), 1), size):
                batch = torch.tensor(array[start : start + size])
                yield batch if factor == 1 else batch * factor
