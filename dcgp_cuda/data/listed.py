"""A list of picture files as images."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..errors import InputError
from . import depth, pictures
from .arrays import Shape
from .files import text_of
from .labels import as_labels
from .marks import marks_of
from .scale import ALL_BYTES, BYTE, PixelRange
from .streams import CHUNK, Form, Streamed

LONGEST_DEFAULT_SIDE = 128
_PICTURES_PER_WORKER = 500


class _Look(NamedTuple):
    shape: Shape
    white: float
    mark: int
    low: float  # as shares of white
    high: float


def _look(path: Path) -> _Look:
    with pictures.opened(path) as picture:
        white, image = depth.white_of(picture), pictures.as_stored(picture)
    mark = int(marks_of(image[None])[0])
    return _Look(image.shape, white, mark, float(image.min()) / white, float(image.max()) / white)


def _looks(paths: list[Path]) -> list[_Look] | InputError:
    try:
        return [_look(path) for path in paths]
    except InputError as error:
        return error  # if raised in a worker, it would arrive wrapped in a traceback


def _survey(paths: Any, workers: int) -> list[_Look]:
    """Decodes them all, so a corrupt picture stops a run now, and not hours into it."""
    options: dict[str, Any] = {"num_workers": workers, "generator": torch.Generator()}
    looks = []
    for group in DataLoader(paths, CHUNK, collate_fn=_looks, **options):
        if isinstance(group, InputError):
            raise group
        looks += group
    return looks


def _usual_form(looks: list[_Look]) -> Form:
    """Colour if any is, and the median size, shrunk if that is large."""
    shapes = np.array([look.shape for look in looks])
    size = np.median(shapes[:, 1:], 0)
    height, width = (size * min(1, LONGEST_DEFAULT_SIDE / size.max())).round().clip(1)
    white = pictures.common_white({look.white for look in looks})
    return Form((int(shapes[:, 0].max()), int(height), int(width)), white=white)


def are_paths(value: Any) -> bool:
    """Whether it is a list, an array or a column of them."""
    if isinstance(value, str) or not isinstance(value, Iterable) or not hasattr(value, "__len__"):
        return False
    return getattr(value, "ndim", 1) == 1 and isinstance(next(iter(value), 0), str | os.PathLike)


def of_files(
    files: Iterable[str | Path], form: Form | None, labels: Any = None, name: str = "the list"
) -> Streamed:
    paths = [Path(file) for file in files]
    workers = min(len(paths) // _PICTURES_PER_WORKER, torch.get_num_threads(), 8)
    looks = _survey(paths, workers) if form is None or labels is not None else []
    form, pixel_range = form or _usual_form(looks), ALL_BYTES
    if form.white != BYTE:
        white = form.white or 1
        low, high = min([0.0, *(k.low for k in looks)]), max([1.0, *(k.high for k in looks)])
        pixel_range = PixelRange(low * white, high * white, are_bytes=False)
    return Streamed(
        paths,
        np.arange(len(paths)),
        form,
        pixel_range,
        workers,
        **as_labels(labels, len(paths)),
        name=name,
        names=np.array([text_of(path) for path in paths]),
        marks=np.array([look.mark for look in looks]) if looks else None,
        white=form.white,
    )
