"""Folders of CIFAR-10 binary batches: each record is a label byte, then three 32×32 planes."""

from pathlib import Path

import numpy as np

from ..errors import InputError
from .arrays import Shape, Split
from .files import find, open_bytes, reading

_RECORD, _MOST_RECORDS = 1 + 3 * 32 * 32, 100_000
_PARTS = {"train": r"data_batch_\d+", "test": "test_batch"}


def _records(path: Path) -> np.ndarray:
    with reading(path), open_bytes(path) as file:
        content = file.read(_RECORD * _MOST_RECORDS + 1)
        if len(content) > _RECORD * _MOST_RECORDS:
            raise InputError(f"it has more than the limit of {_MOST_RECORDS:,} records")
        if not content or len(content) % _RECORD:
            raise InputError(
                f"it is truncated: {len(content):,} bytes are not whole records of {_RECORD:,}"
            )
        records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD)
        if records[:, 0].max() > 9:
            raise InputError(f"it has a label of {records[:, 0].max()}, and CIFAR-10's end at 9")
        return records


def read(folder: Path, part: str, shape: Shape | None) -> Split | None:
    if paths := find(folder, rf"{_PARTS[part]}\.bin"):
        records = np.concatenate([_records(path) for path in paths])
        with reading(folder):
            images = records[:, 1:].reshape(-1, 3, 32, 32)
            return Split.of(images, records[:, 0], str(folder), shape, "NCHW")
    if find(folder, _PARTS[part]):
        raise InputError(
            f"{folder} holds CIFAR-10's Python version, whose pickles can run code and are not "
            "opened. Use the binary version, cifar-10-binary.tar.gz, from the same page."
        )
    return None
