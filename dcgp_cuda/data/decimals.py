"""Numbers with a decimal point or comma, from a frame of text that is indexed by line."""

import contextlib
import re
from typing import Any

import numpy as np

from ..errors import InputError

_TRUTH = {"true": 1.0, "false": 0.0}
_ADVICE = "Save numbers with one decimal mark, and without separators of thousands."
_CLUES = {  # in a column's cells, each between bars
    ".": r"\.",
    ",": ",",
    "whole": r"\|[-+−]?\d+ *\|",
    "fraction": r"\|(?![-+−]?[1-9]\d{0,2}[.,]\d{3} *\|)[^|]*[.,]",  # cannot be thousands
}


def number(text: str) -> float:
    """Read one cell as a number, or give NaN. True and False are 1 and 0."""
    try:
        return np.nan if "_" in text else float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return _TRUTH.get(text.strip().lower(), np.nan)


def place(cells: Any, row: int, column: int) -> str:
    """Say which line and column have which text, for the cell at these positions of a frame."""
    shown = repr(text) if (text := cells.iat[row, column]).strip() else "no value"
    return f"line {cells.index[row]} has {shown} in the column {cells.columns[column]!r}"


def _column(texts: np.ndarray) -> np.ndarray:
    """Most are plain numbers, which NumPy converts several times as fast."""
    with contextlib.suppress(ValueError):
        if "_" not in "".join(texts):
            return texts.astype(np.float64)
    return np.fromiter(map(number, texts), np.float64)


def numbers(cells: Any, advice: str) -> np.ndarray:
    """Read a frame of text as finite numbers.

    Args:
        cells: The frame, indexed by line.
        advice: The sentence that ends the error for a cell that is no number.

    Returns:
        (rows, columns) float64.
    """
    values = np.column_stack([_column(texts) for texts in cells.to_numpy().T])
    if (bad := ~np.isfinite(values)).any():
        each = (place(cells, bad[:, i].argmax(), i) for i in bad.any(0).nonzero()[0].tolist())
        raise InputError(
            f"{'; '.join(each)}. Every cell must be a finite number, without a unit or separators "
            f"of thousands. {advice}"
        )
    return values


class DecimalMarks:
    """Watches a file's points and commas, and refuses it if 1,250 or 1.250 might be thousands.

    Args:
        separator: What separates the file's columns.
    """

    def __init__(self, separator: str) -> None:
        self.separator = separator
        self.seen: dict[str, dict[int, str]] = {clue: {} for clue in _CLUES}  # where, by column

    def observe(self, cells: Any) -> None:
        """Take note of the marks in some more rows, given as a frame of text."""
        for column, texts in enumerate(cells.to_numpy().T):
            joined = f"|{'|'.join(texts)}|"
            for clue in ".," if self.seen["fraction"] else _CLUES:  # one fraction settles the rest
                if column not in self.seen[clue] and (match := re.search(_CLUES[clue], joined)):
                    row = joined.count("|", 0, match.start() + 1) - 1
                    self.seen[clue][column] = place(cells, row, column)

    def check(self) -> None:
        """Raise an `InputError` if the rows so far leave the decimal mark in doubt."""
        points, commas = self.seen["."], self.seen[","]
        if points and commas:
            raise InputError(f"{min(points.values())}, but {min(commas.values())}. {_ADVICE}")
        if self.seen["fraction"] or (points and self.separator == ","):
            return
        # The mark that usually goes with this separator is doubted only beside whole numbers.
        usual = commas if self.separator == ";" else points
        for column, where in (points or commas).items():
            if not usual or column in self.seen["whole"]:
                raise InputError(f"{where}: is that a fraction, or thousands? {_ADVICE}")
