"""Named columns of numbers from a CSV file, as people and spreadsheets save it."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TextIO

import numpy as np

from ..errors import InputError
from .files import reading

_SEPARATORS = ",;\t|"
_HEAD_LINES, _LONGEST_LINE = 100, 1 << 22  # where the header is looked for
_CHUNK_CELLS = 500_000
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


@contextmanager
def _text(path: Path) -> Iterator[TextIO]:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        try:
            yield file
        except UnicodeDecodeError:
            raise InputError("it is not UTF-8 text. Save it as CSV UTF-8.") from None


def _matches(name: str, columns: Sequence[str]) -> list[int]:
    """Letter case counts only where it tells two columns apart."""
    exact = [i for i, column in enumerate(columns) if column == name]
    return exact or [
        i for i, column in enumerate(columns) if column.lower() == name.strip().lower()
    ]


def places(names: Sequence[str], columns: Sequence[str]) -> list[int]:
    found = [_matches(name, columns) for name in names]
    for name, each in zip(names, found, strict=True):
        if len(each) != 1:
            problem = "more than one column" if each else "no column"
            shown = ", ".join(columns[:30]) + ", …" * (len(columns) > 30)
            raise InputError(f"there is {problem} named {name!r}; the columns are {shown}")
    return [each[0] for each in found]


@dataclass(frozen=True)
class Header:
    path: Path
    names: list[str]
    line: int  # from 1
    separator: str

    @classmethod
    def find(cls, path: Path, wanted: Sequence[str]) -> Self:
        """The line, and the separator, that show the most of the wanted columns."""
        with _text(path) as file:
            lines = itertools.islice(iter(lambda: file.readline(_LONGEST_LINE), ""), _HEAD_LINES)
            candidates = [
                cls(path, [cell.strip() for cell in _cells(text, separator)], number, separator)
                for number, text in enumerate(lines, 1)
                for separator in _SEPARATORS
            ]
            if not any(any(each.names) for each in candidates):
                raise InputError("it is empty")
            keys = {name.strip().lower() for name in wanted}

            def merit(header: Header) -> tuple[int, int]:
                words = [name.lower() for name in header.names if name]
                if found := len(keys.intersection(words)):
                    return found, len(words)
                return 0, sum(not re.fullmatch(r"[-+.,;|\de\s]+", word) for word in words)

            best = max(candidates, key=merit)
            places(wanted, best.names)
        return best

    @property
    def width(self) -> int:
        """Up to the last column that has a name."""
        return max(place for place, name in enumerate(self.names, 1) if name)

    def read(self, wanted: Sequence[str]) -> np.ndarray:
        """Those columns as (N, len(wanted)) in float64. Only wholly empty rows are passed over."""
        import pandas  # slow to import

        parts, marks = [], _DecimalMarks(self.separator)
        with _text(self.path) as file:
            columns = places(wanted, self.names)
            for _ in range(self.line - 1):
                file.readline()
            for chunk in pandas.read_csv(
                file,
                sep=self.separator,
                names=range(
                    len(self.names) + 1
                ),  # one to spare, which shows a row that is too long
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                chunksize=max(1, _CHUNK_CELLS // self.width),
            ):
                chunk = chunk.set_axis(chunk.index + self.line).drop(self.line, errors="ignore")
                if (long := (chunk.iloc[:, self.width :] != "").any(axis=1)).any():
                    raise InputError(
                        f"line {long.idxmax()} has more cells than the header's {self.width}"
                    )
                filled = chunk[(chunk != "").any(axis=1)]
                numbers = [marks.numbers(filled[i], self.names[i]) for i in columns]
                parts.append((np.column_stack(numbers), filled.index))
            marks.check()
            values, lines = (np.concatenate(each) for each in zip(*parts, strict=True))
            if not len(values):
                raise InputError("it has no rows under its header")
            if self.width == 1 and (gaps := np.flatnonzero(np.diff(lines) > 1)).size:
                raise InputError(f"line {lines[gaps[0]] + 1} has no value for {self.names[0]!r}")
        return values


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # a wide line, under the wrong separator, is one oversized cell
        return []


class _DecimalMarks:
    """Reads numbers with a decimal point or comma, and refuses where that would be a guess."""

    def __init__(self, separator: str) -> None:
        self.unusual = "." if separator == ";" else ","
        self.first: dict[str, str] = {}  # where each mark was first seen
        self.certain = False  # that the unusual mark does not group thousands

    def numbers(self, cells: Any, column: str) -> np.ndarray:
        texts = cells.tolist()
        joined = "".join(texts)
        for mark in set(".,") & set(joined) - self.first.keys():
            line, text = next((line, text) for line, text in cells.items() if mark in text)
            self.first[mark] = f"line {line} has {text!r} in the column {column!r}"
        if self.unusual in joined and not self.certain:
            marked = (text.strip() for text in texts if self.unusual in text)
            self.certain = not all(map(_THOUSANDS.fullmatch, marked))
        values = np.array([_number(text) for text in texts], np.float64)
        if not (finite := np.isfinite(values)).all():
            line, text = cells.index[finite.argmin()], texts[finite.argmin()]
            if not text.strip():
                raise InputError(f"line {line} has no value in the column {column!r}")
            raise InputError(
                f"line {line} has {text!r} in the column {column!r}, which is not a finite "
                "number. Mend it, or leave the column out with --ignore."
            )
        return values

    def check(self) -> None:
        advice = "Save the numbers with one decimal mark, and without separators of thousands."
        if len(self.first) == 2:
            raise InputError(f"{self.first['.']}, but {self.first[',']}. {advice}")
        if self.unusual in self.first and not self.certain:
            raise InputError(
                f"{self.first[self.unusual]}: is that a fraction, or thousands? {advice}"
            )


def _number(text: str) -> float:
    try:
        return np.nan if "_" in text else float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return np.nan
