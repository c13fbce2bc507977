"""The user's own torch Dataset or DataLoader."""

import itertools
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from ..errors import InputError
from ..pixels import PixelRange
from . import pictures
from .arrays import Shape, as_array, as_images, as_labels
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


def _groups(dataset: Any, workers: int) -> Iterable[list[Any]]:
    options: dict[str, Any] = {"num_workers": workers, "generator": torch.Generator()}
    return data.DataLoader(dataset, CHUNK, collate_fn=list, **options)


def chunks(source: Any, form: Form) -> Iterator[np.ndarray]:
    """Its images in the dataset's own order."""
    for group in _groups(*_unwrapped(source)):
        yield np.stack([form.pixels(item) for item in group])


def _shape_of(image: Any, layout: str | None) -> Shape:
    if isinstance(image, Image.Image):
        return pictures.shape_of(image)
    return as_images(as_array(image)[None], None, layout).shape[1:]


def _label(item: Any) -> np.ndarray:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"a dataset's items must be (image, label); found {type(item).__name__}")
    return as_array(item[1])


@torch.random.fork_rng([])
def from_dataset(source: Any, image_size: int | None = None, layout: str | None = None) -> Streamed:
    """Reads it through once, for its labels and its range, and keeps no image in memory.

    An IterableDataset cannot be shuffled or resumed, so its images go into a temporary file.
    """
    dataset, workers = _unwrapped(source)
    iterable, groups = isinstance(dataset, data.IterableDataset), iter(_groups(dataset, workers))
    if not (first := next(groups, None)):
        raise InputError("the dataset is empty")
    _label(first[0])
    shape = _shape_of(first[0][0], layout)
    shape = (shape[0], image_size, image_size) if image_size else shape
    form = Form(shape, bool(image_size), layout)

    labels, ranges, checksum = [], [], 0
    with tempfile.TemporaryFile() as spool:
        room = shutil.disk_usage(tempfile.gettempdir()).free // 2
        for group in itertools.chain([first], groups):
            images = np.stack([form.pixels(item) for item in group])
            labels.append(np.array([_label(item) for item in group]))
            ranges.append(PixelRange.of(images))
            checksum = zlib.crc32(images.data, checksum)
            if iterable and spool.write(images.data) and spool.tell() > room:
                raise InputError(
                    f"the IterableDataset has filled half of the space in {tempfile.gettempdir()}. "
                    "It must come to an end; if it does, set TMPDIR to a larger disk."
                )
        if len({each.are_bytes for each in ranges}) > 1:
            raise InputError("some of the dataset's images are bytes, and some are not")
        count = sum(map(len, labels))
        if iterable:
            spool.flush()
            dataset = np.memmap(spool, images.dtype, "r", shape=(count, *form.shape))
            form, workers = Form(form.shape, layout="NCHW"), 0
    if not iterable and any(
        (form.pixels(item) != form.pixels(dataset[row])).any() for row, item in enumerate(first)
    ):
        checksum = 0  # it augments at random, so a resumed run can know it only by its labels
    low, high = min(each.low for each in ranges), max(each.high for each in ranges)
    return Streamed(
        dataset,
        np.arange(count),
        form,
        PixelRange(low, high, ranges[0].are_bytes),
        workers,
        checksum,
        labels=as_labels(np.concatenate(labels), count),
        name="the dataset",
    )
