"""What images a model takes, how a source is brought to that form, and which it has seen."""

import base64
import math
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ..data import Split, Streamed, datasets, listed, released, sources
from ..data.arrays import Shape, as_images
from ..data.holding import NO_MARKS, Sides
from ..data.scale import BYTE, PixelRange
from ..data.streams import Form
from ..errors import InputError


def _no_marks() -> np.ndarray:
    return NO_MARKS


def _text(marks: np.ndarray) -> str:
    return base64.b64encode(marks.astype("<i8").tobytes()).decode()


def _marks(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<i8")


@dataclass
class InputSpec:
    shape: Shape
    pixel_range: PixelRange
    resizes: bool = False  # whether arrays of another size are resized, or refused
    white: float | None = BYTE  # the scale that pictures are put on; None leaves them as stored
    marks: np.ndarray | None = field(default_factory=_no_marks)  # None if it began in format 1
    trained_on: np.ndarray = field(default_factory=_no_marks)  # format 1's marks of files
    aside: tuple[np.ndarray, ...] = ()  # the marks of those held out to validate, and to test
    reading: dict[str, Any] = field(default_factory=dict)  # its `target`, `files` and `layout`

    @classmethod
    def of(cls, data: Split | Streamed, resizes: bool) -> Self:
        if (found := data.pixel_range).low == found.high:
            raise InputError(f"every pixel in {data.name} is {found.low:g}")
        if data.white:  # pictures have one scale, however dark these were
            whole = replace(found, low=min(found.low, 0.0), high=max(found.high, data.white))
            return cls(data.shape, whole, resizes or data.names is not None, data.white)
        white = BYTE if found.are_bytes else 1 if found.is_unit else None
        return cls(data.shape, found, resizes, white)

    def description(self) -> dict[str, Any]:
        return {
            "image_shape": self.shape,
            "pixel_range": astuple(self.pixel_range),
            "resizes": self.resizes,
            "white": self.white,
            "marks": None if self.marks is None else _text(self.marks),
            "trained_on": _text(self.trained_on),
            "aside": [_text(marks) for marks in self.aside],
            "reading": self.reading,
        }

    @classmethod
    def described(cls, description: dict[str, Any]) -> Self:
        return cls(
            tuple(description["image_shape"]),
            PixelRange(*description["pixel_range"]),
            description.get("resizes", False),
            description.get("white", BYTE),
            None if (marks := description.get("marks")) is None else _marks(marks),
            _marks(description.get("trained_on", "")),
            tuple(map(_marks, description.get("aside", ()))),
            description.get("reading", {}),
        )

    @property
    def form(self) -> Form:
        # Otherwise the shape tells the layout, and any will do.
        layout = self.reading.get("layout") if self.shape[0] == self.shape[2] else None
        return Form(self.shape, self.resizes, layout, self.white)

    @property
    def sides(self) -> Sides:
        aside = np.concatenate([NO_MARKS, *self.aside])
        return Sides(
            np.setdiff1d(NO_MARKS if self.marks is None else self.marks, aside), *self.aside
        )

    def inherit(self, other: Self, data: Split | Streamed) -> None:
        """Go on from a trained model, with this data."""
        if data.shape != other.shape:
            raise InputError(
                f"the trained model takes (C, H, W) = {other.shape}; found {data.shape}"
            )
        if other.pixel_range.factor_for(data[:500].images) != 1:
            raise InputError("the trained model takes 0–1 floats; found bytes. Divide them by 255.")
        own, old = self.pixel_range, other.pixel_range
        self.pixel_range = replace(old, low=min(own.low, old.low), high=max(own.high, old.high))
        self.resizes, self.white = self.resizes or other.resizes, other.white
        self.marks = NO_MARKS if other.marks is None else other.marks
        self.trained_on, self.aside = other.trained_on, other.aside

    def remember(
        self,
        trained: Split | Streamed,
        validated: Split | Streamed | None = None,
        tested: Any = None,
    ) -> None:
        """The images of a run, and the marks of those that it leaves for a test."""
        used, checked, tested = (
            NO_MARKS if marks is None else marks
            for marks in (trained.marks, validated.marks if validated else None, tested)
        )
        before = self.sides
        self.marks = np.unique(
            np.concatenate([NO_MARKS if self.marks is None else self.marks, used, checked])
        )
        self.aside = (
            np.setdiff1d(np.union1d(before.validated, checked), used),
            np.setdiff1d(np.union1d(before.tested, tested), np.union1d(used, checked)),
        )

    def _known(self, data: Split | Streamed) -> np.ndarray:
        known = data.among(self.marks)
        if self.trained_on.size and (files := released.file_marks(data)) is not None:
            known |= np.isin(files, self.trained_on)
        return known

    def seen(self, data: Split | Streamed) -> int:
        """How many of these images the model was trained or validated on."""
        return int(self._known(data).sum())

    def _unseen(self, data: Split | Streamed) -> Split | Streamed:
        if self.marks is None and data.names is None:
            return data.noting(
                f"{data.name} has no test part, and a model of format 1 does not know which "
                "arrays it was trained on. If it was trained on these, the scores are no test."
            )
        if not (known := self._known(data)).any():
            return data
        if known.all():
            raise InputError(
                f"the model was trained on every image in {data.name}. Evaluate it on others."
            )
        return data[np.flatnonzero(~known)].noting(
            f"Using the {(~known).sum():,} of {len(data):,} images that were held out from training"
        )

    def test_part(self, source: str | Path, numeric: bool = False) -> Split | Streamed:
        """What to evaluate on. Of a source without parts, the images that the model never saw."""
        how = self.reading | {"layout": None, "numeric": numeric}
        return sources.test_part(source, self.form, self._unseen, **how)

    def unlabelled(self, source: str | Path) -> Split | Streamed:
        """What to predict: a picture, a folder of them, or DATA's test part."""
        return sources.unlabelled(source, self.form, self.reading.get("files"))

    def _arrays(self, images: Any, layout: str | None) -> Iterable[np.ndarray]:
        form = replace(self.form, layout=layout or self.form.layout)
        if isinstance(images, str | Path):
            images = self.unlabelled(images)
        if isinstance(images, Split):
            return [replace(form, layout="NCHW").images(images.images)]
        if isinstance(images, Streamed):
            return replace(images, form=replace(form, layout=images.form.layout)).chunks()
        if datasets.is_dataset(images):
            return datasets.chunks(images, form)
        if listed.are_paths(images):
            return listed.of_files(images, form).chunks()
        return [form.pixels(images)[None] if isinstance(images, Image) else form.images(images)]

    def tensor(self, images: Tensor, layout: str | None) -> Tensor:
        """Pixels of the model's own size as (N, C, H, W), by steps that autograd can follow."""
        self.pixel_range.factor_for(as_images(images, self.shape, layout))  # for its errors
        size = math.prod(self.shape)
        places = np.arange(images.numel()).reshape(images.shape) % size
        order = torch.from_numpy(as_images(places, self.shape, layout)[0]).long()
        return images.reshape(-1, size)[:, order]

    def batches(self, images: Any, size: int, layout: str | None = None) -> Iterator[Tensor]:
        """Anything that `predict` takes, as (N, C, H, W) pixels on the training images' scale."""
        for array in self._arrays(images, layout):
            factor = 1 if getattr(images, "on_scale", 0) else self.pixel_range.factor_for(array)
            for start in range(0, max(len(array), 1), size):
                batch = torch.tensor(array[start : start + size])
                yield batch if factor == 1 else batch * factor
