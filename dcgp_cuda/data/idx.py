"""Folders of idx files, as MNIST comes."""

import functools
import math
from pathlib import Path

import numpy as np

from ..errors import InputError
from .files import check_size, errors_named, find, open_bytes
from .images import Images, from_arrays
from .parts import Part, Parts, Reading
from .pixels import PixelSpec

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PARTS = {"train": "train", "test": "(?:t10k|test)"}


def read_array(path: Path) -> np.ndarray:
    """Read one idx file, plain or compressed, in the shape and type that its header gives."""
    with errors_named(path), open_bytes(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES:
            raise InputError("it does not start as an idx file does")
        dtype = np.dtype(_DTYPES[magic[2]])
        shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
        promised = math.prod(shape) * dtype.itemsize
        check_size(promised)
        content = file.read(promised + 1)
        if len(content) != promised:
            fault = "is truncated" if len(content) < promised else "goes on after its data"
            raise InputError(f"it {fault}: its header promises an array of {tuple(shape)}")
        return np.frombuffer(content, dtype).reshape(shape).copy()


def _file(folder: Path, part: str, kind: str) -> Path | None:
    paths = find(folder, rf".*{_PARTS[part]}[-_]{kind}[-_.]idx\d[-_.]\w+")
    if len(paths) > 1:
        raise InputError(
            f"{folder} has both {paths[0].name} and {paths[1].name}; keep one data set in it"
        )
    return paths[0] if paths else None


def _read(path: Path, labels_path: Path | None, spec: PixelSpec | None, reading: Reading) -> Images:
    images, labels = read_array(path), read_array(labels_path) if labels_path else None
    with errors_named(path):
        return from_arrays(images, labels, spec, str(path), reading.layout)


def _part(path: Path, labels: Path | None) -> Part:
    read = functools.partial(_read, path, labels)
    return Part(read, lambda: len(np.atleast_1d(read_array(labels))) if labels else 0)


def parts(folder: Path) -> Parts:
    """Find the parts in a folder of idx files, if it is one."""
    files = {part: _file(folder, part, "images") for part in _PARTS}
    return {k: _part(path, _file(folder, k, "labels")) for k, path in files.items() if path}
