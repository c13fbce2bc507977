"""An .npz of images and labels, in parts or not; or an .npy of images."""

import functools
import zipfile
from pathlib import Path

import numpy as np

from ..errors import InputError
from .arrays import Split
from .files import check_size, reading
from .parts import WORDS, Part, Parts
from .streams import Form, split_in

_NAMINGS = ("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}_x", "{}_y")
_UNPARTED = ("x", "y"), ("images", "labels")


def _npy(path: Path, layout: str | None, form: Form | None) -> Split:
    with reading(path):
        array = np.array(np.lib.format.open_memmap(path, "r"))
        if form is None:
            return Split.of(array, None, str(path), layout=layout)
        return Split.of(form.images(array), None, str(path), layout="NCHW")  # it may be one image


def parts(path: Path, given: str | None = None) -> Parts:
    if path.suffix.lower() == ".npy":
        return {"train": Part(functools.partial(_npy, path, given), lambda: 0)}
    with reading(path), zipfile.ZipFile(path) as archive:
        members = {Path(member.filename).stem.lower(): member for member in archive.infolist()}

    def entry(name: str) -> np.ndarray | None:
        if name not in members:
            return None
        check_size(members[name].file_size)
        with zipfile.ZipFile(path) as archive, archive.open(members[name]) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def read(x: str, y: str, form: Form | None) -> Split:
        with reading(path):
            layout = given if (text := entry("layout")) is None else str(text)
            return split_in(form, entry(x), entry(y), str(path), layout)

    def labelled(y: str) -> int:
        with reading(path):
            return 0 if (labels := entry(y)) is None else len(np.atleast_1d(labels))

    found = {}
    for part, words in WORDS.items():
        names = [(x.format(word), y.format(word)) for word in words for x, y in _NAMINGS]
        names += _UNPARTED if part == "train" else ()
        if pair := next((pair for pair in names if pair[0] in members), None):
            found[part] = Part(functools.partial(read, *pair), functools.partial(labelled, pair[1]))
    if not found:
        raise InputError(
            f"cannot read {path}: expected arrays named x_train, y_train, x_test and y_test, or "
            f"train_images, train_labels, …, or x and y; found {', '.join(members) or 'none'}"
        )
    return found
