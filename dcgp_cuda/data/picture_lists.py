"""Reads a list of picture files."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import pictures
from .arrays import Shape
from .files import text_of
from .hashes import content_hashes
from .images import Images
from .pixels import CHUNK, LazyPixels, PixelSpec, in_threads
from .scale import ALL_BYTES, BYTE, PixelRange

MAX_DEFAULT_SIDE = 128


class _Facts(NamedTuple):
    shape: Shape
    white: float
    content_hash: int
    low: float  # these two are fractions of white
    high: float


def _facts_of(path: Path) -> _Facts:
    image, white = pictures.as_stored(path)
    low, high = float(image.min()) / white, float(image.max()) / white
    return _Facts(image.shape, white, int(content_hashes(image[None])[0]), low, high)


def _survey(paths: list[Path]) -> list[_Facts]:
    """Decodes them all, so that a corrupt picture stops a run now, and not hours into it."""
    chunks = (paths[start : start + CHUNK] for start in range(0, len(paths), CHUNK))
    surveyed = in_threads(lambda chunk: [_facts_of(path) for path in chunk], chunks)
    return [facts for chunk in surveyed for facts in chunk]


def _default_spec(survey: list[_Facts]) -> tuple[PixelSpec, tuple[int, int] | None]:
    """Colour if any is, and the median size. If that has to be shrunk, it is also returned."""
    shapes = np.array([facts.shape for facts in survey])
    size = np.median(shapes[:, 1:], 0)
    height, width = (size * min(1, MAX_DEFAULT_SIDE / size.max())).round().clip(1)
    white = pictures.common_white({facts.white for facts in survey})
    spec = PixelSpec((int(shapes[:, 0].max()), int(height), int(width)), white=white)
    return spec, (int(size[0]), int(size[1])) if size.max() > MAX_DEFAULT_SIDE else None


def are_paths(value: Any) -> bool:
    """Say whether this is a list, an array or a column of paths."""
    if isinstance(value, str) or not isinstance(value, Iterable) or not hasattr(value, "__len__"):
        return False
    return getattr(value, "ndim", 1) == 1 and isinstance(next(iter(value), 0), str | os.PathLike)


def read(
    files: Iterable[str | Path],
    spec: PixelSpec | None,
    name: str = "the list",
    hashed: bool = False,
) -> Images:
    """Make a data set without labels, whose pixels stay in their files.

    Args:
        files: The pictures' paths.
        spec: What a model takes, or None for the pictures' usual size and depth.
        name: What messages call the data.
        hashed: Whether to check and hash every picture now, as for training or scoring.

    Returns:
        The pictures, in the order given.
    """
    paths = [Path(file) for file in files]
    survey = _survey(paths) if spec is None or hashed else []
    spec, shrunk_from = (spec, None) if spec else _default_spec(survey)
    pixel_range = ALL_BYTES
    if spec.white != BYTE:
        white = spec.white or 1
        low = min([0.0, *(facts.low for facts in survey)])
        high = max([1.0, *(facts.high for facts in survey)])
        pixel_range = PixelRange(low * white, high * white, are_bytes=False)
    rows = np.arange(len(paths))
    return Images(
        LazyPixels(paths, rows, spec, pixel_range, are_files=True, shrunk_from=shrunk_from),
        name=name,
        names=np.array([text_of(path) for path in paths]),
        hashes=np.array([facts.content_hash for facts in survey]) if survey else None,
        white=spec.white,
    )


def read_with_folders(
    files: Iterable[str | Path], folders: Sequence[str], spec: PixelSpec | None, name: str
) -> Images:
    """Do as `read`, with the name of a folder as each picture's class."""
    return replace(read(files, spec, name, hashed=True), labels=np.array(folders), columns=(0,))
