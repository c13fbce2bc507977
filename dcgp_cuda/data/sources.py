"""Chooses the reader for what the user names as DATA."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..limits import MOST_SIDE
from . import cifar, datasets, downloads, folders, idx, npz
from .arrays import Shape, Split
from .files import reading
from .streams import Form, Streamed

MOST_LOADED_BYTES = 4 << 30  # more pictures than this are streamed


def _digits(part: str, shape: Shape | None) -> Split:
    """scikit-learn's copy of Alpaydin and Kaynak's 1,797 digits; a fifth are the test part."""
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    train, test = Split.of(digits.images, digits.target, "digits", shape).hold_out(0.2, seed=0)
    return train if part == "train" else test


def _arrays(source: str | Path, part: str, shape: Shape | None) -> Split | None:
    if source == "digits":
        return _digits(part, shape)
    path = Path(source)
    if source in downloads.SOURCES and not path.exists():
        path = downloads.fetch(str(source))
    if path.is_dir():
        with reading(path):
            next(path.iterdir(), None)
        return idx.read(path, part, shape) or cifar.read(path, part, shape)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    return npz.read(path, part, shape) if path.suffix.lower() in (".npz", ".npy") else None


def _test_arrays(source: str | Path, shape: Shape | None, resizes: bool) -> Split | None:
    if shape and resizes and Path(source).suffix.lower() == ".npy":
        with reading(Path(source)):  # it may be one image, which only the shape can tell
            images = Form(shape, resizes).images(np.lib.format.open_memmap(source, "c"))
            return Split.of(images, None, str(source), shape, "NCHW")
    expected = None if resizes else shape
    found = _arrays(source, "test", expected) or _arrays(source, "train", expected)
    return found.resized(shape[1:]) if found and shape else found


def _required(found: Split | Streamed | None, source: str | Path, what: str) -> Split | Streamed:
    if found is None:
        raise InputError(
            f"found no {what} in {source}. Expected a folder of class folders of pictures, of idx "
            "files or of CIFAR-10 batches, an .npz (x_train, y_train, x_test, y_test), or one of "
            f"the names digits, {', '.join(downloads.SOURCES)}."
        )
    return found


def training_part(source: str | Path) -> Split | Streamed:
    found: Split | Streamed | None = _arrays(source, "train", None)
    if found is None and Path(source).is_dir():
        found = folders.training_part(Path(source))
    return _required(found, source, "training images")


def test_part(
    source: str | Path,
    shape: Shape | None = None,
    resizes: bool = False,
    trained_on: np.ndarray | None = None,
) -> Split | Streamed:
    """The test part. Where there is none: all of an array, or a folder's held-out pictures.

    The other arguments are a classifier's; `Classifier.test_part` fills them in.
    """
    found: Split | Streamed | None = _test_arrays(source, shape, resizes)
    if found is None and Path(source).is_dir():
        found = folders.test_part(Path(source), shape, trained_on)
    return _required(found, source, "images")


def unlabelled(source: str | Path, shape: Shape, resizes: bool) -> Split | Streamed:
    """Images to predict: a picture, or DATA's test part, or all of it where it has no parts."""
    path, found = Path(source), _test_arrays(source, shape, resizes)
    if found is None and path.is_dir():
        return _required(folders.everything(path, shape), source, "images")
    return found or folders.of_files([path], str(path), shape)


def for_training(data: Any, image_size: int | None) -> Split | Streamed:
    """At the size that the model will take, and known to be readable from first to last."""
    if datasets.is_dataset(data):
        data = datasets.from_dataset(data, image_size)
    elif isinstance(data, str | Path):
        data = training_part(data)
    elif isinstance(data, tuple | list) and len(data) == 2:
        data = Split.of(*data)
    elif not isinstance(data, Split | Streamed):
        raise InputError(
            f"expected DATA, (images, labels), a Dataset or a DataLoader; found {type(data)}"
        )
    data.require_labels()
    if image_size:
        data = data.resized((image_size, image_size))
    if max(data.shape[1:]) > MOST_SIDE:
        raise InputError(
            f"the images are {data.shape[1]}×{data.shape[2]}, and the limit is {MOST_SIDE:,} a "
            "side. Give an image size to resize them to."
        )
    if isinstance(data, Split) or data.marks is None:
        return data
    if len(data) * math.prod(data.shape) <= MOST_LOADED_BYTES:
        return data.load()
    for _ in data.chunks():  # a corrupt picture must stop the run now, not hours into it
        pass
    return data.noting("The pictures are too many to hold, so they are read as training goes")
