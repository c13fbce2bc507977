"""Rows of numbers under named columns."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..errors import InputError
from . import csv_file
from .arrays import as_array


def _is_frame(values: Any) -> bool:
    return hasattr(values, "columns")


def as_rows(values: Any, what: str, names: Sequence[str] | None = None) -> np.ndarray:
    """(N, columns) in float64. Given `names`, a DataFrame's columns are matched to them."""
    if _is_frame(values) and names:
        values = values.iloc[:, csv_file.places(names, [*map(str, values.columns)])]
    for name, dtype in values.dtypes.items() if _is_frame(values) else ():
        if dtype.kind not in "buif":
            raise InputError(f"{what} must hold numbers alone; its column {name!r} is {dtype}")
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
        name = (names or _names_of(values, what, array.shape[1]))[column]
        raise InputError(f"{what} has {array[row, column]} in row {row}, column {name!r}")
    return array


def _names_of(values: Any, stem: str, count: int) -> tuple[str, ...]:
    if _is_frame(values):
        return tuple(map(str, values.columns))
    return (stem,) if count == 1 else tuple(f"{stem}{i}" for i in range(1, count + 1))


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

    @classmethod
    def of(cls, x: Any, y: Any, side: Any = None) -> Self:
        """From arrays, tensors or DataFrames."""
        given = {"x": x, "y": y} | ({} if side is None else {"side": side})
        arrays = {what: as_rows(values, what) for what, values in given.items()}
        counts = {what: len(array) for what, array in arrays.items()}
        if len(set(counts.values())) > 1 or not counts["x"]:
            raise InputError(f"expected one number of rows, and at least one; found {counts}")
        names = [_names_of(given[what], what, array.shape[1]) for what, array in arrays.items()]
        inputs, *targets = arrays.values()
        return cls(
            inputs, np.hstack(targets), names[0], sum(names[1:], ()), sum(map(len, names[2:]))
        )

    @classmethod
    def read(
        cls,
        path: str | Path,
        target: str | Sequence[str],
        *,
        side: Sequence[str] = (),
        ignore: Sequence[str] = (),
        inputs: Sequence[str] | None = None,
    ) -> Self:
        """From a CSV file. Unless `inputs` are named, they are all of its other columns."""
        targets = [*([target] if isinstance(target, str) else target), *side]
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
        return cls(x, y, tuple(inputs), names, len(side), notes)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        x, y = (np.ascontiguousarray(part[rows]) for part in (self.x, self.y))
        return replace(self, x=x, y=y)

    def sample(self, most: int, seed: int) -> Self:
        return self[np.random.default_rng(seed).permutation(len(self))[:most]]

    def hold_out(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """The rest, and a seeded share."""
        count = math.ceil(fraction * len(self))
        if count == len(self):
            raise InputError(f"holding out {fraction} of {len(self)} rows leaves none to train on")
        rows = np.random.default_rng(seed).permutation(len(self))
        return self[np.sort(rows[count:])], self[np.sort(rows[:count])]

    def fingerprint(self) -> str:
        checksum = zlib.crc32(self.y.tobytes(), zlib.crc32(self.x.tobytes()))
        return f"{self.x.shape} {self.y.shape} {self.sides} {checksum:08x}"
