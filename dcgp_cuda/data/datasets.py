"""The user's own torch Dataset or DataLoader."""

import itertools
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from ..errors import InputError
from . import depth, pictures
from .arrays import as_images
from .labels import as_array, as_labels
from .marks import marks_of
from .scale import BYTE, PixelRange
from .streams import CHUNK, Form, Streamed


def is_dataset(value: Any) -> bool:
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


def _plain(item: Any) -> Any:
    """A worker would send a tensor by putting all of its storage into shared memory."""
    if isinstance(item, tuple | list):
        return [_plain(part) for part in item]
    return as_array(item) if isinstance(item, torch.Tensor) else item


def _groups(dataset: Any, workers: int) -> Iterable[list[Any]]:
    options: dict[str, Any] = {"num_workers": workers, "generator": torch.Generator()}
    return data.DataLoader(dataset, CHUNK, collate_fn=_plain, **options)


def chunks(source: Any, form: Form) -> Iterator[np.ndarray]:
    """Its images in the dataset's own order."""
    for group in _groups(*_unwrapped(source)):
        yield np.stack([form.pixels(item) for item in group])


def _as_stored(image: Any, layout: str | None) -> np.ndarray:
    """(C, H, W), before any resizing."""
    if isinstance(image, Image.Image):
        return pictures.as_stored(image)
    return as_images(as_array(image)[None], None, layout)[0]


def _label(item: Any) -> np.ndarray:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"a dataset's items must be (image, label); found {type(item).__name__}")
    return as_array(item[1])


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

    form: Form
    labels: list[np.ndarray] = field(default_factory=list)
    ranges: list[PixelRange] = field(default_factory=list)
    marks: list[np.ndarray] = field(default_factory=list)
    whites: set[float] = field(default_factory=set)
    checksum: int = 0

    def see(self, group: list[Any]) -> np.ndarray:
        whites = {depth.white_of(item[0]) for item in group if isinstance(item[0], Image.Image)}
        images = np.stack([self.form.pixels(item) for item in group])
        if whites or self.form.resizes:
            self.marks += [marks_of(_as_stored(item[0], self.form.layout)[None]) for item in group]
        else:
            self.marks.append(marks_of(images))
        self.whites |= whites
        self.labels.append(np.array([_label(item) for item in group]))
        self.ranges.append(PixelRange.of(images))
        self.checksum = zlib.crc32(images.data, self.checksum)
        if self.ranges[-1].are_bytes != self.ranges[0].are_bytes:
            raise InputError("some of the dataset's images are bytes, and some are not")
        return images

    def streamed(self, dataset: Any, form: Form, workers: int) -> Streamed:
        labels, ranges = np.concatenate(self.labels), self.ranges
        low, high = min(each.low for each in ranges), max(each.high for each in ranges)
        return Streamed(
            dataset,
            np.arange(len(labels)),
            form,
            PixelRange(low, high, ranges[0].are_bytes),
            workers,
            self.checksum,
            **as_labels(labels, len(labels)),
            name="the dataset",
            marks=np.concatenate(self.marks) if self.marks else None,
            white=self.form.white if self.whites else None,
        )


@torch.random.fork_rng([])
def from_dataset(
    source: Any,
    image_size: int | None = None,
    layout: str | None = None,
    white: float | None = None,
) -> Streamed:
    """Reads it through once, for its labels and its range, and keeps no image in memory.

    An IterableDataset cannot be shuffled or resumed, so its images go into a temporary file.
    `white` is the scale for Pillow images, by default their own.
    """
    dataset, workers = _unwrapped(source)
    groups = iter(_groups(dataset, workers))
    if not (first := next(groups, None)):
        raise InputError("the dataset is empty")
    _label(first[0])
    image = first[0][0]
    scale = white or (depth.white_of(image) if isinstance(image, Image.Image) else BYTE)
    shape = _as_stored(image, layout).shape
    shape = (shape[0], image_size, image_size) if image_size else shape
    survey = _Survey(form := Form(shape, bool(image_size), layout, scale))
    seen = map(survey.see, itertools.chain([first], groups))
    spooled = _spooled(seen) if isinstance(dataset, data.IterableDataset) else None
    for _ in seen:
        pass
    if not white and len(survey.whites) > 1:
        return from_dataset(source, image_size, layout, pictures.common_white(survey.whites))
    if spooled is not None:
        return survey.streamed(spooled, Form(shape, layout="NCHW"), workers=0)
    if any((form.pixels(item) != form.pixels(dataset[i])).any() for i, item in enumerate(first)):
        # It augments at random, so a resumed run knows it by its labels alone.
        survey.checksum, survey.marks = 0, []
    return survey.streamed(dataset, form, workers)
