"""The one type of data set: images or signals, with their labels."""

import zlib
from collections.abc import Generator, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..limits import require_range
from . import signals, splitting
from .arrays import Shape, as_images, is_finite, is_signal, layout_notes, resized
from .hashes import NO_HASHES, content_hashes, group_hashes
from .labels import Labels, as_array, as_labels, as_numbers, description
from .parts import Reading
from .pixels import Key, LazyPixels, PixelSpec
from .scale import PixelRange


@dataclass(frozen=True)
class Splits:
    """What a training part knows of the other parts of its source.

    Attributes:
        validation: The source's validation part, if it has one.
        test_count: The number of images in its test part.
        test_hashes: The hashes of those images and their groups, if we held that part out.
        whole: The source before that part was held out.
    """

    validation: "Images | None" = None
    test_count: int = 0
    test_hashes: np.ndarray = field(default_factory=NO_HASHES.copy)
    whole: "Images | None" = None


@dataclass(frozen=True)
class Images:
    """Images or signals, with their labels as the user has them.

    Make one with `Images.of`, `training_part`, `test_part` or `from_dataset`. `len` counts the
    images, and indexing with a slice, an array of rows or a mask selects some of them.

    Attributes:
        pixels: (N, C, H, W) in memory, or a source that reads them when they are needed.
        labels: (N,) classes, or (N, columns) float64 with NaN for unknown values, or None.
        columns: The names of the columns that the labels came in, or 0, 1, …
        name: What messages call the data.
        names: (N,) names of the picture files, or None for arrays.
        hashes: (N,) content hashes of labelled images, taken before any resizing.
        groups: (N,) names of groups, such as patients, that are never split up.
        notes: What was guessed or left out in reading, for the user to hear.
        class_names: The names of the labels 0, 1, …, where the source has them.
        white: The value of white, if the images are pictures.
        padded: Whether they are signals that came in unequal lengths.
        on_scale: Whether they are known to be on a model's scale, however dark a batch is.
        reading: The options with which they were read.
        splits: The other parts of their source. A selection of rows has none.
    """

    unit = "images"  # what a training loop counts

    pixels: np.ndarray | LazyPixels
    labels: np.ndarray | None = None
    _: KW_ONLY
    columns: tuple[Any, ...] = ()
    name: str = "the data"
    names: np.ndarray | None = None
    hashes: np.ndarray | None = None
    groups: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    white: float | None = None
    padded: bool = False
    on_scale: bool = False
    reading: Reading = field(default_factory=Reading)
    splits: Splits = field(default_factory=Splits)

    @classmethod
    def of(
        cls, images: Any, labels: Any = None, layout: str | None = None, groups: Any = None
    ) -> "Images":
        """Make a data set from arrays or tensors.

        Args:
            images: An array in one of the `LAYOUTS`, or a list of signals of unequal lengths.
            labels: (N,) classes, or (N, columns) numbers. Images whose class, or whose every
                label, is NaN, None or masked are left out, with a note.
            layout: One of the `LAYOUTS`. By default the shape tells.
            groups: (N,) names or numbers of groups, such as patients, that are never split up.

        Returns:
            The images, in memory.
        """
        return from_arrays(images, labels, layout=layout, groups=groups)

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        def selected(values: np.ndarray | None) -> np.ndarray | None:
            return None if values is None else values[rows]

        pixels = self.pixels[rows]
        return replace(
            self,
            pixels=np.ascontiguousarray(pixels) if isinstance(pixels, np.ndarray) else pixels,
            labels=selected(self.labels),
            names=selected(self.names),
            hashes=selected(self.hashes),
            groups=selected(self.groups),
            splits=Splits(),
        )

    @property
    def in_memory(self) -> bool:
        """Whether the pixels are an array. If not, take them a batch at a time with `read`."""
        return isinstance(self.pixels, np.ndarray)

    @property
    def images(self) -> np.ndarray:
        """(N, C, H, W) uint8 or float32. This reads all that are not yet in memory."""
        return self.pixels.array if isinstance(self.pixels, LazyPixels) else self.pixels

    @property
    def shape(self) -> Shape:
        """(C, H, W) of one image, or (C, 1, L) of one signal."""
        return self.pixels.shape[1], self.pixels.shape[2], self.pixels.shape[3]

    @property
    def dtype(self) -> np.dtype:
        """uint8 or float32."""
        return self.pixels.dtype

    @property
    def pixel_range(self) -> PixelRange:
        """The least and the greatest value."""
        if isinstance(self.pixels, LazyPixels):
            return self.pixels.pixel_range
        return PixelRange.of(self.pixels)

    @property
    def validation(self) -> "Images | None":
        """The validation part of the source, if this is its training part and it has one."""
        return self.splits.validation

    @property
    def numeric(self) -> bool:
        """Whether the labels are columns of numbers, and not classes."""
        return self.require_labels().ndim == 2

    def read(self, keys: Iterable[Key]) -> Generator[Tensor, None, None]:
        """Read batches, some of them ahead of time. Close the generator to stop that.

        Args:
            keys: For each batch, its (B,) rows and a seed for a dataset that augments at random.

        Returns:
            A generator of (B, C, H, W) tensors on the CPU.
        """
        if isinstance(pixels := self.pixels, LazyPixels):
            return pixels.read(keys)
        return (torch.from_numpy(pixels[rows]) for rows, _ in keys)

    def resized(self, size: tuple[int, int]) -> Self:
        """Give a copy whose images are stretched to this height and width."""
        if isinstance(self.pixels, np.ndarray):
            return replace(self, pixels=resized(self.pixels, size))
        spec = replace(self.pixels.spec, shape=(self.shape[0], *size), resizes=True)
        return replace(self, pixels=replace(self.pixels, spec=spec, shrunk_from=None))

    def noting(self, *texts: str) -> Self:
        """Give a copy that also has these notes, each of them once."""
        return replace(self, notes=tuple(dict.fromkeys([*self.notes, *texts])))

    def with_labels(self, labels: Labels) -> Self:
        """Give a copy with these labels, without the images that have none, and with a note."""
        data = self
        if unknown := int((~labels.known).sum()):
            data = self[np.flatnonzero(labels.known)].noting(
                f"Left out {unknown:,} of the {len(self):,} images in {self.name}, since their "
                "labels are unknown"
            )
        return replace(data, labels=labels.values, columns=labels.columns, splits=self.splits)

    def require_labels(self) -> np.ndarray:
        """Give the labels, or raise an `InputError` if there are none."""
        if self.labels is None:
            hint = "" if self.names is None else ": its pictures lie in no class folders"
            raise InputError(f"{self.name} has no labels{hint}")
        return self.labels

    def classes(self) -> np.ndarray:
        """Give each image's class as (N,), or raise an `InputError` if the labels are numbers."""
        if self.numeric:
            raise InputError(
                f"classes must be whole numbers, strings or one-hot rows, and {self.name} has "
                "fractions or several columns. Those need the gaussian or bernoulli likelihood."
            )
        return self.require_labels()

    def named(self, classes: Sequence[Any] | None = None) -> Self:
        """Use the names that the source has for its numbered classes, as CIFAR-10 does.

        Args:
            classes: A model's classes. If none of them is such a name, the numbers stay.

        Returns:
            A copy with the names as its labels, or this data set itself.
        """
        if not self.class_names or (classes and not set(classes) & set(self.class_names)):
            return self
        labels = np.array(self.class_names)[self.require_labels()]
        return replace(self, labels=labels, class_names=(), columns=())

    def with_numbers(self) -> Self:
        """Give a copy whose labels are (N, columns) numbers, even if they looked like classes."""
        labels = as_numbers(self.require_labels(), self.columns, self.name)
        return replace(self, labels=labels, columns=self.columns or (0,), class_names=())

    def all_hashes(self) -> np.ndarray:
        """Give the hashes of the images and of their groups, as a model remembers them."""
        images = NO_HASHES if self.hashes is None else self.hashes
        return np.union1d(images, NO_HASHES if self.groups is None else group_hashes(self.groups))

    def among(self, hashes: np.ndarray | None) -> np.ndarray:
        """Give (N,) bool: which of these images have one of the hashes."""
        if self.hashes is None or hashes is None:
            return np.zeros(len(self), bool)
        return np.isin(self.hashes, hashes)

    def in_groups(self, hashes: np.ndarray | None) -> np.ndarray:
        """Give (N,) bool: which of these images are in a group that has one of the hashes."""
        if self.groups is None or hashes is None:
            return np.zeros(len(self), bool)
        return np.isin(group_hashes(self.groups), hashes)

    def _classes_and_units(self) -> tuple[np.ndarray, np.ndarray]:
        units = np.arange(len(self)) if self.hashes is None else self.hashes
        if self.groups is not None:
            units = splitting.units_of(units, self.groups)
        return np.zeros(len(self)) if self.numeric else self.classes(), units

    def hold_out(
        self,
        fraction: float,
        seed: int,
        kept: np.ndarray | None = None,
        held: np.ndarray | None = None,
    ) -> tuple[Self, Self]:
        """Split off a fraction of each class.

        Copies of an image stay together, and so does each group. Every class stays among the rest.

        Args:
            fraction: The fraction to hold out.
            seed: The seed of the choice.
            kept: The hashes of images and groups that must stay among the rest.
            held: The hashes of those that must be held out.

        Returns:
            The rest, and the images held out, of which there are none if no class can spare one.
        """
        classes, units = self._classes_and_units()
        mixes_classes = self.groups is not None and (
            len({*zip(units, classes, strict=True)}) > len({*units})
        )
        strata = np.zeros(len(self)) if mixes_classes else classes
        # What is known of an image counts before what is known of its group.
        new, out = np.ones(len(self), bool), np.zeros(len(self), bool)
        for known in self.among, self.in_groups:
            stays, leaves = (np.isin(units, units[known(hashes)]) for hashes in (kept, held))
            out |= new & leaves & ~stays
            new &= ~stays & ~leaves
        choose = splitting.first_hold_out if new.all() else splitting.further_hold_out
        out[new] = choose(strata[new], units[new], fraction, seed)
        out = splitting.keeping_every_class(out, classes, units)
        return self[np.flatnonzero(~out)], self[np.flatnonzero(out)]

    def folds(self, count: int, seed: int) -> np.ndarray:
        """Deal the images into folds for a cross-validation.

        Each class is spread evenly. Copies of an image are in one fold, and so is each group. A
        fold may be empty if there are few groups.

        Args:
            count: The number of folds.
            seed: The seed of the deal.

        Returns:
            (N,): each image's fold, from 0 to `count` − 1, or −1 for an image that must always be
            trained on, since its class would otherwise be missing.
        """
        require_range("the number of folds", count, 2)
        return splitting.folds(*self._classes_and_units(), count, seed)

    def fingerprint(self) -> str:
        """Give the shape and a checksum, by which a resumed run knows its training data."""
        pixels = self.pixels
        checksum = pixels.checksum if isinstance(pixels, LazyPixels) else zlib.crc32(pixels.data)
        return f"{pixels.shape} {zlib.crc32(self.require_labels().tobytes(), checksum):08x}"

    def summary(self) -> list[str]:
        """Describe the parts, the shape and the labels, in a line each."""
        counts = {
            "train": len(self),
            "validate": len(self.validation or ()),
            "test": self.splits.test_count,
        }
        channels, height, width = self.shape
        size = f"{width:,} samples long" if is_signal(self.shape) else f"{height}×{width}"
        return [
            ("Signals: " if is_signal(self.shape) else "Images: ")
            + ", ".join(f"{count:,} to {use}" for use, count in counts.items() if count),
            f"Each is {size}, with {channels} channel{'s' * (channels > 1)} of "
            f"{'bytes' if self.dtype == np.uint8 else 'floats'}",
            description(self.named().require_labels(), self.columns),
        ]


