"""An .npz of images and labels, in parts or not; or an .npy of images."""

import functools
import zipfile
from pathlib import Path

import numpy as np

from ..errors import InputError
from .files import check_size, errors_named
from .images import Images, from_arrays
from .parts import WORDS, Part, Parts, Reading
from .pixels import PixelSpec

_NAMINGS = ("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}_x", "{}_y")
_UNPARTED = ("x", "y"), ("images", "labels")


def _npy(path: Path, spec: PixelSpec | None, reading: Reading) -> Images:
    with errors_named(path):
        array = np.array(np.lib.format.open_memmap(path, "r"))
        if spec is None:
            return from_arrays(array, None, None, str(path), reading.layout)
        return from_arrays(
            spec.convert(array), None, None, str(path), "NCHW"
        )  # it may be one image


def parts(path: Path, labelled: bool = True) -> Parts:
    """Find the parts of an .npz, or the one part of an .npy.

    Args:
        path: The file.
        labelled: Whether the parts are to be read with their labels.

    Returns:
        The parts.
    """
    if path.suffix.lower() == ".npy":
        return {"train": Part(functools.partial(_npy, path), lambda: 0)}
    with errors_named(path), zipfile.ZipFile(path) as archive:
        members = {Path(member.filename).stem.lower(): member for member in archive.infolist()}

    def entry(name: str) -> np.ndarray | None:
        if name not in members:
            return None
        check_size(members[name].file_size)
        with zipfile.ZipFile(path) as archive, archive.open(members[name]) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def read(x: str, y: str, spec: PixelSpec | None, reading: Reading) -> Images:
        with errors_named(path):
            layout = reading.layout if (text := entry("layout")) is None else str(text)
            return from_arrays(entry(x), entry(y) if labelled else None, spec, str(path), layout)

    def count(y: str) -> int:
        with errors_named(path):
            return 0 if (labels := entry(y)) is None else len(np.atleast_1d(labels))

    present = {}
    for part, words in WORDS.items():
        names = [(x.format(word), y.format(word)) for word in words for x, y in _NAMINGS]
        names += _UNPARTED if part == "train" else ()
        if pair := next((pair for pair in names if pair[0] in members), None):
            present[part] = Part(functools.partial(read, *pair), functools.partial(count, pair[1]))
    if not present:
        raise InputError(
            f"cannot read {path}: expected arrays named x_train, y_train, x_test and y_test, or "
            f"train_images, train_labels, …, or x and y; found {', '.join(members) or 'none'}"
        )
    return present
