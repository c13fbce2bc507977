"""64-bit hashes, by which a model knows the images, groups and rows that it has seen.

Models store them, so none of these functions may change its results.
"""

import base64
import hashlib
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from .labels import plain_spelling

NO_HASHES = np.empty(0, "<i8")
_BLOCK_PIXELS = 1 << 18  # that are looked at together


def digest(content: bytes) -> int:
    """Hash some bytes to a signed 64-bit number."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def to_text(hashes: np.ndarray) -> str:
    """Spell 64-bit hashes as a model's file holds them: little-endian, in base64."""
    return base64.b64encode(hashes.astype("<i8").tobytes()).decode()


def from_text(text: str) -> np.ndarray:
    """Read back what `to_text` wrote, as signed numbers."""
    return np.frombuffer(base64.b64decode(text), "<i8")


def _as_bytes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row as bytes, and whether that loses nothing: it may hold 0–1, 0–255 or 0–65,535."""
    high = rows.max(1, keepdims=True)
    if rows.dtype == np.uint8:
        return rows * np.where(high <= 1, 255, 1).astype(np.uint8), np.ones(len(rows), bool)
    levels = rows * np.select([high <= 1, high <= 255], [255, 1], 1 / 257).astype(np.float32)
    nearest = levels.round().clip(0, 255)
    return nearest.astype(np.uint8), (abs(levels - nearest) <= 1e-6 * nearest).all(1)


def content_hashes(images: np.ndarray) -> np.ndarray:
    """Hash each image by its pixels, whatever type of number holds them.

    A grey image has the same hash in any number of equal channels.

    Args:
        images: (N, C, H, W), as uint8 or float32.

    Returns:
        (N,) int64.
    """
    size, plane = str(images.shape[2:]).encode(), images.shape[2] * images.shape[3]
    hashes, step = [], max(1, _BLOCK_PIXELS // (images.shape[1] * plane))
    for start in range(0, len(images), step):
        block = images[start : start + step]
        grey, rows = (block == block[:, :1]).all((1, 2, 3)), block.reshape(len(block), -1)
        for row, levels, exact, is_grey in zip(rows, *_as_bytes(rows), grey, strict=True):
            values = levels if exact else row
            hashes.append(digest(size + (values[:plane] if is_grey else values).tobytes()))
    return np.array(hashes, np.int64)


def group_hashes(groups: np.ndarray) -> np.ndarray:
    """Hash the names of groups, so that near-equal spellings in two files are one group.

    Args:
        groups: (N,) strings.

    Returns:
        (N,) int64.
    """
    names, inverse = np.unique(groups, return_inverse=True)
    hashes = [digest(f"group {plain_spelling(name)}".encode()) for name in names]
    return np.array(hashes, np.int64)[inverse]


def row_hashes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Hash each row of a table, to eleven digits, since parsers differ in the last ones.

    Args:
        x: (N, D) inputs.
        y: (N, T) targets.

    Returns:
        (N,) uint64.
    """
    hashes = np.zeros(len(x), np.uint64)
    for column in *x.T, *y.T:
        bits = np.add(column, 0.0, dtype=np.float64).view(np.uint64)  # −0 becomes 0
        hashes += ((bits + 0x8000) >> 16) + 0x9E3779B97F4A7C15
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            hashes = (hashes ^ (hashes >> shift)) * factor  # SplitMix64
    return hashes


@dataclass(frozen=True)
class SeenImages:
    """The hashes of the images and the groups that a model has met, by what they were used for.

    Attributes:
        trained: Those that it was trained on.
        validated: Those that were held out to choose and calibrate it.
        tested: Those that were held out for `evaluate`. The model has not seen them.
        files: The training pictures of a run of format 1, hashed as files.
        has_hashes: False if the run began in format 1, which did not hash pixels.
        has_splits: False if the record does not say which images were held out.
    """

    trained: np.ndarray = field(default_factory=NO_HASHES.copy)
    validated: np.ndarray = field(default_factory=NO_HASHES.copy)
    tested: np.ndarray = field(default_factory=NO_HASHES.copy)
    files: np.ndarray = field(default_factory=NO_HASHES.copy)
    has_hashes: bool = True
    has_splits: bool = False

    @property
    def used(self) -> np.ndarray:
        """The hashes of all that the model was trained or validated on."""
        return np.union1d(self.trained, self.validated)

    def adding(self, trained: np.ndarray, validated: np.ndarray, tested: np.ndarray) -> Self:
        """Add the hashes of one more run.

        Args:
            trained: What that run trains on.
            validated: What it validates on.
            tested: What it leaves for a test.

        Returns:
            A new record, in which each hash is listed once, under the earliest of those uses.
        """
        trained = np.union1d(self.trained, trained)
        validated = np.setdiff1d(np.union1d(self.validated, validated), trained)
        tested = np.setdiff1d(np.union1d(self.tested, tested), np.union1d(trained, validated))
        return type(self)(trained, validated, tested, self.files, has_splits=True)

    def description(self) -> dict[str, Any]:
        """Give the entries that stand for this record in a model's file."""
        return {
            "marks": to_text(self.used) if self.has_hashes else None,
            "trained_on": to_text(self.files),
            "aside": [to_text(self.validated), to_text(self.tested)] if self.has_splits else [],
        }

    @classmethod
    def described(cls, description: dict[str, Any]) -> Self:
        """Rebuild a record from the entries that `description` gave."""
        validated, tested = map(from_text, description["aside"] or ("", ""))
        return cls(
            np.setdiff1d(from_text(description["marks"] or ""), validated),
            validated,
            tested,
            from_text(description["trained_on"]),
            has_hashes=description["marks"] is not None,
            has_splits=bool(description["aside"]),
        )
