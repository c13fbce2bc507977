"""Folders of CIFAR-10 binary batches: each record is a label byte, then three 32×32 planes."""

import functools
import re
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, cast

import numpy as np

from ..errors import InputError
from .files import check_size, errors_named, find, open_bytes
from .images import Images, from_arrays
from .parts import Part, Parts, Reading
from .pixels import PixelSpec

_RECORD, _MAX_RECORDS = 1 + 3 * 32 * 32, 100_000
_PARTS = {"train": r"data_batch_\d+\.bin", "test": r"test_batch\.bin"}
_NAMES, _ARCHIVE = r"batches\.meta\.txt", r"cifar-10-binary\.tar"
_PICKLES = r"data_batch_\d+|test_batch|cifar-10-python\.tar"


def _records(file: IO[bytes]) -> np.ndarray:
    content = file.read(_RECORD * _MAX_RECORDS + 1)
    if len(content) > _RECORD * _MAX_RECORDS:
        raise InputError(f"it has more than the limit of {_MAX_RECORDS:,} records")
    if not content or len(content) % _RECORD:
        raise InputError(
            f"it is truncated: {len(content):,} bytes are not whole records of {_RECORD:,}"
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD)
    if records[:, 0].max() > 9:
        raise InputError(f"it has a label of {records[:, 0].max()}, and CIFAR-10's end at 9")
    return records


def _names(file: IO[bytes]) -> tuple[str, ...]:
    return tuple(line.strip() for line in file.read(1 << 16).decode().strip().splitlines())


def _unpacked(folder: Path, pattern: str) -> Iterator[tuple[Path, str, IO[bytes]]]:
    for path in find(folder, pattern):
        with errors_named(path), open_bytes(path) as file:
            yield path, path.name.lower(), file


def _archived(folder: Path, pattern: str) -> Iterator[tuple[Path, str, IO[bytes]]]:
    """From the published archive, which is not unpacked."""
    for path in find(folder, _ARCHIVE):
        with errors_named(path), tarfile.open(path, "r|*") as archive:
            for member in archive:
                if member.isfile() and re.fullmatch(pattern, name := Path(member.name).name):
                    yield path, name, cast(IO[bytes], archive.extractfile(member))


def _part(folder: Path, pattern: str) -> Part:
    @functools.cache
    def contents() -> tuple[np.ndarray, tuple[str, ...]]:
        files = _unpacked if find(folder, pattern) else _archived
        batches, names = dict[str, np.ndarray](), tuple[str, ...]()
        for path, name, file in files(folder, f"{pattern}|{_NAMES}"):
            with errors_named(path):
                if re.match(_NAMES, name):
                    names = _names(file)
                else:
                    batches[name] = _records(file)
                    check_size(sum(batch.nbytes for batch in batches.values()))
        ordered = [batches[name] for name in sorted(batches)]
        return np.concatenate([np.empty((0, _RECORD), np.uint8), *ordered]), names

    def read(spec: PixelSpec | None, _: Reading) -> Images:
        records, names = contents()
        with errors_named(folder):
            images = records[:, 1:].reshape(-1, 3, 32, 32)
            data = from_arrays(images, records[:, 0], spec, str(folder), "NCHW")
            if names and len(names) <= (last := records[:, 0].max()):
                raise InputError(f"batches.meta.txt has {len(names)} names, and a label is {last}")
        return replace(data, class_names=names)

    return Part(read, lambda: len(contents()[0]))


def parts(folder: Path) -> Parts:
    """Find the parts in a folder of CIFAR-10's binary batches or of their archive, if it is one."""
    present = {k: _part(folder, v) for k, v in _PARTS.items() if find(folder, f"{v}|{_ARCHIVE}")}
    if not present and find(folder, _PICKLES):
        raise InputError(
            f"{folder} holds CIFAR-10's Python version, whose pickles can run code and are not "
            "opened. Use the binary version: give the name cifar-10 as DATA to download it, or "
            "get cifar-10-binary.tar.gz from the same page."
        )
    return present
