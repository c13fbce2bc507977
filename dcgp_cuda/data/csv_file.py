"""Named columns of numbers from a CSV file, as people and spreadsheets save it."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TextIO

import numpy as np

from ..errors import InputError
from . import decimals
from .files import errors_named, open_bytes, refuse_other_formats

_SEPARATORS = ",;\t|"
_COMMENT = "# "  # what np.savetxt puts before its header, whose separator may be a space
_HEAD_LINES, _LONGEST_LINE = 100, 1 << 22  # where the header is looked for
_CHUNK_CELLS = 200_000
_ENCODING_BYTES = 1 << 20  # that show the encoding
_ADVICE = "Mend these, or leave their columns out with --ignore."


def _encoding(path: Path) -> str:
    """Judged by the first block that is not ASCII, wherever in the file that is."""
    import bs4  # slow to import

    with open_bytes(path) as file:
        blocks = iter(lambda: file.read(_ENCODING_BYTES), b"")
        if not (block := next((block for block in blocks if not block.isascii()), b"")):
            return "utf-8"
        while block[-1] > 127 and (more := file.read(2)):  # not to end inside a character
            block += more
    # It goes by a byte-order mark, and then by the first of these that fits: no statistics, which
    # misread a short file.
    guess = bs4.UnicodeDammit(block, user_encodings=["utf-8", "windows-1252", "latin-1"])
    return guess.original_encoding or "utf-8"


def _opener(path: Path) -> Callable[[], TextIO]:
    """Opens a text file, plain or compressed, or the first sheet of a workbook as CSV."""
    import pandas  # slow to import

    if path.suffix.lower() not in (".xlsx", ".xlsm"):
        refuse_other_formats([path])
        encoding = _encoding(path)
        return lambda: io.TextIOWrapper(open_bytes(path), encoding)
    try:
        sheet = pandas.read_excel(
            path, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    except (KeyError, SyntaxError) as error:  # a missing part, or broken XML
        raise InputError(f"it is not a sound workbook: {error}") from error
    text = sheet.to_csv(header=False, index=False)
    return lambda: io.StringIO(text)


def key(name: str) -> str:
    """Give a column's name as it is compared: without letter case or the spaces around it."""
    return unicodedata.normalize("NFKC", name).strip().removeprefix(_COMMENT).casefold()


def _matches(name: str, columns: Sequence[str]) -> list[int]:
    """Letter case counts only where it tells two columns apart."""
    exact = [i for i, column in enumerate(columns) if column == name]
    return exact or [i for i, column in enumerate(columns) if key(column) == key(name)]


def places(names: Sequence[str], columns: Sequence[str]) -> list[int]:
    """Find columns by their names, each of which must fit exactly one.

    Args:
        names: The names to look for.
        columns: The table's columns.

    Returns:
        For each name, its index in `columns`.
    """
    matches = [_matches(name, columns) for name in names]
    for name, each in zip(names, matches, strict=True):
        if len(each) != 1:
            problem = "more than one column" if each else "no column"
            shown = ", ".join(columns[:30]) + ", …" * (len(columns) > 30)
            raise InputError(f"there is {problem} named {name!r}; the columns are {shown}")
    return [each[0] for each in matches]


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
    """Where a table's columns begin, and how to read them.

    Attributes:
        path: The file.
        text: Opens it as text.
        names: The columns' names.
        line: The line that the table begins in, from 1.
        separator: What separates the columns.
        has_names: False if that line is already a row, and the names are made up.
    """

    path: Path
    text: Callable[[], TextIO]
    names: list[str]
    line: int
    separator: str
    has_names: bool = True

    @classmethod
    def _candidates(cls, path: Path) -> list[Self]:
        """Each of the first lines that is not blank, under each separator."""
        with (text := _opener(path))() as file:
            lines = iter(lambda: file.readline(_LONGEST_LINE).lstrip("\ufeff"), "")
            candidates = [
                cls(path, text, _names(line, separator), number, separator)
                for number, line in enumerate(itertools.islice(lines, _HEAD_LINES), 1)
                for separator in _SEPARATORS + " " * line.startswith(_COMMENT)
            ]
        if not (candidates := [each for each in candidates if any(each.names)]):
            raise InputError("it is empty")
        return candidates

    @classmethod
    def first_row(cls, path: Path) -> Self:
        """Find the first line that is no title: a wide one, or one of numbers."""
        with errors_named(path):
            candidates = cls._candidates(path)
        # Decimal commas split a row into more cells than its separator does, and leave it in them.
        clean = [each for each in candidates if not re.search("[;\t]", "".join(each.names))]

        def filled(header: Header) -> int:
            return sum(map(bool, header.names))

        widest = max(clean or candidates, key=filled)

        def is_row(header: Header) -> bool:
            numbers = sum(not np.isnan(decimals.number(name)) for name in header.names)
            return numbers > 2 or 2 * filled(header) > filled(widest)

        return next(filter(is_row, (c for c in candidates if c.separator == widest.separator)))

    def numbered(self) -> Self:
        """Take this line for a row, and name the columns 1, 2, … up to the longest row."""
        with errors_named(self.path), self.text() as file:
            width = max(line.count(self.separator) for line in file) + 1
        return replace(self, names=[str(n) for n in range(1, width + 1)], has_names=False)

    @classmethod
    def find(cls, path: Path, wanted: Sequence[str]) -> Self:
        """Find the line, and the separator, that show the most of the wanted columns.

        Args:
            path: A CSV file or a workbook.
            wanted: The names of columns that it must have. With none, the wordiest line wins.

        Returns:
            The header.
        """
        keys = {*map(key, wanted)}

        def merit(header: Header) -> tuple[int, bool, int]:
            words = [key(name) for name in header.names if name]
            if not (matched := len(keys.intersection(words))):
                words = [word for word in words if not re.fullmatch(r"[-+.,;|\de\s]+", word)]
            return matched, header.separator != " ", len(words)

        with errors_named(path):
            best = max(cls._candidates(path), key=merit)
            places(wanted, best.names)
        return best

    @property
    def width(self) -> int:
        """The number of columns, up to the last one that has a name."""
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
            chunk = chunk.set_axis(chunk.index + self.line)
            chunk = chunk.drop(self.line, errors="ignore") if self.has_names else chunk
            filled = chunk.to_numpy().astype(bool)
            if (long := chunk.index[filled[:, self.width :].any(1)]).size:
                raise InputError(f"line {long[0]} has more cells than the header's {self.width}")
            yield chunk[filled.any(1)]

    def cells(self) -> Any:
        """Read every row, as a DataFrame of text that is indexed by line."""
        import pandas

        with errors_named(self.path), self.text() as file:
            cells = pandas.concat(self._chunks(file)).iloc[:, : self.width]
            if cells.empty:
                raise InputError("it has no rows under its header")
        return cells.map(str.strip).set_axis(self.names[: self.width], axis=1)

    def read(self, wanted: Sequence[str]) -> np.ndarray:
        """Read the columns with these names, as (N, len(wanted)) float64."""
        # It grows in place, where joining the chunks would hold the table twice.
        values, lines, marks = bytearray(), [], decimals.DecimalMarks(self.separator)
        with errors_named(self.path), self.text() as file:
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
