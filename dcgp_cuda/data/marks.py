"""Knows an image again by its pixels, whatever file, name or type of number it came in."""

import hashlib

import numpy as np

_BLOCK_PIXELS = 1 << 18  # that are looked at together


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def _as_bytes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row as bytes, and whether that is all it holds: as 0–1, 0–255 or 0–65,535."""
    high = rows.max(1, keepdims=True)
    if rows.dtype == np.uint8:
        return rows * np.where(high <= 1, 255, 1).astype(np.uint8), np.ones(len(rows), bool)
    levels = rows * np.select([high <= 1, high <= 255], [255, 1], 1 / 257).astype(np.float32)
    nearest = levels.round().clip(0, 255)
    return nearest.astype(np.uint8), (abs(levels - nearest) <= 1e-6 * nearest).all(1)


def marks_of(images: np.ndarray) -> np.ndarray:
    """(N,) 64-bit hashes of (N, C, H, W) images. Grey is grey in any number of channels."""
    size, plane = str(images.shape[2:]).encode(), images.shape[2] * images.shape[3]
    marks, step = [], max(1, _BLOCK_PIXELS // (images.shape[1] * plane))
    for start in range(0, len(images), step):
        block = images[start : start + step]
        grey, rows = (block == block[:, :1]).all((1, 2, 3)), block.reshape(len(block), -1)
        for row, levels, exact, is_grey in zip(rows, *_as_bytes(rows), grey, strict=True):
            values = levels if exact else row
            marks.append(digest(size + (values[:plane] if is_grey else values).tobytes()))
    return np.array(marks, np.int64)
