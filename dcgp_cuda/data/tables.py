"""Rows of numbers under named columns."""

import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..errors import InputError
from . import csv_file
from .arrays import as_array

_COUNTER = re.compile(
    r"unnamed: ?\d+|level_0|#|n°|n[or]\.?|id|idx|index|row(names)?|obs|.*[ _.]id|"
    r"(row|record|sample|case|serial|s|sl|sr)[ _.]*(id|n[or]\.?|num|number|index)"
)
_LISTED = 30  # names in a summary


def _is_frame(values: Any) -> bool:
    return hasattr(values, "columns")


def as_rows(values: Any, what: str, names: Sequence[str] | None = None) -> np.ndarray:
    """(N, columns) in float64. Given `names`, a DataFrame's columns are matched to them."""
    if _is_frame(values) and names:
        values = values.iloc[:, csv_file.places(names, [*map(str, values.columns)])]
    dtypes = values.dtypes.items() if _is_frame(values) else ()
    if others := [f"column {name!r} is {t}" for name, t in dtypes if t.kind not in "buif"]:
        raise InputError(f"{what} must hold numbers alone; its {', '.join(others)}")
    try:
        array = as_array(values).astype(np.float64, order="C")
    except (ValueError, TypeError) as error:
        raise InputError(f"{what} must hold numbers alone: {error}") from error
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or not array.shape[1] or (names and array.shape[1] != len(names)):
        columns = len(names) if names else "columns"
        raise InputError(f"{what} must have shape (rows, {columns}); found {np.shape(values)}")
    if not (finite := np.isfinite(array)).all():
        row, column = np.argwhere(~finite)[0]
        name = (names or names_of(values, what, array.shape[1]))[column]
        raise InputError(f"{what} has {array[row, column]} in row {row}, column {name!r}")
    return array


def names_of(values: Any, stem: str, count: int) -> tuple[str, ...]:
    if _is_frame(values):
        return tuple(map(str, values.columns))
    return (stem,) if count == 1 else tuple(f"{stem}{i}" for i in range(1, count + 1))


