"""Images that are read as they are needed, through a DataLoader."""

import functools
import os
import signal
import threading
import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..errors import InputError
from . import pictures
from .arrays import Images, Shape, Split, as_array, as_images, resized
from .scale import PixelRange

CHUNK = 64  # images that are read at a time


@dataclass(frozen=True)
class Form:
    """What each item of a dataset is turned into."""

    shape: Shape
    resizes: bool = False  # arrays; pictures are always resized
    layout: str | None = None

    def pixels(self, item: Any) -> np.ndarray:
        """(C, H, W), from an image or from a pair of an image and its label."""
        image = item[0] if isinstance(item, tuple | list) else item
        if isinstance(image, Image.Image | Path):
            return pictures.pixels(image, self.shape)
        return self.images(as_array(image)[None])[0]

    def images(self, images: Any) -> np.ndarray:
        """(N, C, H, W), from an array of one image or many."""
        array = as_array(images)
        if self.resizes:
            has_channels = array.ndim == 3 and (self.shape[0] > 1 or array.shape[2] <= 4)
            alone = array.ndim == 2 or has_channels
            array = as_images(array[None] if alone else array, None, self.layout)
            return as_images(resized(array, self.shape[1:]), self.shape, "NCHW")
        return as_images(array, self.shape, self.layout)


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
    checksum: int = 0  # of the pixels, where there are no marks

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[rows], **self._facts_about(rows))

    @property
    def shape(self) -> Shape:
        return self.form.shape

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
        dtype = np.uint8 if self.pixel_range.are_bytes else np.float32
        images = np.empty((len(self), *self.shape), dtype)
        for index, chunk in enumerate(self.chunks()):
            images[index * CHUNK :][:CHUNK] = chunk
        return images

    def load(self) -> Split:
        facts = self._facts_about(slice(None))
        return Split(self.images, name=self.name, notes=self.notes, **facts)

    def resized(self, size: tuple[int, int]) -> Self:
        return replace(self, form=Form((self.shape[0], *size), True, self.form.layout))

    def fingerprint(self) -> str:
        content = self.checksum if self.marks is None else zlib.crc32(self.marks.tobytes())
        checksum = zlib.crc32(self.require_labels().tobytes(), content)
        return f"{(len(self), *self.shape)} {checksum:08x}"
