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
from . import cifar, datasets, downloads, folders, format_1, idx, image_tables, npz, picture_lists
from .arrays import is_signal
from .files import errors_named, refuse_other_formats, text_of
from .hashes import SeenImages
from .images import Images, Splits, from_arrays
from .labels import as_labels, class_notes
from .parts import Part, Parts, Reading
from .pixels import LazyPixels, PixelSpec
from .questions import settled
from .scale import BYTE

TEST_FRACTION = 0.2  # of a source that has no test part
MAX_LOADED_BYTES = 4 << 30  # more pictures than this are read as training goes


def _digits(part: int, spec: PixelSpec | None, _: Reading) -> Images:
    """scikit-learn's copy of Alpaydin and Kaynak's 1,797 digits; a fifth are the test part."""
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    return from_arrays(digits.images, digits.target, spec, "digits").hold_out(0.2, seed=0)[part]


def _array_parts(source: str | Path, labelled: bool = True) -> Parts:
    if source == "digits":
        train, test = functools.partial(_digits, 0), functools.partial(_digits, 1)
        return {"train": Part(train, lambda: 1437), "test": Part(test, lambda: 360)}
    path = Path(source)
    if source in downloads.SOURCES and not path.exists():
        path = downloads.fetch(str(source))
    if path.is_dir():
        with errors_named(path):
            next(path.iterdir(), None)
        return idx.parts(path) or cifar.parts(path)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    return npz.parts(path, labelled) if path.suffix.lower() in (".npz", ".npy") else {}


def _nothing_in(source: str | Path, what: str = "images") -> InputError:
    path = Path(source)
    refuse_other_formats(folders.files_under(path) if path.is_dir() else [path])
    return InputError(
        f"found no {what} in {source}. Expected a folder of class folders of pictures, of idx "
        "files or of CIFAR-10 batches, an .npz (x_train, y_train, x_test, y_test), a table of "
        "file names or of signals with --target, or one of the names digits, "
        f"{', '.join(downloads.SOURCES)}."
    )


def _parts(source: str | Path, reading: Reading, what: str = "images") -> Parts:
    path = Path(source)
    parts = _array_parts(source) or image_tables.parts(path, reading)
    if not parts and path.is_dir():
        parts = folders.parts(path)
    if not parts:
        raise _nothing_in(source, what)
    return parts


def _labelled(parts: Parts, name: str) -> int:
    return parts[name].labelled() if name in parts else 0


def _with_validation(data: Images, part: Part, spec: PixelSpec | None, seen: SeenImages) -> Images:
    spec = spec or PixelSpec(data.shape, white=data.white or BYTE, pads=data.padded)
    reading = replace(data.reading, numeric=data.numeric)  # as the training part was understood
    validation = settled(part.read(spec, reading), reading)
    if validation.in_memory and (factor := data.pixel_range.factor_for(validation.images)) != 1:
        validation = replace(validation, pixels=validation.images * np.float32(factor))
    trained = np.union1d(data.all_hashes(), seen.trained)
    unfit = validation.among(trained) | validation.in_groups(trained)
    if not data.numeric:
        unfit |= ~np.isin(validation.classes().astype(str), data.classes().astype(str))
    if unfit.any():
        data = data.noting(
            f"Left out {unfit.sum():,} of the {len(validation):,} validation images: they are "
            "training images too, or in a group with some, or of a class that training lacks"
        )
    splits = replace(data.splits, validation=validation[np.flatnonzero(~unfit)] or None)
    return replace(data.noting(*validation.notes), splits=splits)


def _training_part(
    source: str | Path,
    reading: Reading,
    spec: PixelSpec | None,
    seen: SeenImages,
    whole: bool = False,
) -> Images:
    if not image_tables.parts(Path(source), reading):
        _require_no_columns(source, reading)
        if reading.asks and Path(source).is_dir() and not _array_parts(source):
            folders.require_plain_classes(Path(source))
    if "train" not in (parts := _parts(source, reading, "training images")):
        raise InputError(f"{source} has a {next(iter(parts))} part, but no training part beside it")
    data = settled(parts["train"].read(spec, reading), reading)
    if data.labels is None:
        return data
    data = data.with_numbers() if reading.numeric else data
    data = replace(data, splits=Splits(test_count=_labelled(parts, "test")))
    if _labelled(parts, "validation"):
        return _with_validation(data, parts["validation"], spec, seen)
    if data.splits.test_count or whole:
        return data
    rest, held = data.hold_out(TEST_FRACTION, 0, seen.used, seen.tested)
    return replace(rest, splits=Splits(None, len(held), held.all_hashes(), data)).noting(
        f"{text_of(source)} has no test part, so {len(held):,} of its {len(data):,} "
        f"{'images' if data.names is None else 'pictures'} are held out for evaluating"
    )


