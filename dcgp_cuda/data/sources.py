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
from ..limits import MAX_SIDE, MAX_SIGNAL_LENGTH, require_range
from . import catalogue, cifar, datasets, downloads, folders, idx, listed, npz, released
from .arrays import Split, is_signal
from .files import reading, text_of
from .parts import Part, Parts, Reading
from .scale import BYTE
from .streams import Form, Streamed, split_in

HELD_OUT = 0.2
MAX_LOADED_BYTES = 4 << 30  # more pictures than this are streamed


def _digits(part: int, form: Form | None) -> Split:
    """scikit-learn's copy of Alpaydin and Kaynak's 1,797 digits; a fifth are the test part."""
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    return split_in(form, digits.images, digits.target, "digits").hold_out(0.2, seed=0)[part]


def _array_parts(source: str | Path, layout: str | None = None) -> Parts:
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
    return npz.parts(path, layout) if path.suffix.lower() in (".npz", ".npy") else {}


def _nothing_in(source: str | Path, what: str = "images") -> InputError:
    return InputError(
        f"found no {what} in {source}. Expected a folder of class folders of pictures, of idx "
        "files or of CIFAR-10 batches, an .npz (x_train, y_train, x_test, y_test), a table of "
        f"file names with --target, or one of the names digits, {', '.join(downloads.SOURCES)}."
    )


def _parts(source: str | Path, how: Reading, what: str = "images") -> Parts:
    parts = _array_parts(source, how.layout) or catalogue.parts(Path(source), how)
    if not (parts := parts or (folders.parts(Path(source)) if Path(source).is_dir() else {})):
        raise _nothing_in(source, what)
    return parts


def _labelled(parts: Parts, name: str) -> int:
    return parts[name].labelled() if name in parts else 0


def _with_validation(data: Split | Streamed, part: Part, how: Reading) -> Split | Streamed:
    found = part.read(how.form or Form(data.shape, white=data.white or BYTE))
    if isinstance(found, Split) and (factor := data.pixel_range.factor_for(found.images)) != 1:
        found = replace(found, images=found.images * np.float32(factor))
    unfit = found.among(data.marks) | found.among(how.sides.trained)
    if found.groups is not None and data.groups is not None:
        unfit |= np.isin(found.groups, data.groups)
    if not data.numeric:
        unfit |= ~np.isin(found.classes().astype(str), data.classes().astype(str))
    usable = found[np.flatnonzero(~unfit)]
    if left := len(found) - len(usable):
        data = data.noting(
            f"Left out {left:,} of the {len(found):,} validation images: they are training images "
            "too, or in a group with some, or of a class that training lacks"
        )
    return replace(data.noting(*found.notes), validation=usable or None)


def _training_part(source: str | Path, how: Reading) -> Split | Streamed:
    if "train" not in (parts := _parts(source, how, "training images")):
        raise InputError(f"{source} has a {next(iter(parts))} part, but no training part beside it")
    found = parts["train"].read(how.form)
    if found.labels is None:
        return found
    found = replace(
        found.with_numbers() if how.numeric else found, test_count=_labelled(parts, "test")
    )
    if _labelled(parts, "validation"):
        return _with_validation(found, parts["validation"], how)
    if found.test_count:
        return found
    rest, held = found.hold_out(HELD_OUT, 0, np.concatenate(how.sides[:2]), how.sides.tested)
    return replace(rest, whole=found, tested=held.marks, test_count=len(held)).noting(
        f"{text_of(source)} has no test part, so {len(held):,} of its {len(found):,} "
        f"{'images' if found.names is None else 'pictures'} are held out for evaluating"
    )


def _of_source(source: str | Path, how: Reading) -> Split | Streamed:
    if not catalogue.parts(Path(source), how):
        _require_no_columns(how)
        if Path(source).is_dir() and not _array_parts(source):
            folders.require_plain_classes(Path(source))
    return _training_part(source, how)


def _require_no_columns(how: Reading) -> None:
    if how.target or how.files or how.group:
        raise InputError("--target, --files and --group need a table of file names as DATA")


