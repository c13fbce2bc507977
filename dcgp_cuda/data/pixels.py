"""What images are converted to, and pixels that are read only when they are needed."""

import atexit
import functools
import math
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .. import threads
from ..errors import InputError
from . import pictures
from .arrays import Shape, as_images, resized
from .labels import as_array
from .scale import BYTE, PixelRange

CHUNK = 64  # images that are read at a time
GENERATOR_LOCK = threading.RLock()  # held while a user's dataset may draw from torch's generator
_MAX_THREADS = 8

Key = tuple[np.ndarray, int]  # a batch's rows, and a seed for a dataset that augments at random
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class PixelSpec:
    """The shape and the scale that images are brought to.

    Attributes:
        shape: (C, H, W).
        resizes: Whether arrays of another size are resized, or refused. Pictures always are.
        layout: The order of the axes of arrays, if their shape does not tell it.
        white: The value that a picture's white is given. At 255 pictures become bytes, and
            otherwise floats. None leaves their values as they are stored.
        pads: Whether signals of another length are padded or cut, or refused.
    """

    shape: Shape
    resizes: bool = False
    layout: str | None = None
    white: float | None = BYTE
    pads: bool = False

    def convert_one(self, item: Any) -> np.ndarray:
        """Convert an array, a Pillow image or a picture's path, alone or paired with a label.

        Returns:
            (C, H, W).
        """
        image = item[0] if isinstance(item, tuple | list) else item
        if isinstance(image, Image.Image | Path):
            return pictures.pixels(image, self.shape, self.white)
        return self.convert(as_array(image)[None])[0]

    def convert(self, images: Any) -> np.ndarray:
        """Convert an array of one image or many.

        Returns:
            (N, C, H, W).
        """
        if not self.resizes:
            return as_images(images, self.shape, self.layout, self.pads)
        array = as_array(images)
        has_channels = array.ndim == 3 and (self.shape[0] > 1 or array.shape[2] <= 4)
        if array.ndim == 2 or has_channels:
            if array.size == math.prod(array.shape[:2]):
                self._require_unflattened(*array.shape[:2])
            array = array[None]
        array = as_images(array, None, self.layout_of(array))
        return as_images(resized(array, self.shape[1:]), self.shape, "NCHW")

    def layout_of(self, array: np.ndarray) -> str | None:
        """Give the layout of an array that is to be resized, which is never taken for signals."""
        return self.layout or ("NHW" if array.ndim == 3 else None)

    def _require_unflattened(self, rows: int, columns: int) -> None:
        """Any matrix could be resized as one image, even if each of its rows is an image."""
        a_square = columns >= 64 and columns != rows and math.isqrt(columns) ** 2 == columns
        if (rows, columns) != self.shape[1:] and (a_square or columns == math.prod(self.shape)):
            raise InputError(
                f"is this array one image of {rows}×{columns}, or {rows} flattened ones? Give it "
                f"the shape (1, {rows}, {columns}) or ({rows}, H, W)."
            )


def in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Generator[_Result, None, None]:
    """Do as `map`, a few items ahead, on as many threads as torch uses and at most eight."""
    count = min(threads.count(), _MAX_THREADS)
    pending: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@dataclass(frozen=True)
class _WorkerBatches(Dataset):
    """The batches as a DataLoader's workers read them. A key's seed makes all workers agree."""

    pixels: "LazyPixels"

    def __getitem__(self, key: Key) -> np.ndarray | InputError:
        torch.default_generator.manual_seed(key[1])
        try:
            return self.pixels._batch(key)
        except InputError as error:
            return error  # if raised in a worker, it would arrive wrapped in a traceback


def _ignore_sigterm(_: int) -> None:
    """A scheduler signals every process of a job, and a worker must last until the run is saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


_streams_with_workers: weakref.WeakSet[Generator[Tensor, None, None]] = weakref.WeakSet()


@atexit.register
def _end_workers() -> None:
    """Python would end them by SIGTERM, which they ignore, and then wait for them."""
    for stream in list(_streams_with_workers):
        stream.close()


@dataclass(frozen=True)
class LazyPixels:
    """Images that stay in their files, or in a user's dataset, until a batch of them is asked for.

    Attributes:
        source: A sequence of images, of pictures' paths, or of (image, label).
        rows: (N,), the items of the source that are meant.
        spec: What they are converted to.
        pixel_range: The range of their values.
        checksum: A checksum of their pixels, or 0 if there is none.
        workers: The number of processes that the user's DataLoader asked for.
        augments: Whether the source draws from torch's global generator.
        are_files: Whether the items are paths, which threads may read.
        shrunk_from: The usual height and width of the pictures, if they are too large to keep it.
    """

    source: Any
    rows: np.ndarray
    spec: PixelSpec
    pixel_range: PixelRange
    checksum: int = 0
    workers: int = 0
    augments: bool = False
    are_files: bool = False
    shrunk_from: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[rows])

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(N, C, H, W), as an array of them would have."""
        return len(self), *self.spec.shape

    @property
    def dtype(self) -> np.dtype:
        """uint8 or float32."""
        return np.dtype(np.uint8 if self.pixel_range.are_bytes else np.float32)

    def _batch(self, key: Key) -> np.ndarray:
        rows = self.rows[key[0]].tolist()
        return np.stack([self.spec.convert_one(self.source[row]) for row in rows])

    def _seeded_batch(self, key: Key) -> np.ndarray:
        with GENERATOR_LOCK, torch.random.fork_rng([]):
            torch.default_generator.manual_seed(key[1])
            return self._batch(key)

    def _from_workers(self, keys: Iterable[Key]) -> Generator[Tensor, None, None]:
        loader = DataLoader(
            _WorkerBatches(self),
            batch_size=None,
            sampler=keys,
            num_workers=self.workers,
            worker_init_fn=_ignore_sigterm,
            generator=torch.Generator(),  # the global one is left alone
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            yield batch

    def read(self, keys: Iterable[Key]) -> Generator[Tensor, None, None]:
        """Read a batch for each key, as `Images.read` does."""
        if self.workers:
            _streams_with_workers.add(stream := self._from_workers(keys))
            return stream
        if self.are_files:
            return in_threads(lambda key: torch.from_numpy(self._batch(key)), keys)
        batch = self._seeded_batch if self.augments else self._batch
        return (torch.from_numpy(batch(key)) for key in keys)

    def chunks(self) -> Iterator[np.ndarray]:
        """Read all of the images in order, as arrays of (at most `CHUNK`, C, H, W)."""
        starts = range(0, len(self), CHUNK)
        keys = ((np.arange(start, min(start + CHUNK, len(self))), start) for start in starts)
        return (batch.numpy() for batch in self.read(keys))

    @functools.cached_property
    def array(self) -> np.ndarray:
        """(N, C, H, W): all of the images, in memory."""
        images = np.empty(self.shape, self.dtype)
        for index, chunk in enumerate(self.chunks()):
            images[index * CHUNK :][:CHUNK] = chunk
        return images
