"""Reads the user's own torch Dataset or DataLoader."""

import itertools
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from ..errors import InputError
from . import pictures
from .arrays import arranged, as_images, is_finite, is_signal, layout_notes
from .hashes import content_hashes
from .images import Images, padding_note
from .labels import as_array, as_labels, unmasked
from .parts import Reading
from .pixels import CHUNK, GENERATOR_LOCK, LazyPixels, PixelSpec
from .scale import BYTE, PixelRange


class _UnequalLengths(Exception):
    """A dataset's signals are not all as long as its first."""


def is_dataset(value: Any) -> bool:
    """Say whether this is a torch Dataset or DataLoader."""
    return isinstance(value, data.Dataset | data.DataLoader)


def _unwrapped(source: Any) -> tuple[Any, int]:
    """The dataset, and the number of workers to read it with."""
    if not isinstance(source, data.DataLoader):
        return source, 0
    dataset, sampler = source.dataset, getattr(source.batch_sampler, "sampler", None)
    plain = type(sampler) in (data.SequentialSampler, data.RandomSampler)
    whole = isinstance(dataset, data.IterableDataset) or (
        plain and len(sampler) == len(dataset)  # type: ignore[arg-type]
    )
    if not whole or source.collate_fn is not data.default_collate:
        raise InputError(
            "only a DataLoader's dataset and workers are used, so its own sampler or collate_fn "
            "would be ignored. Put their work into the dataset, as torch's Subset does."
        )
    return dataset, source.num_workers


def _without_tensors(item: Any) -> Any:
    """A worker would send a tensor by putting all of its storage into shared memory."""
    if isinstance(item, tuple | list):
        return [_without_tensors(part) for part in item]
    return as_array(item) if isinstance(item, torch.Tensor) else item


def _item_lists(dataset: Any, workers: int) -> Iterable[list[Any]]:
    options: dict[str, Any] = {"num_workers": workers, "generator": torch.Generator()}
    return data.DataLoader(dataset, CHUNK, collate_fn=_without_tensors, **options)


def chunks(source: Any, spec: PixelSpec) -> Iterator[np.ndarray]:
    """Read a Dataset or DataLoader in the dataset's own order, as arrays of (B, C, H, W)."""
    for items in _item_lists(*_unwrapped(source)):
        yield np.stack([spec.convert_one(item) for item in items])


def _as_stored(image: Any, spec: PixelSpec) -> np.ndarray:
    """(1, C, H, W), before any resizing."""
    if isinstance(image, Image.Image):
        return pictures.as_stored(image).values[None]
    array = as_array(image)[None]
    return as_images(array, None, spec.layout_of(array))


def _signal_length(item: Any, spec: PixelSpec) -> int:
    return arranged(as_array(item[0])[None], spec.shape, spec.layout).shape[3]


def _label(item: Any) -> np.ndarray:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"a dataset's items must be (image, label); found {type(item).__name__}")
    return unmasked(item[1])


def _spooled(chunks: Iterator[np.ndarray]) -> np.ndarray:
    """The images, in a temporary file that lasts as long as the array."""
    room, count = shutil.disk_usage(tempfile.gettempdir()).free // 2, 0
    with tempfile.TemporaryFile() as file:
        for images in chunks:
            if file.tell() + images.nbytes > room:
                raise InputError(
                    f"the IterableDataset has filled half of the space in {tempfile.gettempdir()}. "
                    "It must come to an end; if it does, set TMPDIR to a larger disk."
                )
            file.write(images.data)
            count += len(images)
        file.flush()
        return np.memmap(file, images.dtype, "r", shape=(count, *images.shape[1:]))


@dataclass
class _Survey:
    """What one pass over a dataset tells."""

    spec: PixelSpec
    labels: list[np.ndarray] = field(default_factory=list)
    ranges: list[PixelRange] = field(default_factory=list)
    hashes: list[np.ndarray] = field(default_factory=list)
    whites: set[float] = field(default_factory=set)
    checksum: int = 0
    has_nan: bool = False

    def see(self, items: list[Any]) -> np.ndarray:
        """Take note of some items, and give their images as (B, C, H, W)."""
        spec = self.spec
        self.labels += [_label(item)[None] for item in items]
        whites = {pictures.white_of(item[0]) for item in items if isinstance(item[0], Image.Image)}
        if is_signal(spec.shape) and not whites:
            if not spec.pads and any(_signal_length(i, spec) != spec.shape[2] for i in items):
                raise _UnequalLengths
            self.has_nan |= not all(is_finite(as_array(item[0])) for item in items)
        images = np.stack([spec.convert_one(item) for item in items])
        if whites or spec.resizes:
            self.hashes += [content_hashes(_as_stored(item[0], spec)) for item in items]
        else:
            self.hashes.append(content_hashes(images))
        self.whites |= whites
        self.ranges.append(PixelRange.of(images))
        self.checksum = zlib.crc32(images.data, self.checksum)
        if self.ranges[-1].are_bytes != self.ranges[0].are_bytes:
            raise InputError("some of the dataset's images are bytes, and some are not")
        return images

    def images(self, source: Any, spec: PixelSpec, workers: int) -> Images:
        """Give what was seen as a data set that reads from this source."""
        count, ranges = len(self.labels), self.ranges
        low, high = min(each.low for each in ranges), max(each.high for each in ranges)
        pixel_range = PixelRange(low, high, ranges[0].are_bytes)
        images = Images(
            LazyPixels(source, np.arange(count), spec, pixel_range, self.checksum, workers),
            name="the dataset",
            hashes=np.concatenate(self.hashes) if self.hashes else None,
            white=self.spec.white if self.whites else None,
            padded=self.spec.pads or self.has_nan,
        )
        return images.with_labels(as_labels(np.concatenate(self.labels), count))