def from_arrays(
    images: Any,
    labels: Any,
    spec: PixelSpec | None = None,
    name: str = "the data",
    layout: str | None = None,
    groups: Any = None,
) -> Images:
    """Do as `Images.of`, for the readers of files.

    Args:
        images: As for `Images.of`.
        labels: As for `Images.of`.
        spec: What a model takes, or None to keep the images as they are.
        name: What messages call the data.
        layout: As for `Images.of`.
        groups: As for `Images.of`.

    Returns:
        The images, in memory.
    """
    reading = Reading(layout=layout)
    if signals.is_ragged(images):
        images, layout = signals.stacked(images), "NCL"
    given = as_array(images)
    if spec is None:
        pixels = as_images(given, None, layout)
    elif spec.resizes:
        pixels = as_images(given, None, layout or spec.layout_of(given))
    else:
        pixels = as_images(given, spec.shape, layout or spec.layout, spec.pads)
    if not (count := len(pixels)):
        raise InputError("there are no images")
    if groups is not None and (groups := as_array(groups).astype(str)).shape != (count,):
        raise InputError(f"expected a group for each of {count} images; found {groups.shape}")
    padded = is_signal(pixels.shape[1:]) and not is_finite(given)
    data = Images(pixels, name=name, groups=groups, padded=padded, reading=reading)
    if spec is None and layout is None:
        data = data.noting(*layout_notes(given, data.shape))
    if spec is None and padded:
        data = data.noting(padding_note(data.shape))
    if labels is not None:
        data = replace(data, hashes=content_hashes(pixels)).with_labels(as_labels(labels, count))
    return data.resized(spec.shape[1:]) if spec and spec.resizes else data


def padding_note(shape: Shape) -> str:
    """Say that signals were padded to this (C, 1, L)."""
    return (
        f"The signals differ in length, so each repeats its last value up to {shape[2]:,} samples"
    )
