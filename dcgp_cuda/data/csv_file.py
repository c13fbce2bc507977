"""Named columns of numbers from a CSV file, as people and spreadsheets save it."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TextIO

import numpy as np

from ..errors import InputError
from . import decimals, table_text
from .files import reading

_SEPARATORS = ",;\t|"
_COMMENT = "# "  # what np.savetxt puts before its header, whose separator may be a space
_HEAD_LINES, _LONGEST_LINE = 100, 1 << 22  # where the header is looked for
_CHUNK_CELLS = 200_000
_ADVICE = "Mend these, or leave their columns out with --ignore."


def key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().removeprefix(_COMMENT).casefold()


def _matches(name: str, columns: Sequence[str]) -> list[int]:
    """Letter case counts only where it tells two columns apart."""
    exact = [i for i, column in enumerate(columns) if column == name]
    return exact or [i for i, column in enumerate(columns) if key(column) == key(name)]


def places(names: Sequence[str], columns: Sequence[str]) -> list[int]:
    found = [_matches(name, columns) for name in names]
    for name, each in zip(names, found, strict=True):
        if len(each) != 1:
            problem = "more than one column" if each else "no column"
            shown = ", ".join(columns[:30]) + ", …" * (len(columns) > 30)
            raise InputError(f"there is {problem} named {name!r}; the columns are {shown}")
    return [each[0] for each in found]


def _names(line: str, separator: str) -> list[str]:
    try:
        cells = csv.reader(
            [line.removeprefix(_COMMENT)], delimiter=separator, skipinitialspace=True
        )
        return [cell.strip() for cell in next(cells, [])]
    except csv.Error:  # a wide line, under the wrong separator, is one oversized cell
        return []


@dataclass(frozen=True)
class Header:
    path: Path
    text: Callable[[], TextIO]
    names: list[str]
    line: int  # from 1
    separator: str

    @classmethod
    def find(cls, path: Path, wanted: Sequence[str]) -> Self:
        """The line, and the separator, that show the most of the wanted columns."""
        keys = {*map(key, wanted)}

        def merit(header: Header) -> tuple[int, bool, int]:
            words = [key(name) for name in header.names if name]
            if not (found := len(keys.intersection(words))):
                words = [word for word in words if not re.fullmatch(r"[-+.,;|\de\s]+", word)]
            return found, header.separator != " ", len(words)

        with reading(path), (text := table_text.opener(path))() as file:
            lines = iter(lambda: file.readline(_LONGEST_LINE).lstrip("\ufeff"), "")
            candidates = [
                cls(path, text, _names(line, separator), number, separator)
                for number, line in enumerate(itertools.islice(lines, _HEAD_LINES), 1)
                for separator in _SEPARATORS + " " * line.startswith(_COMMENT)
            ]
            if not any(any(each.names) for each in candidates):
                raise InputError("it is empty")
            best = max(candidates, key=merit)
            places(wanted, best.names)
        return best

    @property
    def width(self) -> int:
        """Up to the last column that has a name."""
        return max(place for place, name in enumerate(self.names, 1) if name)

    def _chunks(self, file: TextIO) -> Any:
        """Frames of text, indexed by line, without the rows that are wholly empty."""
        import pandas  # slow to import

        for _ in range(self.line - 1):
            file.readline()
        for chunk in pandas.read_csv(
            file,
            sep=self.separator,
            names=range(len(self.names) + 1),  # one to spare, which shows a row that is too long
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            chunksize=max(1, _CHUNK_CELLS // self.width),
        ):
            chunk = chunk.set_axis(chunk.index + self.line).drop(self.line, errors="ignore")
            filled = chunk.to_numpy().astype(bool)
            if (long := chunk.index[filled[:, self.width :].any(1)]).size:
                raise InputError(f"line {long[0]} has more cells than the header's {self.width}")
            yield chunk[filled.any(1)]

    def cells(self) -> Any:
        """All of them, as a frame of text that is indexed by line."""
        import pandas

        with reading(self.path), self.text() as file:
            cells = pandas.concat(self._chunks(file)).iloc[:, : self.width]
            if cells.empty:
                raise InputError("it has no rows under its header")
        return cells.map(str.strip).set_axis(self.names[: self.width], axis=1)

    def read(self, wanted: Sequence[str]) -> np.ndarray:
        """Those columns as (N, len(wanted)) in float64."""
        # It grows in place, where joining the chunks would hold the table twice.
        values, lines, marks = bytearray(), [], decimals.Marks(self.separator)
        with reading(self.path), self.text() as file:
            columns = places(wanted, self.names)
            for chunk in self._chunks(file):
                cells = chunk[columns].set_axis([self.names[i] for i in columns], axis=1)
                values += decimals.numbers(cells, _ADVICE).tobytes()
                lines += [*chunk.index] if self.width == 1 else []
                marks.observe(cells)
            marks.check()
            if not values:
                raise InputError("it has no rows under its header")
            if (gaps := np.flatnonzero(np.diff(lines) > 1)).size:
                raise InputError(f"line {lines[gaps[0]] + 1} has no value for {self.names[0]!r}")
        return np.frombuffer(values).reshape(-1, len(columns))