def _require_no_columns(source: Any, reading: Reading) -> None:
    if reading.target or reading.files or reading.group or reading.label_separator:
        if isinstance(source, str | Path):
            _parts(source, reading)  # its own error says more, if it cannot be read at all
        raise InputError(
            "--target, --files, --group and --label-separator need a table of file names or of "
            "signals as DATA"
        )


def _noting_guesses(data: Images) -> Images:
    if data.labels is not None and not data.numeric and data.reading.numeric is None:
        return data.noting(*class_notes(data.named().classes(), data.columns))
    return data


def _noting_shrinking(data: Images) -> Images:
    if isinstance(data.pixels, LazyPixels) and (size := data.pixels.shrunk_from):
        return data.noting(
            f"The pictures are shrunk from {size[0]}×{size[1]} to {data.shape[1]}×{data.shape[2]}. "
            "For another size, give --image-size, or image_size= in Python."
        )
    return data


def training_part(source: str | Path, **options: Any) -> Images:
    """Read the training part of a source.

    Args:
        source: A folder, a file or the name of a data set, as `dcgp train` takes it.
        **options: Fields of `Reading`, such as `target`, `group` and `layout`.

    Returns:
        The training part, with any validation part as its `validation`. Of a source that has no
        other part, it is four fifths.
    """
    return _noting_guesses(_training_part(source, Reading(**options), None, SeenImages()))


def test_part(
    source: str | Path,
    spec: PixelSpec | None = None,
    unseen: Callable[[Images], Images] | None = None,
    **options: Any,
) -> Images:
    """Read the part of a source that a model is scored on.

    Args:
        source: A folder, a file or the name of a data set, as `dcgp evaluate` takes it.
        spec: What a model takes, or None to keep the images as they are.
        unseen: Selects the images that a model never saw, from a source that has no parts.
        **options: Fields of `Reading`, such as `target`, `group` and `layout`.

    Returns:
        The test part, or else the validation part, or else what `training_part` holds out.
    """
    reading = Reading(**options, asks=False)
    parts = _parts(source, reading)

    def read(name: str) -> Images:
        return settled(parts[name].read(spec, reading), reading)

    if _labelled(parts, "test"):
        return read("test")
    if _labelled(parts, "validation"):
        return read("validation").noting(
            f"{text_of(source)} has no labelled test part, so this is its validation part. "
            "Training on it chooses the model by that part, which flatters the scores."
        )
    if not _labelled(parts, "train"):
        return read(max(parts, key=("train", "validation", "test").index))
    data = read("train").with_numbers() if reading.numeric else read("train")
    return unseen(data) if unseen else data.hold_out(TEST_FRACTION, seed=0)[1]


def unlabelled(source: str | Path, spec: PixelSpec, **options: Any) -> Images:
    """Read images to predict, whether or not they have labels.

    Args:
        source: A picture, a folder, an array's file, a table or the name of a data set.
        spec: What the model takes.
        **options: Fields of `Reading`, such as `files`.

    Returns:
        The source's test part, or else its validation part, or else all of it.
    """
    path, reading = Path(source), Reading(**options, asks=False)
    parts = _array_parts(source, labelled=False)
    if not parts and (not path.is_dir() or is_signal(spec.shape)):
        parts = image_tables.parts(path, reading, labelled=False)
    if parts:
        return (parts.get("test") or parts.get("validation") or parts["train"]).read(spec, reading)
    if not path.is_dir():
        return picture_lists.read([source], spec, str(source))
    if (data := folders.everything(path, spec)) is None:
        raise _nothing_in(source)
    return data


