"""A table that names picture files beside it, with columns of labels or values."""

import functools
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..errors import InputError
from . import csv_file, decimals, folders
from .files import reading, text_of
from .listed import of_files
from .parts import Part, Parts, Reading, part_named
from .streams import Form, Streamed

_TABLE = re.compile(r"[^.~].*\.((csv|tsv)(\.gz|\.xz)?|xlsx|xlsm)", re.IGNORECASE)
_NUMBER_LIKE = r"\W{0,2}\d[\d.,'’\s]*([eE][-+]?\d+)?\s*\S{0,4}"  # also with a unit, or thousands
_MISSING = r"(?i)|-|\?|#?n/?a|nan|null"
_NAMED = 5  # rows, in a message


def is_table(path: Path) -> bool:
    return bool(_TABLE.fullmatch(path.name)) and path.is_file()


def _steps(name: str) -> tuple[str, ...]:
    return PurePosixPath(text_of(name).casefold().replace("\\", "/")).parts


class _Pictures:
    """Those in and under a table's folder. For train.csv, those of train/ if there is one."""

    def __init__(self, table: Path) -> None:
        self.root, self.part = table.parent, part_named(table.name)

    @functools.cached_property
    def _by_name(self) -> dict[str, list[tuple[tuple[str, ...], Path]]]:
        own = [p for p in self.root.iterdir() if p.is_dir() and part_named(p.name) == self.part]
        found = defaultdict(list)
        for folder in own if own and self.part else [self.root]:
            for path in filter(folders.is_picture, folders.files_under(folder)):
                for form in path, path.with_suffix(""):
                    steps = _steps(str(form.relative_to(self.root)))
                    found[steps[-1]].append((steps, path))
        return found

    def called(self, name: str) -> list[Path]:
        """The name may lack its folders or its ending, or have those of another machine."""
        if folders.is_picture(path := self.root / name) and path.is_file():
            return [path]
        steps = _steps(name) or ("",)
        fits = self._by_name.get(steps[-1], [])
        return [path for own, path in fits if own[-len(steps) :] == steps[-len(own) :]]


def _refuse(lines: Any, fault: str) -> None:
    """`lines` is a column of those that have it."""
    if len(lines):
        shown = ", ".join(f"{text!r} in line {line}" for line, text in lines[:_NAMED].items())
        more = f" and {len(lines) - _NAMED:,} more" * (len(lines) > _NAMED)
        raise InputError(fault.format(shown + more))


def _column_of_files(cells: Any, taken: list[int], pictures: _Pictures) -> int:
    """The one whose cells end as pictures do, or else are the names of some."""
    others = [i for i in range(cells.shape[1]) if i not in taken]

    def mostly(test: Any, place: int) -> bool:
        some = cells.iloc[:200, place]
        return 2 * sum(bool(test(name)) for name in set(some)) > len(set(some) - {""}) > 0

    found = [i for i in others if mostly(lambda name: folders.is_picture(Path(name)), i)]
    unique = [i for i in others if cells.columns[i] and 2 * cells.iloc[:, i].nunique() > len(cells)]
    found = found or [i for i in unique if mostly(pictures.called, i)]
    if len(found) == 1:
        return found[0]
    if found:
        names = " or ".join(repr(cells.columns[i]) for i in found)
        raise InputError(f"which column names the pictures: {names}? Give it as --files COLUMN.")
    raise InputError(
        f"none of its columns names pictures in or under {pictures.root}. For a table of numbers "
        "alone, use `dcgp regress`."
    )


def _paths(names: Any, pictures: _Pictures, once: bool) -> list[Path]:
    found = names.map(pictures.called)
    _refuse(names[found.map(len) == 0], "there is no picture in or under its folder for {}")
    _refuse(names[found.map(len) > 1], "several pictures fit {}. Give their folders and endings.")
    paths = found.str[0]
    if once:
        _refuse(names[paths.duplicated(keep=False)], "it repeats {}. Give each picture one row.")
    return paths.tolist()


