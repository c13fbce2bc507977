"""An .npz with x_train, y_train, x_test and y_test, or x and y; or an .npy of images."""

import zipfile
from pathlib import Path

import numpy as np

from ..errors import InputError
from .arrays import Shape, Split
from .files import check_size, reading


def read(path: Path, part: str, shape: Shape | None) -> Split | None:
    """Images that belong to no part count as the training part."""
    with reading(path):
        if path.suffix.lower() == ".npy":
            array = np.lib.format.open_memmap(path, "r")
            return Split.of(np.array(array), None, str(path), shape) if part == "train" else None
        with zipfile.ZipFile(path) as archive:
            members = {Path(member.filename).stem.lower(): member for member in archive.infolist()}

            def entry(name: str) -> np.ndarray | None:
                if name not in members:
                    return None
                check_size(members[name].file_size)
                with archive.open(members[name]) as file:
                    return np.lib.format.read_array(file, allow_pickle=False)

            if not members.keys() & {"x_train", "x_test", "x"}:
                raise InputError(
                    "expected arrays named x_train, y_train, x_test and y_test, or x and y; "
                    f"found {', '.join(members) or 'none'}"
                )
            suffix = "" if part == "train" and "x_train" not in members else f"_{part}"
            if (images := entry(f"x{suffix}")) is None:
                return None
            layout = None if (text := entry("layout")) is None else str(text)
            return Split.of(images, entry(f"y{suffix}"), str(path), shape, layout)
