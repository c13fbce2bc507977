"""Images and labels in one form, however they were laid out."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from ..errors import InputError
from ..limits import MAX_SIDE, require_choice, require_memory
from . import holding
from .labels import as_array, as_labels, as_numbers, described
from .marks import marks_of
from .scale import PixelRange

Shape = tuple[int, int, int]  # (C, H, W); a signal is (C, 1, L)
LAYOUTS = "NCHW", "NHWC", "NHW", "NCL", "NLC", "NL"
_MIN_SAMPLES = 16  # in the rows of a matrix that are taken for signals
_FEW_CHANNELS = 64


def is_signal(shape: Shape) -> bool:
    return shape[1] == 1 < shape[2]


@dataclass(frozen=True, kw_only=True)
class Images:
    """What images in memory and streamed ones share. Labels are as the user has them."""

    unit = "images"
    labels: np.ndarray | None  # (N,) classes, or (N, columns) floats
    columns: tuple[Any, ...] = ()  # of those floats or of one-hot rows: their names, or 0, 1, …
    name: str = "the data"
    names: np.ndarray | None = None  # of picture files
    marks: np.ndarray | None = None  # hashes of labelled images' pixels, before any resizing
    groups: np.ndarray | None = None  # a hold-out keeps the images of one on one side
    notes: tuple[str, ...] = ()  # what the user should hear about the reading
    class_names: tuple[str, ...] = ()  # of the labels 0, 1, …, where the source has them
    white: float | None = None  # the value of white, if they are pictures
    on_scale: bool = False  # known to be on a model's scale, however dark a batch of them is
    # These tell of a training part's source. A selection of rows has none of them.
    validation: Any = None  # its validation part, as images of the same kind
    whole: Any = None  # all of it, if a test part was held out
    tested: np.ndarray | None = None  # the marks of that part
    test_count: int = 0

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        raise NotImplementedError

    def _facts_about(self, rows: np.ndarray | slice) -> dict[str, Any]:
        facts = {key: getattr(self, key) for key in ("labels", "names", "marks", "groups")}
        chosen = {key: None if each is None else each[rows] for key, each in facts.items()}
        return chosen | {"validation": None, "whole": None, "tested": None, "test_count": 0}

    def noting(self, *texts: str) -> Self:
        return replace(self, notes=(*self.notes, *texts))

    def require_labels(self) -> np.ndarray:
        if self.labels is None:
            hint = "" if self.names is None else ": its pictures lie in no class folders"
            raise InputError(f"{self.name} has no labels{hint}")
        return self.labels

    @property
    def numeric(self) -> bool:
        return self.require_labels().ndim == 2

    def named(self, classes: Sequence[Any] | None = None) -> Self:
        """With its classes' names as the labels, unless a model's `classes` are not those."""
        if not self.class_names or (classes and not set(classes) & set(self.class_names)):
            return self
        labels = np.array(self.class_names)[self.require_labels()]
        return replace(self, labels=labels, class_names=(), columns=())

    def with_numbers(self) -> Self:
        """With labels that were taken for classes as columns of numbers."""
        labels = as_numbers(self.require_labels(), self.columns, self.name)
        return replace(self, labels=labels, columns=self.columns or (0,), class_names=())

    def classes(self) -> np.ndarray:
        """(N,): the labels, which must be classes."""
        if self.numeric:
            raise InputError(
                f"classes must be whole numbers, strings or one-hot rows, and {self.name} has "
                "fractions or several columns. Those need the gaussian or bernoulli likelihood."
            )
        return self.require_labels()

    def among(self, marks: np.ndarray | None) -> np.ndarray:
        """(N,) bool: which of these images have one of the marks."""
        if self.marks is None or marks is None:
            return np.zeros(len(self), bool)
        return np.isin(self.marks, marks)

    def hold_out(
        self,
        fraction: float,
        seed: int,
        kept: np.ndarray | None = None,
        held: np.ndarray | None = None,
    ) -> tuple[Self, Self]:
        """The rest, and a seeded share of each class, which is empty if none can spare an image.

        Copies and groups stay on one side, and every class stays among the rest. Images whose
        marks are `kept` or `held` stay where they were.
        """
        units = np.arange(len(self)) if self.marks is None else self.marks
        strata = classes = np.zeros(len(self)) if self.numeric else self.classes()
        if self.groups is not None:
            units = holding.units_of(units, self.groups)
            if len({*zip(units, classes, strict=True)}) > len({*units}):  # they mix classes
                strata = np.zeros(len(self))
        stay, out = (np.isin(units, units[self.among(marks)]) for marks in (kept, held))
        new, out = ~stay & ~out, out & ~stay
        share = holding.first_share if new.all() else holding.further_share
        out[new] = share(strata[new], units[new], fraction, seed)
        out = holding.leaving_some(out, classes, units)
        return self[np.flatnonzero(~out)], self[np.flatnonzero(out)]

    def summary(self) -> list[str]:
        """What was understood of the data, in a few lines."""
        sizes = {
            "train": len(self),
            "validate": len(self.validation or ()),
            "test": self.test_count,
        }
        channels, height, width = self.shape
        size = f"{width:,} samples long" if is_signal(self.shape) else f"{height}×{width}"
        return [
            ("Signals: " if is_signal(self.shape) else "Images: ")
            + ", ".join(f"{count:,} to {use}" for use, count in sizes.items() if count),
            f"Each is {size}, with {channels} channel{'s' * (channels > 1)} of "
            f"{'bytes' if self.dtype == np.uint8 else 'floats'}",
            *described(self.named().require_labels(), self.columns),
        ]


@dataclass(frozen=True)
class Split(Images):
    """(N, C, H, W) images in memory, as uint8 or float32."""

    images: np.ndarray

    @classmethod
    def of(
        cls,
        images: Any,
        labels: Any = None,
        name: str = "the data",
        shape: Shape | None = None,
        layout: str | None = None,
        groups: Any = None,
    ) -> Self:
        given = as_array(images)
        images = as_images(given, shape, layout)
        if not len(images):
            raise InputError("there are no images")
        marks = None if labels is None else marks_of(images)
        if groups is not None and (groups := as_array(groups).astype(str)).shape != (len(images),):
            raise InputError(
                f"expected a group for each of {len(images)} images; found {groups.shape}"
            )
        split = cls(images, **as_labels(labels, len(images)), name=name, marks=marks, groups=groups)
        return split if shape or layout else split.noting(*_doubts(given.shape, split.shape))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        images = np.ascontiguousarray(self.images[rows])
        return replace(self, images=images, **self._facts_about(rows))

    @property
    def shape(self) -> Shape:
        return self.images.shape[1], self.images.shape[2], self.images.shape[3]

    @property
    def dtype(self) -> np.dtype:
        return self.images.dtype

    @property
    def pixel_range(self) -> PixelRange:
        return PixelRange.of(self.images)

    def resized(self, size: tuple[int, int]) -> Self:
        return replace(self, images=resized(self.images, size))

    def fingerprint(self) -> str:
        checksum = zlib.crc32(self.require_labels().tobytes(), zlib.crc32(self.images.data))
        return f"{self.images.shape} {checksum:08x}"


def resized(images: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """(N, C, H, W) stretched to (rows, columns), by Pillow's antialiased bilinear filter."""
    if images.shape[2:] == size:
        return images
    shape = *images.shape[:2], *size
    if len(images) > 1:  # the check takes longer than a picture
        needs = {"Lower image size.": math.prod(shape) * images.itemsize}
        require_memory(needs, torch.device("cpu"))
    result = np.empty(shape, images.dtype)
    for index in np.ndindex(images.shape[:2]):
        plane = Image.fromarray(images[index])
        result[index] = plane.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    return result


