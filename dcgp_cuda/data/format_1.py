"""All that only models and checkpoints of format 1 need. They knew pictures by their files."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from .files import text_of
from .hashes import SeenImages, digest
from .images import Images, Splits
from .pixels import LazyPixels
from .scale import ALL_BYTES, BYTE

_TEST_FRACTION = 0.2


def _file_hash(path: Path) -> int:
    with path.open("rb") as file:
        return digest(f"{text_of(path.name)}/{path.stat().st_size}/".encode() + file.read(1 << 16))


def _file_hashes(pixels: LazyPixels) -> np.ndarray:
    return np.array([_file_hash(pixels.source[row]) for row in pixels.rows.tolist()])


def known_files(data: Images, seen: SeenImages) -> np.ndarray:
    """Give (N,) bool: which pictures have the name, length and first bytes of a training one."""
    if seen.files.size and isinstance(data.pixels, LazyPixels) and data.pixels.are_files:
        return np.isin(_file_hashes(data.pixels), seen.files)
    return np.zeros(len(data), bool)


def notes_on_unknown_arrays(data: Images, seen: SeenImages) -> list[str]:
    """Give a note if the model cannot tell whether it was trained on these images."""
    if seen.has_hashes or data.names is not None:
        return []
    return [
        f"{data.name} has no test part, and a model of format 1 does not know which arrays it "
        "was trained on. If it was trained on these, the scores are no test."
    ]


def training_images(data: Images, fingerprint: str) -> Images:
    """Rebuild what a run of format 1 trained on, so that it can be resumed.

    That was all of the training part or four fifths, as its count tells. Copies were not known,
    classes had no names, pictures were bytes, and no validation part was read.

    Args:
        data: The training part, as it is read today.
        fingerprint: The fingerprint in the run's checkpoint.

    Returns:
        Images with that fingerprint, if the run was started on this data.
    """
    splits = Splits(test_count=data.splits.test_count)
    data = replace(data.splits.whole or data, hashes=None, class_names=(), splits=splits)
    if not fingerprint.startswith(f"({len(data)},"):
        data = data.hold_out(_TEST_FRACTION, seed=0)[0]
    pixels = data.pixels
    if isinstance(pixels, np.ndarray):
        was_a_column = data.shape[1:] == (1, 1) and ", 1, 1)" not in fingerprint
        return replace(data, pixels=pixels.reshape(len(data), 1, -1, 1)) if was_a_column else data
    if not pixels.are_files:
        return data
    pixels = replace(
        pixels,
        spec=replace(pixels.spec, white=BYTE),
        pixel_range=ALL_BYTES,
        checksum=zlib.crc32(_file_hashes(pixels).tobytes()),
    )
    return replace(data, pixels=pixels, white=BYTE)