def training_part(source: str | Path, **how: Any) -> Split | Streamed:
    """With its validation part, if any. Of a source with no other part, four fifths.

    The keywords are `target`, `files`, `group`, `layout` and `numeric`; see `Reading`.
    """
    return _of_source(source, Reading(**how))


def test_part(
    source: str | Path,
    form: Form | None = None,
    unseen: Callable[[Split | Streamed], Split | Streamed] | None = None,
    **how: Any,
) -> Split | Streamed:
    """The test part, or else the validation part, or else what `training_part` holds out.

    `form` and `unseen` are a model's, which knows best what was held out from it.
    """
    parts = _parts(source, reading := Reading(**how))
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
    found = found.with_numbers() if reading.numeric else found
    return unseen(found) if unseen else found.hold_out(HELD_OUT, seed=0)[1]


def unlabelled(source: str | Path, form: Form, files: str | None = None) -> Split | Streamed:
    """Images to predict: a picture, or DATA's test or validation part, or else all of it."""
    if parts := _array_parts(source):
        return (parts.get("test") or parts.get("validation") or parts["train"]).read(form)
    if catalogue.is_table(Path(source)):
        return catalogue.read(Path(source), Reading(files=files), False, form)
    if not Path(source).is_dir():
        return listed.of_files([source], form, name=str(source))
    if (found := folders.everything(Path(source), form)) is None:
        raise _nothing_in(source)
    return found


def _given(data: Any, image_size: int | None, how: Reading, format_1: bool) -> Split | Streamed:
    if isinstance(data, Split | Streamed):
        return data
    if isinstance(data, str | Path):
        return _training_part(data, how) if format_1 else _of_source(data, how)
    _require_no_columns(how)
    if datasets.is_dataset(data):
        white = BYTE if format_1 else how.form.white if how.form else None
        return datasets.from_dataset(data, image_size, how.layout, white)
    if listed.are_paths(data):
        data = data, [text_of(Path(path).absolute().parent.name) for path in data]
    if isinstance(data, tuple | list) and len(data) == 2:
        if listed.are_paths(data[0]):
            return listed.of_files(data[0], how.form, data[1])
        return split_in(how.form, data[0], data[1], "the data", how.layout)
    raise InputError(
        "expected DATA, (images, labels), a list of pictures' paths, a Dataset or a DataLoader; "
        f"found {type(data)}"
    )


def _ready(data: Split | Streamed, size: tuple[int, int] | None, how: Reading) -> Split | Streamed:
    data = data.with_numbers() if how.numeric else data.named()
    data = data.resized(size) if size else data
    if is_signal(data.shape):
        require_range("the length of a signal", data.shape[2], 1, MAX_SIGNAL_LENGTH)
    elif max(data.shape[1:]) > MAX_SIDE:
        raise InputError(
            f"the images are {data.shape[1]}×{data.shape[2]}, and the limit is {MAX_SIDE:,} a "
            "side. Give an image size to resize them to."
        )
    if isinstance(data, Split) or data.names is None:
        return data
    if len(data) * math.prod(data.shape) * data.dtype.itemsize <= MAX_LOADED_BYTES:
        return data.load()
    if data.marks is not None:
        data = replace(data, checksum=zlib.crc32(data.marks.tobytes()))
    return data.noting("The pictures are too many to hold, so they are read as training goes")


def for_training(
    data: Any, image_size: int | None, format_1_run: str | None = None, **options: Any
) -> Split | Streamed:
    """At the size that the model will take, and known to be readable from first to last.

    `format_1_run` is the fingerprint of a run that began in that format, and is to be resumed.
    """
    data = _given(data, image_size, how := Reading(**options), bool(format_1_run))
    data.require_labels()
    if format_1_run:
        data = released.training_images(data, format_1_run)
    size = (image_size, image_size) if image_size else None
    size = size or (how.form.shape[1:] if how.form and how.form.resizes else None)
    validation = _ready(data.validation, size, how) if data.validation else None
    return replace(_ready(data, size, how), validation=validation, whole=None)