def _channels_last(found: tuple[int, ...], shape: Shape | None) -> bool:
    """Whether images of this shape are (H, W, C), going by the expected shape or by looks."""
    if shape is not None and len({*found, *shape}) > 1:
        return found == (*shape[1:], shape[0])  # if neither fits, the caller says so
    if found[1] == 1 and found[2] not in (2, 3, 4):
        return False  # features, (C, 1, 1), or signals, (C, 1, L)
    # Channels are most likely 1 or 3, or else few, or else beside a square.
    first, last = ((c in (1, 3), c <= 4, h == w) for c, h, w in (found, found[::-1]))
    if first != last:
        return last > first
    raise InputError(
        f"are images of shape {found} (C, H, W) or (H, W, C)? Give a layout of 'NCHW' or 'NHWC', "
        "as --layout, as an entry named `layout` in an .npz or as that argument in Python."
    )


def _doubts(given: tuple[int, ...], read: Shape) -> list[str]:
    """About an array that came without a layout."""
    if len(given) == 2 and (side := math.isqrt(given[1])) ** 2 == given[1]:
        return [f"The rows are read as signals. If they are images, make them (N, {side}, {side})."]
    if len(given) == 3 and not is_signal(read) and max(read[1:]) >= 4 * min(read[1:]):
        layout = "NCL" if read[1] < read[2] else "NLC"
        return [
            f"The arrays are read as grey images. If they are signals, give the layout {layout}."
        ]
    return []