def _from_python(
    data: Any, image_size: int | None, reading: Reading, spec: PixelSpec | None
) -> Images:
    _require_no_columns(data, reading)
    if datasets.is_dataset(data):
        spec = spec and replace(spec, layout=reading.layout or spec.layout)
        return datasets.from_dataset(data, image_size, reading.layout, spec=spec)
    if picture_lists.are_paths(data):
        classes = [text_of(Path(path).absolute().parent.name) for path in data]
        return picture_lists.read_with_folders(data, classes, spec, "the list")
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError(
            "expected DATA, (images, labels), a list of pictures' paths, a Dataset or a "
            f"DataLoader; found {type(data)}"
        )
    images, labels = data
    if picture_lists.are_paths(images):
        checked = as_labels(labels, len(images))
        return picture_lists.read(images, spec, hashed=True).with_labels(checked)
    return from_arrays(images, labels, spec, layout=reading.layout)


def _size_for_backbone(data: Images, side: int) -> tuple[int, int]:
    """Give the images' own size, shrunk until its shorter side is the backbone's at most."""
    shrunk_from = data.pixels.shrunk_from if isinstance(data.pixels, LazyPixels) else None
    height, width = own = shrunk_from or data.shape[1:]
    factor = min(1, side / min(own), MAX_SIDE / max(own))
    return max(1, round(height * factor)), max(1, round(width * factor))


def _ready(data: Images, size: tuple[int, int] | None, numeric: bool | None, once: bool) -> Images:
    """At the model's size, within the limits, and in memory if they are pictures that fit.

    Pictures that are read only `once` stay in their files.
    """
    data = data.with_numbers() if numeric else data.named()
    data = data.resized(size) if size else _noting_shrinking(data)
    if is_signal(data.shape):
        require_range("the length of a signal", data.shape[2], 1, MAX_SIGNAL_LENGTH)
    elif max(data.shape[1:]) > MAX_SIDE:
        raise InputError(
            f"the images are {data.shape[1]}×{data.shape[2]}, and the limit is {MAX_SIDE:,} a "
            "side. Give an image size to resize them to."
        )
    if not isinstance(pixels := data.pixels, LazyPixels) or not pixels.are_files:
        return data
    if not once and math.prod(pixels.shape) * pixels.dtype.itemsize <= MAX_LOADED_BYTES:
        return replace(data, pixels=pixels.array)
    if data.hashes is not None:
        data = replace(data, pixels=replace(pixels, checksum=zlib.crc32(data.hashes.tobytes())))
    note = "The pictures are too many to hold, so they are read as training goes"
    return data if once else data.noting(note)


def for_training(
    data: Any,
    image_size: int | None = None,
    reading: Reading | None = None,
    spec: PixelSpec | None = None,
    seen: SeenImages | None = None,
    format_1_fingerprint: str | None = None,
    *,
    for_backbone: bool = False,
    whole: bool = False,
) -> Images:
    """Turn anything that `train` takes into labelled images that are known to be readable.

    Args:
        data: DATA, `Images`, (images, labels), pictures' paths, a Dataset or a DataLoader.
        image_size: The side of the square that the images are resized to.
        reading: The user's options.
        spec: What the model takes, if the run goes on from one.
        seen: What that model has met, which keeps its place in the hold-outs.
        format_1_fingerprint: The fingerprint of a run of format 1 that is to be resumed.
        for_backbone: Whether a backbone will stretch the images to `image_size` itself. They are
            then only shrunk towards it.
        whole: Whether a source that has no test part is not to be given one.

    Returns:
        The training part, at the size that the model will take.
    """
    reading = reading or Reading()
    if isinstance(data, str | Path):
        images = _training_part(data, reading, spec, seen or SeenImages(), whole)
    elif isinstance(data, Images):
        images = settled(data, reading)
    else:
        images = settled(_from_python(data, image_size, reading, spec), reading)
    if images.numeric and (unknown := np.isnan(images.require_labels()).all(0)).any():
        raise InputError(
            f"the column {images.columns[unknown.argmax()]!r} of {images.name} has no known value "
            "to train on. Leave it out."
        )
    if format_1_fingerprint:
        images = format_1.training_images(images, format_1_fingerprint)
    size = (image_size, image_size) if image_size else None
    if for_backbone and image_size:
        size = spec.shape[1:] if spec else _size_for_backbone(images, image_size)
    size = size or (spec.shape[1:] if spec and spec.resizes else None)
    ready = functools.partial(_ready, size=size, numeric=reading.numeric, once=for_backbone)
    validation = ready(images.validation) if images.validation else None
    images = _noting_guesses(ready(images))
    return replace(images, splits=replace(images.splits, validation=validation, whole=None))
