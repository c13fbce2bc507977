"""Folders of CIFAR-10 binary batches: each record is a label byte, then three 32×32 planes."""

import re
import tarfile
from pathlib import Path
from typing import IO, cast

import numpy as np

from ..errors import InputError
from .arrays import Shape, Split
from .files import check_size, find, open_bytes, reading

_RECORD, _MOST_RECORDS = 1 + 3 * 32 * 32, 100_000
_PARTS = {"train": r"data_batch_\d+", "test": "test_batch"}


def _records(file: IO[bytes]) -> np.ndarray:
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


def _batches(folder: Path, pattern: str) -> dict[str, np.ndarray]:
    """From the folder's own files or else from the published archive, which is not unpacked."""
    batches = {}
    for path in find(folder, pattern):
        with reading(path), open_bytes(path) as file:
            batches[path.name] = _records(file)
    for path in [] if batches else find(folder, r"cifar-10-binary\.tar"):
        with reading(path), tarfile.open(path, "r|*") as archive:
            for member in archive:
                if member.isfile() and re.fullmatch(pattern, Path(member.name).name):
                    check_size(member.size + sum(batch.nbytes for batch in batches.values()))
                    batches[member.name] = _records(cast(IO[bytes], archive.extractfile(member)))
    return batches


def read(folder: Path, part: str, shape: Shape | None) -> Split | None:
    if batches := _batches(folder, rf"{_PARTS[part]}\.bin"):
        records = np.concatenate([batches[name] for name in sorted(batches)])
        with reading(folder):
            images = records[:, 1:].reshape(-1, 3, 32, 32)
            return Split.of(images, records[:, 0], str(folder), shape, "NCHW")
    if find(folder, rf"{_PARTS[part]}|cifar-10-python\.tar"):
        raise InputError(
            f"{folder} holds CIFAR-10's Python version, whose pickles can run code and are not "
            "opened. Use the binary version: give the name cifar-10 as DATA to download it, or "
            "get cifar-10-binary.tar.gz from the same page."
        )
    return None
