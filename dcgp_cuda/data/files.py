"""What the readers share."""

import gzip
import lzma
import os
import re
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ..errors import InputError
from ..limits import MAX_BYTES

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open}
_ARCHIVE_FAULTS = lzma.LZMAError, zlib.error, zipfile.BadZipFile, tarfile.TarError
_FAULTS = OSError, EOFError, ValueError, MemoryError, *_ARCHIVE_FAULTS


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever goes wrong."""
    try:
        yield
    except _FAULTS as error:
        raise InputError(f"cannot read {path}: {error}") from error


def text_of(path: str | Path) -> str:
    """One spelling of a name, whichever system wrote it."""
    return unicodedata.normalize("NFC", os.fsencode(path).decode(errors="backslashreplace"))


def open_bytes(path: Path) -> IO[bytes]:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


def find(folder: Path, pattern: str) -> list[Path]:
    """Files whose whole name matches, in any case, plain or compressed; one copy of each."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        match = re.fullmatch(rf"(?!\.)({pattern})(\.gz|\.xz)?", path.name.lower())
        if match and path.is_file():
            found.setdefault(match[1].replace(".", "-"), path)
    return list(found.values())


def check_size(promised: int) -> None:
    if promised > MAX_BYTES:
        raise InputError(f"its header promises {promised:,} bytes, and the limit is {MAX_BYTES:,}")