def _default_spec(
    items: list[Any], image_size: int | None, layout: str | None, white: float | None
) -> tuple[PixelSpec, list[str]]:
    """The spec that suits the first items, and the notes on what it guesses."""
    _label(items[0])
    notes = []
    if isinstance(image := items[0][0], Image.Image):
        values, own_white = pictures.as_stored(image)
    else:
        values, own_white = as_images(as_array(image)[None], None, layout)[0], BYTE
        if layout is None:
            alike = [item[0] for item in items if np.shape(item[0]) == np.shape(image)]
            notes = layout_notes(np.stack(alike), values.shape)
    shape = (len(values), image_size, image_size) if image_size else values.shape
    return PixelSpec(shape, bool(image_size), layout, white or own_white), notes


def _surveyed(
    dataset: Any, workers: int, spec: PixelSpec | None, options: dict[str, Any]
) -> Images:
    """One pass, or another if the first items were no guide to the others' depth or length."""
    lists = iter(_item_lists(dataset, workers))
    if not (first := next(lists, None)):
        raise InputError("the dataset is empty")
    is_given = spec is not None
    spec, notes = (spec, []) if spec else _default_spec(first, **options)
    survey = _Survey(spec)
    seen = map(survey.see, itertools.chain([first], lists))
    try:
        spooled = _spooled(seen) if isinstance(dataset, data.IterableDataset) else None
        for _ in seen:
            pass
    except _UnequalLengths:
        items = itertools.chain.from_iterable(_item_lists(dataset, workers))
        shape = spec.shape[0], 1, max(_signal_length(item, spec) for item in items)
        padded = _surveyed(dataset, workers, replace(spec, shape=shape, pads=True), options)
        return padded.noting(*notes, padding_note(shape))
    if not is_given and not options["white"] and len(survey.whites) > 1:
        spec = replace(spec, white=pictures.common_white(survey.whites))
        return _surveyed(dataset, workers, spec, options)
    if spooled is not None:
        return survey.images(spooled, PixelSpec(spec.shape, layout="NCHW"), 0).noting(*notes)
    twice = ((spec.convert_one(item), spec.convert_one(dataset[i])) for i, item in enumerate(first))
    if any((before != after).any() for before, after in twice):
        # It augments at random, so a resumed run knows it by its labels alone.
        survey.checksum, survey.hashes = 0, []
    return survey.images(dataset, spec, workers).noting(*notes)


def from_dataset(
    source: Any,
    image_size: int | None = None,
    layout: str | None = None,
    white: float | None = None,
    *,
    spec: PixelSpec | None = None,
) -> Images:
    """Read a dataset through once, for its labels and its range, and keep no image in memory.

    An IterableDataset cannot be shuffled or resumed, so its images go into a temporary file.

    Args:
        source: A torch Dataset of (image, label), or a DataLoader over one. An image is an array,
            a tensor or a Pillow image.
        image_size: The side of the square that the images are resized to.
        layout: One of the `LAYOUTS`, for a batch of the images. By default their shape tells.
        white: The value that white is given in Pillow images. By default it is their own.
        spec: What a trained model takes, in place of the three before.

    Returns:
        Images that are read from the dataset a batch at a time.
    """
    options = {"image_size": image_size, "layout": layout, "white": white}
    with GENERATOR_LOCK:
        before = torch.get_rng_state()
        try:
            images = _surveyed(*_unwrapped(source), spec, options)
        finally:
            # Only a dataset that draws from the generator has its state put back or, later, seeded.
            if augments := not torch.equal(before, torch.get_rng_state()):
                torch.set_rng_state(before)
    assert isinstance(images.pixels, LazyPixels)
    pixels = replace(images.pixels, augments=augments)
    return replace(images, pixels=pixels, reading=Reading(layout=layout))