def _labels(cells: Any, separator: str, numeric: bool | None) -> Any:
    """One column that is mostly text has classes. All else must be numbers."""
    column = cells.iloc[:, 0]
    if cells.shape[1] == 1 and not numeric:
        _refuse(column[column.str.fullmatch(_MISSING)], "it has no label: {}. Drop such rows.")
        if numeric is None:
            are_numbers = column.str.fullmatch(_NUMBER_LIKE).mean() > 0.5
        else:
            are_numbers = column.str.fullmatch(r"-?\d+([.,]0+)?").all()
        if not are_numbers:
            return column.map(text_of)
    hint = " For classes, give --likelihood softmax." * (cells.shape[1] == 1 and not numeric)
    values, marks = (
        decimals.numbers(cells, f"Mend or drop such rows.{hint}"),
        decimals.Marks(separator),
    )
    marks.observe(cells)
    marks.check()
    return type(cells)(values, columns=cells.columns)


def _targets(cells: Any, taken: list[int]) -> list[int]:
    others = [i for i, name in enumerate(cells.columns) if name and i not in taken]
    if len(others) != 1:
        names = ", ".join(cells.columns[others]) or "it has no others"
        raise InputError(f"give --target COLUMN for each column to predict: {names}")
    return others


def read(path: Path, how: Reading, labelled: bool, form: Form | None) -> Streamed:
    given: dict[str, Any] = {"files": [how.files], "group": [how.group], "target": how.target}
    wanted = {use: [*filter(None, given[use])] for use in (given if labelled else ["files"])}
    header = csv_file.Header.find(path, [name for names in wanted.values() for name in names])
    cells, pictures, labels, groups = header.cells(), _Pictures(path), None, None
    with reading(path):
        if any(folders.is_picture(Path(name)) for name in header.names):
            raise InputError(f"line {header.line} names a picture, and must name the columns")
        places = {use: csv_file.places(names, header.names) for use, names in wanted.items()}
        if len(set(target := places.get("target", []))) < len(target):
            raise InputError(f"a column is named twice among {', '.join(how.target)}")
        files = places["files"] or [_column_of_files(cells, target, pictures)]
        paths = _paths(names := cells.iloc[:, files[0]], pictures, once=labelled)
        if labelled:
            target = target or _targets(cells, files + places["group"])
            labels = _labels(cells.iloc[:, target], header.separator, how.numeric)
        for place in places.get("group", []):
            column = cells.iloc[:, place]
            _refuse(column[column.str.fullmatch(_MISSING)], "it has no group: {}")
            groups = column.to_numpy(str)
    found = replace(
        of_files(paths, form, labels, str(path)), names=names.to_numpy(str), groups=groups
    )
    if labelled and not found.numeric and len(found.columns) > 1:  # the rows are one-hot
        found = replace(found, labels=np.array(found.columns)[found.classes()])
    return found


def _count(path: Path, how: Reading) -> int:
    """A test table may lack the targets."""
    header = csv_file.Header.find(path, [])
    has_all = {*map(csv_file.key, how.target)} <= {*map(csv_file.key, header.names)}
    return len(header.cells()) * has_all


def _holds_predictions(path: Path) -> bool:
    return csv_file.Header.find(path, []).names[-2:] == ["novelty", "unfamiliar"]


def parts(source: Path, how: Reading) -> Parts:
    """Of a table; or, given targets, of a folder with one, or with train.csv, test.csv, …"""
    if is_table(source):
        return {"train": Part(functools.partial(read, source, how, True), lambda: 1)}
    inside = sorted(filter(is_table, source.iterdir())) if how.target and source.is_dir() else []
    tables: dict[str, Path] = {}
    inside = [path for path in inside if not _holds_predictions(path)]
    for path in [path for path in inside if part_named(path.name)] or inside:
        if (other := tables.setdefault(part_named(path.name) or "train", path)) != path:
            raise InputError(f"{source} has both {other.name} and {path.name}. Give one as DATA.")
    return {
        part: Part(
            functools.partial(read, path, how, True),
            functools.partial(_count, path, how) if part != "train" else lambda: 1,
        )
        for part, path in tables.items()
    }
