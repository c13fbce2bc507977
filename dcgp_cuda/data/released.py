"""What models and checkpoints of format 1 need, which knew pictures by their files."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from .arrays import Split
from .files import text_of
from .marks import digest
from .scale import ALL_BYTES, BYTE
from .streams import Streamed

_HELD_OUT = 0.2


def _file_mark(path: Path) -> int:
    with path.open("rb") as file:
        return digest(f"{text_of(path.name)}/{path.stat().st_size}/".encode() + file.read(1 << 16))


def file_marks(data: Split | Streamed) -> np.ndarray | None:
    """Hashes of each picture's name, length and first bytes. None for other data."""
    if isinstance(data, Split) or data.names is None:
        return None
    return np.array([_file_mark(data.dataset[row]) for row in data.rows.tolist()])


def training_images(data: Split | Streamed, fingerprint: str) -> Split | Streamed:
    """What the run with this fingerprint trained on, if it was started on this data.

    That was all of the training part or four fifths, as its count tells. Copies were not known,
    classes had no names, pictures were bytes, and no validation part was read.
    """
    data = replace(data.whole or data, marks=None, class_names=(), validation=None)
    if not fingerprint.startswith(f"({len(data)},"):
        data = data.hold_out(_HELD_OUT, seed=0)[0]
    if isinstance(data, Split) and data.shape[1:] == (1, 1) and ", 1, 1)" not in fingerprint:
        return replace(data, images=data.images.reshape(len(data), 1, -1, 1))  # read as a column
    if isinstance(data, Split) or (marks := file_marks(data)) is None:
        return data
    form, checksum = replace(data.form, white=BYTE), zlib.crc32(marks.tobytes())
    return replace(data, form=form, white=BYTE, pixel_range=ALL_BYTES, checksum=checksum)
