"""Chooses the reader for what the user names as DATA, and the part for each use."""

import functools
import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..limits import MOST_SIDE
from . import cifar, datasets, downloads, folders, idx, listed, npz, released
from .arrays import Split
from .files import reading, text_of
from .parts import Part, Parts
from .scale import BYTE
from .streams import Form, Streamed, split_in

HELD_OUT = 0.2
MOST_LOADED_BYTES = 4 << 30  # more pictures than this are streamed


def _digits(part: int, form: Form | None) -> Split:
    """scikit-learn's copy of Alpaydin and Kaynak's 1,797 digits; a fifth are the test part."""
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    return split_in(form, digits.images, digits.target, "digits").hold_out(0.2, seed=0)[part]


def _array_parts(source: str | Path) -> Parts:
    if source == "digits":
        train, test = functools.partial(_digits, 0), functools.partial(_digits, 1)
        return {"train": Part(train, lambda: 1437), "test": Part(test, lambda: 360)}
    path = Path(source)
    if source in downloads.SOURCES and not path.exists():
        path = downloads.fetch(str(source))
    if path.is_dir():
        with reading(path):
            next(path.iterdir(), None)
        return idx.parts(path) or cifar.parts(path)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    return npz.parts(path) if path.suffix.lower() in (".npz", ".npy") else {}


def _nothing_in(source: str | Path, what: str = "images") -> InputError:
    return InputError(
        f"found no {what} in {source}. Expected a folder of class folders of pictures, of idx "
        "files or of CIFAR-10 batches, an .npz (x_train, y_train, x_test, y_test), or one of "
        f"the names digits, {', '.join(downloads.SOURCES)}."
    )


def _parts(source: str | Path, what: str = "images") -> Parts:
    parts = _array_parts(source) or (folders.parts(Path(source)) if Path(source).is_dir() else {})
    if not parts:
        raise _nothing_in(source, what)
    return parts


def _labelled(parts: Parts, name: str) -> int:
    return parts[name].labelled() if name in parts else 0


def _with_validation(data: Split | Streamed, part: Part) -> Split | Streamed:
    found = part.read(Form(data.shape, white=data.white or BYTE))
    if isinstance(found, Split) and (factor := data.pixel_range.factor_for(found.images)) != 1:
        found = replace(found, images=found.images * np.float32(factor))
    known = np.isin(found.require_labels().astype(str), data.require_labels().astype(str))
    usable = found[np.flatnonzero(known & ~found.among(data.marks))]
    if left := len(found) - len(usable):
        data = data.noting(
            f"Left out {left:,} of the {len(found):,} validation images: they are training images "
            "too, or of a class that training lacks"
        )
    return replace(data.noting(*found.notes), validation=usable or None)


def _training_part(source: str | Path) -> Split | Streamed:
    if "train" not in (parts := _parts(source, "training images")):
        raise InputError(f"{source} has a {next(iter(parts))} part, but no training part beside it")
    found = parts["train"].read(None)
    if found.labels is None:
        return found
    found = replace(found, test_count=_labelled(parts, "test"))
    if _labelled(parts, "validation"):
        return _with_validation(found, parts["validation"])
    if found.test_count:
        return found
    rest, held = found.hold_out(HELD_OUT, seed=0)
    return replace(rest, whole=found, test_count=len(held)).noting(
        f"{text_of(source)} has no test part, so {len(held):,} of its {len(found):,} "
        f"{'images' if found.names is None else 'pictures'} are held out for evaluating"
    )


def training_part(source: str | Path) -> Split | Streamed:
    """With its validation part, if any. Of a source with no other part, four fifths."""
    if Path(source).is_dir() and not _array_parts(source):
        folders.require_plain_classes(Path(source))
    return _training_part(source)


def test_part(
    source: str | Path,
    form: Form | None = None,
    unseen: Callable[[Split | Streamed], Split | Streamed] | None = None,
) -> Split | Streamed:
    """The test part, or else the validation part, or else what `training_part` holds out.

    The other arguments are a model's, which knows best what was held out from it.
    """
    parts = _parts(source)
    if _labelled(parts, "test"):
        return parts["test"].read(form)
    if _labelled(parts, "validation"):
        note = (
            f"{text_of(source)} has no labelled test part, so this is its validation part. "
            "Training on it chooses the model by that part, which flatters the scores."
        )
        return parts["validation"].read(form).noting(note)
    if not _labelled(parts, "train"):
        return parts[max(parts, key=("train", "validation", "test").index)].read(form)
    found = parts["train"].read(form)
    return unseen(found) if unseen else found.hold_out(HELD_OUT, seed=0)[1]


def unlabelled(source: str | Path, form: Form) -> Split | Streamed:
    """Images to predict: a picture, or DATA's test or validation part, or else all of it."""
    if parts := _array_parts(source):
        return (parts.get("test") or parts.get("validation") or parts["train"]).read(form)
    if not Path(source).is_dir():
        return listed.of_files([source], form, name=str(source))
    if (found := folders.everything(Path(source), form)) is None:
        raise _nothing_in(source)
    return found


def _given(data: Any, image_size: int | None, of_format_1: bool) -> Split | Streamed:
    if isinstance(data, Split | Streamed):
        return data
    if datasets.is_dataset(data):
        return datasets.from_dataset(data, image_size, white=BYTE if of_format_1 else None)
    if isinstance(data, str | Path):
        return _training_part(data) if of_format_1 else training_part(data)
    if listed.are_paths(data):
        return listed.of_files(data, None, [text_of(Path(p).absolute().parent.name) for p in data])
    if isinstance(data, tuple | list) and len(data) == 2:
        return (
            listed.of_files(data[0], None, data[1])
            if listed.are_paths(data[0])
            else Split.of(*data)
        )
    raise InputError(
        "expected DATA, (images, labels), a list of pictures' paths, a Dataset or a DataLoader; "
        f"found {type(data)}"
    )


def _ready(data: Split | Streamed, image_size: int | None) -> Split | Streamed:
    data = data.named().resized((image_size, image_size)) if image_size else data.named()
    if max(data.shape[1:]) > MOST_SIDE:
        raise InputError(
            f"the images are {data.shape[1]}×{data.shape[2]}, and the limit is {MOST_SIDE:,} a "
            "side. Give an image size to resize them to."
        )
    if isinstance(data, Split) or data.names is None:
        return data
    if len(data) * math.prod(data.shape) * data.dtype.itemsize <= MOST_LOADED_BYTES:
        return data.load()
    if data.marks is not None:
        data = replace(data, checksum=zlib.crc32(data.marks.tobytes()))
    return data.noting("The pictures are too many to hold, so they are read as training goes")


def for_training(
    data: Any, image_size: int | None, format_1_run: str | None = None
) -> Split | Streamed:
    """At the size that the model will take, and known to be readable from first to last.

    `format_1_run` is the fingerprint of a run that began in that format, and is to be resumed.
    """
    data = _given(data, image_size, bool(format_1_run))
    data.require_labels()
    if format_1_run:
        data = released.training_images(data, format_1_run)
    validation = _ready(data.validation, image_size) if data.validation else None
    return replace(_ready(data, image_size), validation=validation, whole=None)
