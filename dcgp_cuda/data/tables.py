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
from .hashes import row_hashes
from .labels import as_array
from .parts import several

# The names of columns that count the rows
COUNTER = re.compile(
    r"unnamed: ?\d+|level_0|#|n°|n[or]\.?|id|idx|index|row(names)?|obs|.*[ _.]id|"
    r"(row|record|sample|case|serial|s|sl|sr)[ _.]*(id|n[or]\.?|num|number|index)"
)
_MAX_LISTED = 30  # names in a summary


def _is_frame(values: Any) -> bool:
    return hasattr(values, "columns")


def as_rows(values: Any, what: str, names: Sequence[str] | None = None) -> np.ndarray:
    """Turn an array, a tensor or a DataFrame into rows of finite numbers.

    Args:
        values: (N,) or (N, columns).
        what: What errors call it, such as "x".
        names: The columns that it must have. A DataFrame's are matched to them by name.

    Returns:
        (N, columns) float64.
    """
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
    """Name `count` columns: as a DataFrame does, or else as x, or x1, x2, … for the stem x."""
    if _is_frame(values):
        return tuple(map(str, values.columns))
    return (stem,) if count == 1 else tuple(f"{stem}{i}" for i in range(1, count + 1))


def _counts_rows(name: str, values: np.ndarray) -> bool:
    """Named like it, with distinct whole numbers that rise or, after a shuffle, lie close."""
    if len(values) < 3 or not COUNTER.fullmatch(csv_file.key(name)) or (values % 1).any():
        return False
    gaps = np.diff(np.sort(values))
    return bool(gaps.all() and (np.median(gaps) <= 4 or (np.diff(values) > 0).all()))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more


@dataclass(frozen=True)
class Table:
    """The rows of a regression. Make one with `Table.of` or `Table.read`.

    `len` counts the rows, and indexing with a slice, an array of rows or a mask selects some.

    Attributes:
        x: (N, D) inputs, in float64.
        y: (N, T) targets, in float64.
        inputs: The names of the inputs.
        targets: The names of the targets.
        sides: How many of the last targets belong to a side node.
        notes: What was left out in reading, for the user to hear.
        unnamed: "x" and "y", if they came as arrays, whose columns go by their order.
    """

    unit = "rows"
    x: np.ndarray
    y: np.ndarray
    inputs: tuple[str, ...]
    targets: tuple[str, ...]
    sides: int = 0
    notes: tuple[str, ...] = ()
    unnamed: tuple[str, ...] = ()

    @classmethod
    def of(cls, x: Any, y: Any, side: Any = None, *, keep: str | Sequence[str] = ()) -> Self:
        """Make a table from arrays, tensors or DataFrames.

        Args:
            x: (N,) or (N, D) inputs. Columns that count the rows are left out, with a note.
            y: (N,) or (N, T) targets.
            side: (N,) or (N, S) targets of a side node.
            keep: The inputs to use although they count the rows.

        Returns:
            The table.
        """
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
        """Read a table from a CSV file or a workbook.

        Args:
            path: The file.
            target: The column or columns to predict.
            side: The columns that a side node predicts.
            ignore: The columns to leave out.
            keep: The columns to use although they count the rows.
            inputs: The input columns. By default, all others but those that count the rows.

        Returns:
            The table.
        """
        side, ignore = several(side), several(ignore)
        targets, named = [*several(target), *side], inputs is not None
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
        kept = csv_file.places(several(keep), self.inputs)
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
        """The names of the targets, without those of a side node."""
        return self.targets[: len(self.targets) - self.sides]

    def summary(self) -> list[str]:
        """Describe the inputs, the targets and the number of rows, in a line each."""
        lines = [f"Inputs: {_listed(self.inputs)}", f"Targets: {_listed(self.main_targets)}"]
        side = [f"Side targets: {_listed(self.targets[-self.sides :])}"] if self.sides else []
        return [*lines, *side, f"Rows: {len(self):,}"]

    def columns(self, what: str, names: Sequence[str]) -> np.ndarray:
        """Select a model's inputs or targets: by name or, if none of them is here, in order.

        Args:
            what: "x" or "y".
            names: The model's names for them.

        Returns:
            (N, len(names)).
        """
        values, own = (self.x, self.inputs) if what == "x" else (self.y, self.targets)
        if what in self.unnamed or {*map(csv_file.key, own)}.isdisjoint(map(csv_file.key, names)):
            return as_rows(values if what == "x" else values[:, : len(names)], what, names)
        return values[:, csv_file.places(names, own)]

    def hashes(self) -> np.ndarray:
        """Give (N,) uint64 hashes, which are equal for rows with equal inputs and main targets."""
        return row_hashes(self.x, self.y[:, : len(self.main_targets)])

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        x, y = (np.ascontiguousarray(part[rows]) for part in (self.x, self.y))
        return replace(self, x=x, y=y)

    def sample(self, most: int, seed: int) -> Self:
        """Draw at most `most` rows at random, with this seed."""
        return self[np.random.default_rng(seed).permutation(len(self))[:most]]

    def hold_out(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """Split off a fraction of the distinct rows. A row's duplicates go where it goes.

        Args:
            fraction: The fraction to hold out.
            seed: The seed of the choice.

        Returns:
            The rest, and the rows held out.
        """
        _, firsts, group = np.unique(self.hashes(), return_index=True, return_inverse=True)
        count = math.ceil(fraction * len(firsts))
        if count == len(firsts):
            raise InputError(
                f"holding out {fraction} of {len(firsts)} distinct rows leaves none to train on"
            )
        order = np.random.default_rng(seed).permutation(len(self))
        held = np.isin(firsts, order[np.isin(order, firsts)][:count])[group]
        return self[~held], self[held]

    def fingerprint(self) -> str:
        """Give the shapes and a checksum, by which a resumed run knows its training data."""
        checksum = zlib.crc32(self.y.ravel().data, zlib.crc32(self.x.ravel().data))
        return f"{self.x.shape} {self.y.shape} {self.sides} {checksum:08x}"