def _are_signals(given: tuple[int, ...], shape: Shape | None, layout: str | None) -> bool:
    if len(given) > 3 or layout in ("NCL", "NLC", "NL"):
        return len(given) <= 3
    if shape is not None:
        return is_signal(shape) and given != shape
    if len(given) == 2:
        return given[1] >= _MIN_SAMPLES
    sides = given[1:] or (0,)
    return layout is None and max(sides) > MAX_SIDE and min(sides) <= _FEW_CHANNELS


def _as_signals(array: np.ndarray, shape: Shape | None, layout: str | None) -> np.ndarray:
    """(N, C, 1, L). Without a layout, the expected shape tells the axes, or else their lengths."""
    if shape is not None and array.ndim < 2 + (shape[0] > 1):
        array = array[None]
    if array.ndim != 3:
        return array[:, None, None] if array.ndim == 2 else array
    if layout in ("NCL", "NLC"):
        last = layout == "NLC"
    else:
        last = array.shape[1] != shape[0] if shape else array.shape[1] > array.shape[2]
    return (array.swapaxes(1, 2) if last else array)[:, :, None]


def as_images(images: Any, shape: Shape | None = None, layout: str | None = None) -> np.ndarray:
    """(N, C, H, W), as uint8 or float32. With an expected shape, one image alone will also do."""
    array = as_array(images)
    given = array.shape
    if array.dtype.kind not in "buif":
        raise InputError(f"images must hold real numbers; found {array.dtype}")
    require_choice("layout", layout or "NCHW", LAYOUTS)
    if _are_signals(given, shape, layout):
        array, layout = _as_signals(array, shape, layout), "NCHW"
    elif shape is not None and array.ndim < 4:
        one_grey = array.ndim == 2 or (shape[0] == 1 and given == (*shape[1:], 1))
        array = array[None] if one_grey or shape[0] > 1 else array
    if array.ndim == 3:
        array = array[:, None]
    elif array.ndim != 4 or 0 in array.shape[1:]:
        raise InputError(
            "images must be (N, H, W), (N, H, W, C) or (N, C, H, W), and signals (N, C, L) or "
            f"(N, L) with L at least {_MIN_SAMPLES}; found {given}"
        )
    elif layout == "NHWC" or (layout is None and _channels_last(array.shape[1:], shape)):
        array = array.transpose(0, 3, 1, 2)
    if shape is not None and array.shape[1:] != shape:
        kind = (
            f"signals with (C, L) = {shape[::2]}"
            if is_signal(shape)
            else f"images with (C, H, W) = {shape}"
        )
        raise InputError(f"expected {kind}; found an array of {given}")
    array = np.ascontiguousarray(array, np.uint8 if array.dtype == np.uint8 else np.float32)
    if array.size and not np.isfinite([array.min(), array.max()]).all():
        raise InputError(
            f"image {np.isfinite(array).all((1, 2, 3)).argmin()} has a NaN or infinite pixel"
        )
    return array
