"""Folders of pictures: class folders, with or without train/ and test/ above them."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ..errors import InputError
from . import pictures
from .arrays import Shape
from .scale import ALL_BYTES
from .streams import Form, Streamed

HELD_OUT = 0.2
LONGEST_DEFAULT_SIDE = 128
_PARTS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
_CLUTTER = "thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"
_PICTURES_PER_WORKER = 500


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in pictures.SUFFIXES


def _entries(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and path.name.lower() not in _CLUTTER
    )


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """At any depth, through links but not round their loops, and not into a run folder."""
    if (here := folder.resolve()) not in above and not (above and (folder / ".lock").exists()):
        for path in _entries(folder):
            yield from _files(path, (*above, here)) if path.is_dir() else [path]


def _text(path: str | Path) -> str:
    """One spelling of a name, whichever system wrote it."""
    return unicodedata.normalize("NFC", os.fsencode(path).decode(errors="backslashreplace"))


def _has_classes(folder: Path) -> bool:
    """Whether most of its pictures lie in folders of their own."""
    inside = [path.parent != folder for path in _files(folder) if is_picture(path)]
    return 2 * sum(inside) > len(inside)


def _parts(folder: Path) -> dict[str, Path]:
    """Where no part has class folders, train/ is one class among others, as of vehicles."""
    named = {path.name.lower(): path for path in _entries(folder) if path.is_dir()}
    parts = {
        part: named[name] for part, names in _PARTS.items() for name in names[::-1] if name in named
    }
    only_parts = named.keys() <= {*_PARTS["train"], *_PARTS["test"]}
    return parts if only_parts or any(map(_has_classes, parts.values())) else {}


def _mark(path: Path) -> int:
    """Knows a picture again by its name, length and first bytes, wherever it is moved."""
    with path.open("rb") as file:
        content = f"{_text(path.name)}/{path.stat().st_size}/".encode() + file.read(1 << 16)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def _usual_shape(shapes: np.ndarray) -> Shape:
    """Colour if any is, and the median size, shrunk if that is large."""
    size = np.median(shapes[:, 1:], 0)
    height, width = (size * min(1, LONGEST_DEFAULT_SIDE / size.max())).round().clip(1)
    return int(shapes[:, 0].max()), int(height), int(width)


def of_files(paths: list[Path], name: str, shape: Shape | None) -> Streamed:
    shapes, marks = [], []
    for path in paths:
        with pictures.opened(path) as picture:
            shapes.append(pictures.shape_of(picture))
            marks.append(_mark(path))
    return Streamed(
        paths,
        np.arange(len(paths)),
        Form(shape or _usual_shape(np.array(shapes))),
        ALL_BYTES,
        labels=None,
        name=name,
        names=np.array([_text(path) for path in paths]),
        marks=np.array(marks),
        workers=min(len(paths) // _PICTURES_PER_WORKER, torch.get_num_threads(), 8),
    )


def _contents(folder: Path, shape: Shape | None, labelled: bool) -> Streamed | None:
    """With `labelled`, a picture's label is the folder under `folder` that it lies in."""
    files = list(_files(folder))
    paths = [path for path in files if is_picture(path)]
    if labelled := labelled and any(path.parent != folder for path in paths):
        paths = [path for path in paths if path.parent != folder]
    if not paths:
        return None
    found = of_files(paths, str(folder), shape)
    if labelled:
        found = replace(found, labels=np.array([_text(p.parts[len(folder.parts)]) for p in paths]))
    if skipped := sorted(set(files) - set(paths)):
        found = found.noting(
            f"Skipped {len(skipped):,} of the files in {_text(folder)}, such as "
            f"{_text(skipped[0].name)}: they are no pictures, or lie outside the class folders"
        )
    return found


def everything(folder: Path, shape: Shape | None) -> Streamed | None:
    """The pictures of the test part or else all of them, without labels."""
    part = _parts(folder).get("test", folder)
    found = _contents(part, shape, labelled=False)
    return found.noting(f"Using only {_text(part)}") if found and part != folder else found


def training_part(folder: Path) -> Streamed | None:
    parts = _parts(folder)
    if parts.keys() == {"test"}:
        raise InputError(f"{folder} has {parts['test'].name}/, but no train/ beside it")
    found = _contents(parts.get("train", folder), None, labelled=True)
    if found is None or found.labels is None:
        return found
    others = [
        path.name for path in _entries(folder) if path.is_dir() and path not in parts.values()
    ]
    if parts and others:
        found = found.noting(
            f"Training on {_text(parts['train'])}, not on {_text(', '.join(others))}"
        )
    if _labelled_test(parts):
        return found
    rest, held = found.hold_out(HELD_OUT, seed=0)
    return rest.noting(
        f"{_text(folder)} has no test part, so {len(held):,} of its {len(found):,} pictures "
        "are held out for evaluating"
    )


def _labelled_test(parts: dict[str, Path]) -> Path | None:
    return parts["test"] if "test" in parts and _has_classes(parts["test"]) else None


def test_part(folder: Path, shape: Shape | None, trained_on: np.ndarray | None) -> Streamed | None:
    """Without a test part: what is not in `trained_on`, or else what `training_part` holds out."""
    parts = _parts(folder)
    if test := _labelled_test(parts):
        return _contents(test, shape, labelled=True)
    found = _contents(parts.get("train", folder), shape, labelled=True)
    if found is None or found.labels is None:
        return found
    if trained_on is None:
        return found.hold_out(HELD_OUT, seed=0)[1]
    assert found.marks is not None
    unseen = found[np.flatnonzero(~np.isin(found.marks, trained_on))]
    if not len(unseen):
        raise InputError(f"the model was trained on every picture in {folder}")
    if len(unseen) == len(found):
        return found
    return unseen.noting(
        f"Using the {len(unseen):,} of {len(found):,} pictures that were held out from training"
    )
