"""Folders of pictures: class folders, with or without the parts' folders above them."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError
from . import picture_lists, pictures
from .files import text_of
from .images import Images
from .parts import WORDS, Part, Parts, Reading
from .pixels import PixelSpec

_CLUTTER = "thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"


def is_picture(path: Path) -> bool:
    """Say whether a file's name ends as that of a picture does."""
    return path.suffix.lower() in pictures.SUFFIXES


def _entries(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and path.name.lower() not in _CLUTTER
    )


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield a folder's files at any depth, in order, without clutter and without run folders.

    Args:
        folder: The folder. Links in it are followed, but not round their loops.
        above: The real paths of the folders that it was reached through.
    """
    if (here := folder.resolve()) not in above and not (above and (folder / ".lock").exists()):
        for path in _entries(folder):
            yield from files_under(path, (*above, here)) if path.is_dir() else [path]


def _subfolders(folder: Path) -> list[Path]:
    """Those that hold pictures."""
    inside = (path for path in _entries(folder) if path.is_dir())
    return [path for path in inside if any(map(is_picture, files_under(path, (folder.resolve(),))))]


def _classes(folder: Path) -> set[str]:
    """The names of its subfolders, if most of its pictures lie in them."""
    paths = [path for path in files_under(folder) if is_picture(path)]
    inside = [text_of(path.parts[len(folder.parts)]) for path in paths if path.parent != folder]
    return set(inside) if 2 * len(inside) > len(paths) else set()


def _part_folders(folder: Path) -> dict[str, Path]:
    """train/ and test/, or names that differ by those words alone, as training_set/, test_set/.

    Beside other folders and without class folders, train/ is one class among them, as of vehicles.
    """
    folders = [path for path in _entries(folder) if path.is_dir()]
    by_rest: dict[str, dict[str, Path]] = {"": {}}
    for path in folders:
        for part, words in WORDS.items():
            rest, matches = re.subn("|".join(words[::-1]), "", path.name.lower(), count=1)
            if matches:
                by_rest.setdefault(rest, {}).setdefault(part, path)
    pairs = (named for named in by_rest.values() if "train" in named and len(named) > 1)
    named = by_rest[""] or next(pairs, {})
    if len(named) < len(folders) and not any(map(_classes, named.values())):
        return {}
    # An archive may have been unpacked into a folder of its own name.
    return {k: p / p.name if _entries(p) == [p / p.name] else p for k, p in named.items()}


def require_plain_classes(folder: Path) -> None:
    """Ask which are the classes, if a folder's subfolders all hold the same subfolders."""
    if _part_folders(folder) or len(tops := _subfolders(folder)) < 2:
        return
    shared = sorted(set.intersection(*({path.name for path in _subfolders(top)} for top in tops)))
    if len(shared) > 1:
        raise InputError(
            f"which are the classes in {folder}: {tops[0].name} and {tops[1].name}, or the "
            f"{shared[0]} and {shared[1]} inside each? Lay them out as train/CLASS and, if there "
            "is a test part, test/CLASS."
        )


def contents(folder: Path, labelled: bool, spec: PixelSpec | None) -> Images:
    """Read the pictures in and under a folder, with a note about any other files.

    Args:
        folder: The folder.
        labelled: Whether each picture's class is the subfolder that it lies in.
        spec: What a model takes, or None for the pictures' usual size and depth.

    Returns:
        The pictures, in the order of their paths.
    """
    files = list(files_under(folder))
    paths = [path for path in files if is_picture(path)]
    if labelled and (inside := [path for path in paths if path.parent != folder]):
        paths, classes = inside, [text_of(path.parts[len(folder.parts)]) for path in inside]
        data = picture_lists.read_with_folders(paths, classes, spec, str(folder))
    else:
        data = picture_lists.read(paths, spec, str(folder))
    if skipped := sorted(set(files) - set(paths)):
        data = data.noting(
            f"Skipped {len(skipped):,} of the files in {text_of(folder)}, such as "
            f"{text_of(skipped[0].name)}: they are no pictures, or lie outside the class folders"
        )
    return data


def _part(folder: Path, labelled: bool, notes: list[str]) -> Part:
    def read(spec: PixelSpec | None, _: Reading) -> Images:
        return contents(folder, labelled, spec).noting(*notes)

    def count() -> int:
        return sum(is_picture(path) and path.parent != folder for path in files_under(folder))

    return Part(read, functools.cache(count) if labelled else lambda: 0)


def has_pictures(folder: Path) -> bool:
    """Say whether there is any picture in or under a folder."""
    return any(map(is_picture, files_under(folder)))


def parts(folder: Path) -> Parts:
    """Find the parts in a folder of pictures, if it is one."""
    named = _part_folders(folder) or {"train": folder}
    present, known = {}, None
    if (train := named.get("train")) and has_pictures(train):
        used = [*named.values(), *(path.parent for path in named.values())]
        others = [] if train == folder else [p.name for p in _subfolders(folder) if p not in used]
        notes = [f"Using {text_of(train)}, and not {text_of(', '.join(others))}"] if others else []
        present["train"] = _part(train, True, notes)
        known = {text_of(path.name) for path in _subfolders(train)}
    for part in "validation", "test":
        if part in named and has_pictures(named[part]):
            classes = _classes(named[part])
            wrapped = len(classes) == 1 and known and not classes & known  # as in test/images/
            present[part] = _part(named[part], bool(classes) and not wrapped, [])
    return present


def everything(folder: Path, spec: PixelSpec) -> Images | None:
    """Read, without labels, a folder's test or validation part, or else all of its pictures."""
    named = _part_folders(folder)
    part = named.get("test") or named.get("validation") or folder
    data = contents(part, False, spec) if has_pictures(part) else None
    return data.noting(f"Using only {text_of(part)}") if data and part != folder else data
