"""Images that are read as they are needed, through a DataLoader."""

import functools
import math
import os
import signal
import threading
import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..errors import InputError
from . import pictures
from .arrays import Images, Shape, Split, as_images, resized
from .labels import as_array
from .scale import BYTE, PixelRange

CHUNK = 64  # images that are read at a time


@dataclass(frozen=True)
class Form:
    """What images are turned into."""

    shape: Shape
    resizes: bool = False  # arrays; pictures are always resized
    layout: str | None = None
    white: float | None = BYTE  # for pictures; see `pictures.pixels`

    def pixels(self, item: Any) -> np.ndarray:
        """(C, H, W), from an image or from a pair of an image and its label."""
        image = item[0] if isinstance(item, tuple | list) else item
        if isinstance(image, Image.Image | Path):
            return pictures.pixels(image, self.shape, self.white)
        return self.images(as_array(image)[None])[0]

    def images(self, images: Any) -> np.ndarray:
        """(N, C, H, W), from an array of one image or many."""
        array = as_array(images)
        if self.resizes:
            has_channels = array.ndim == 3 and (self.shape[0] > 1 or array.shape[2] <= 4)
            alone = array.ndim == 2 or has_channels
            if alone and array.size == math.prod(array.shape[:2]):
                self._require_unflattened(*array.shape[:2])
            array = as_images(array[None] if alone else array, None, self.layout)
            return as_images(resized(array, self.shape[1:]), self.shape, "NCHW")
        return as_images(array, self.shape, self.layout)

    def _require_unflattened(self, rows: int, columns: int) -> None:
        """Any matrix could be resized as one image, even if each of its rows is an image."""
        a_square = columns >= 64 and columns != rows and math.isqrt(columns) ** 2 == columns
        if (rows, columns) != self.shape[1:] and (a_square or columns == math.prod(self.shape)):
            raise InputError(
                f"is this array one image of {rows}×{columns}, or {rows} flattened ones? Give it "
                f"the shape (1, {rows}, {columns}) or ({rows}, H, W)."
            )


def split_in(
    form: Form | None, images: Any, labels: Any, name: str, layout: str | None = None
) -> Split:
    """A file's arrays in a model's form, or else as they are."""
    layout = layout or (form.layout if form else None)
    if form is None or not form.resizes:
        return Split.of(images, labels, name, form.shape if form else None, layout)
    return Split.of(images, labels, name, None, layout).resized(form.shape[1:])


@dataclass(frozen=True)
class _Batches(Dataset):
    """Its keys are (rows, seed), so that a batch is the same whichever worker reads it."""

    dataset: Any
    form: Form

    def __getitem__(self, key: tuple[np.ndarray, int]) -> np.ndarray | InputError:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(key[1])
            try:
                return np.stack([self.form.pixels(self.dataset[row]) for row in key[0].tolist()])
            except InputError as error:
                return error  # if raised in a worker, it would arrive wrapped in a traceback


def _outlive_sigterm(_: int) -> None:
    """A scheduler signals every process of a job. A worker must last until the run has saved."""

    def obey_the_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_the_parent, daemon=True).start()


@dataclass(frozen=True)
class Streamed(Images):
    """Some `rows` of a dataset whose items are images, pictures' paths, or (image, label)."""

    dataset: Any
    rows: np.ndarray
    form: Form
    pixel_range: PixelRange
    workers: int = 0
    checksum: int = 0  # of the pixels

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[rows], **self._facts_about(rows))

    @property
    def shape(self) -> Shape:
        return self.form.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.pixel_range.are_bytes else np.float32)

    def read(self, keys: Iterable[tuple[np.ndarray, int]]) -> Generator[Tensor, None, None]:
        """A batch for each key: its rows, and a seed for a dataset that augments at random."""
        loader = DataLoader(
            _Batches(self.dataset, self.form),
            batch_size=None,
            sampler=((self.rows[rows], seed) for rows, seed in keys),
            num_workers=self.workers,
            worker_init_fn=_outlive_sigterm,
            generator=torch.Generator(),  # the global one is left alone
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            yield batch

    def chunks(self) -> Iterator[np.ndarray]:
        starts = range(0, len(self), CHUNK)
        keys = ((np.arange(start, min(start + CHUNK, len(self))), start) for start in starts)
        return (batch.numpy() for batch in self.read(keys))

    @functools.cached_property
    def images(self) -> np.ndarray:
        """All of them, in memory."""
        images = np.empty((len(self), *self.shape), self.dtype)
        for index, chunk in enumerate(self.chunks()):
            images[index * CHUNK :][:CHUNK] = chunk
        return images

    def load(self) -> Split:
        return Split(
            self.images, **{each.name: getattr(self, each.name) for each in fields(Images)}
        )

    def resized(self, size: tuple[int, int]) -> Self:
        return replace(self, form=replace(self.form, shape=(self.shape[0], *size), resizes=True))

    def fingerprint(self) -> str:
        checksum = zlib.crc32(self.require_labels().tobytes(), self.checksum)
        return f"{(len(self), *self.shape)} {checksum:08x}"