def row_marks(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row, to eleven digits: parsers differ in the last. Files store it."""
    marks = np.zeros(len(x), np.uint64)
    for column in *x.T, *y.T:
        bits = np.add(column, 0.0, dtype=np.float64).view(np.uint64)  # −0 becomes 0
        marks += ((bits + 0x8000) >> 16) + 0x9E3779B97F4A7C15
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            marks = (marks ^ (marks >> shift)) * factor  # SplitMix64
    return marks


def _counts_rows(name: str, values: np.ndarray) -> bool:
    """Named like it, with distinct whole numbers that rise or, after a shuffle, lie close."""
    if len(values) < 3 or not _COUNTER.fullmatch(csv_file.key(name)) or (values % 1).any():
        return False
    gaps = np.diff(np.sort(values))
    return bool(gaps.all() and (np.median(gaps) <= 4 or (np.diff(values) > 0).all()))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


def _several(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else [*names]


@dataclass(frozen=True)
class Table:
    """(N, D) inputs and (N, T) targets. The last `sides` targets belong to a side node."""

    unit = "rows"
    x: np.ndarray
    y: np.ndarray
    inputs: tuple[str, ...]
    targets: tuple[str, ...]
    sides: int = 0
    notes: tuple[str, ...] = ()
    unnamed: tuple[str, ...] = ()  # "x" and "y", if they came as arrays

    @classmethod
    def of(cls, x: Any, y: Any, side: Any = None, *, keep: str | Sequence[str] = ()) -> Self:
        """From arrays, tensors or DataFrames. `keep` has inputs to use though they count rows."""
        given = {"x": x, "y": y} | ({} if side is None else {"side": side})
        arrays = {what: as_rows(values, what) for what, values in given.items()}
        counts = {what: len(array) for what, array in arrays.items()}
        if len(set(counts.values())) > 1 or not counts["x"]:
            raise InputError(f"expected one number of rows, and at least one; found {counts}")
        names = [names_of(given[what], what, array.shape[1]) for what, array in arrays.items()]
        inputs, *targets = arrays.values()
        table = cls(
            inputs,
            np.hstack(targets),
            names[0],
            sum(names[1:], ()),
            sum(map(len, names[2:])),
            unnamed=tuple(what for what in "xy" if not _is_frame(given[what])),
        )
        return table._without_counters(keep)

    @classmethod
    def read(
        cls,
        path: str | Path,
        target: str | Sequence[str],
        *,
        side: str | Sequence[str] = (),
        ignore: str | Sequence[str] = (),
        keep: str | Sequence[str] = (),
        inputs: Sequence[str] | None = None,
    ) -> Self:
        """From a CSV file or a workbook.

        Unless `inputs` are named, they are all other columns but those that count the rows, of
        which `keep` has those to use all the same.
        """
        side, ignore = _several(side), _several(ignore)
        targets, named = [*_several(target), *side], inputs is not None
        header = csv_file.Header.find(Path(path), [*targets, *ignore, *(inputs or ())])
        taken = csv_file.places([*targets, *ignore], header.names)
        if len(set(taken)) < len(taken):
            raise InputError(f"a column is named twice among {', '.join([*targets, *ignore])}")
        notes: tuple[str, ...] = ()
        if inputs is None:
            inputs = [name for i, name in enumerate(header.names) if name and i not in taken]
            if not inputs:
                raise InputError(f"{path} has no column left to predict {targets[0]!r} from")
            if "" in header.names[: header.width]:
                notes = (f"Left out the columns of {path} that have no name",)
        x, y = map(np.ascontiguousarray, np.hsplit(header.read([*inputs, *targets]), [len(inputs)]))
        names = tuple(header.names[i] for i in taken[: len(targets)])
        table = cls(x, y, tuple(inputs), names, len(side), notes)
        return table if named else table._without_counters(keep)

    def _without_counters(self, keep: str | Sequence[str]) -> Self:
        """In a sorted table a row's number tells its target, and says nothing of a new row."""
        kept = csv_file.places(_several(keep), self.inputs)
        columns = enumerate(zip(self.inputs, self.x.T, strict=True))
        counters = [i for i, column in columns if i not in kept and _counts_rows(*column)]
        if len(counters) in (0, len(self.inputs)):  # alone, it is the axis of a series
            return self
        notes = [
            f"Left out the column {name!r}, which counts the rows. To use it, pass "
            f"--keep {name!r}, or keep={name!r} in Python."
            for name in (self.inputs[i] for i in counters)
        ]
        inputs = tuple(name for i, name in enumerate(self.inputs) if i not in counters)
        x = np.ascontiguousarray(np.delete(self.x, counters, 1))
        return replace(self, x=x, inputs=inputs, notes=(*self.notes, *notes))

    @property
    def main_targets(self) -> tuple[str, ...]:
        return self.targets[: len(self.targets) - self.sides]

    def summary(self) -> list[str]:
        """What was understood of the table."""
        lines = [f"Inputs: {_listed(self.inputs)}", f"Targets: {_listed(self.main_targets)}"]
        side = [f"Side targets: {_listed(self.targets[-self.sides :])}"] if self.sides else []
        return [*lines, *side, f"Rows: {len(self):,}"]

    def columns(self, what: str, names: Sequence[str]) -> np.ndarray:
        """Of "x" or "y": by name, or in their own order if it has none of these names."""
        values, own = (self.x, self.inputs) if what == "x" else (self.y, self.targets)
        if what in self.unnamed or {*map(csv_file.key, own)}.isdisjoint(map(csv_file.key, names)):
            return as_rows(values if what == "x" else values[:, : len(names)], what, names)
        return values[:, csv_file.places(names, own)]

    def marks(self) -> np.ndarray:
        """Equal for rows with equal inputs and main targets."""
        return row_marks(self.x, self.y[:, : len(self.main_targets)])

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        x, y = (np.ascontiguousarray(part[rows]) for part in (self.x, self.y))
        return replace(self, x=x, y=y)

    def sample(self, most: int, seed: int) -> Self:
        return self[np.random.default_rng(seed).permutation(len(self))[:most]]

    def hold_out(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """The rest, and a seeded share. A row's duplicates go where its first copy goes."""
        _, firsts, group = np.unique(self.marks(), return_index=True, return_inverse=True)
        count = math.ceil(fraction * len(firsts))
        if count == len(firsts):
            raise InputError(
                f"holding out {fraction} of {len(firsts)} distinct rows leaves none to train on"
            )
        order = np.random.default_rng(seed).permutation(len(self))
        held = np.isin(firsts, order[np.isin(order, firsts)][:count])[group]
        return self[~held], self[held]

    def fingerprint(self) -> str:
        checksum = zlib.crc32(self.y.ravel().data, zlib.crc32(self.x.ravel().data))
        return f"{self.x.shape} {self.y.shape} {self.sides} {checksum:08x}"
