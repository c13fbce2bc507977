"""Predictions as CSV."""

import csv
import io
import itertools
import re
from pathlib import Path
from typing import Any, TextIO

from ..runs import storage
from ..runs.predictor import Columns, Progress

_BLOCK_ROWS = 10_000
# The header of predictions, this release's or an earlier one's, with a tab after each name.
_OWN_HEADER = re.compile(
    r"(index|name)\t(label\t(p_[^\t]*\t)+entropy\t|"
    r"([^\t]*mean\t[^\t]*sd\t[^\t]*lower_95\t[^\t]*upper_95\t)+)"
    r"(mutual_information\t)?(novelty\tunfamiliar\t)?(fold\ttruth\t)?"
)


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    )


class _Lines:
    """Ends rows with LF. The csv module must think that they end with CR LF, to quote both."""

    def __init__(self, file: TextIO) -> None:
        self.file = file

    def write(self, row: str) -> None:
        self.file.write(row.removesuffix("\r\n") + "\n")


def write(file: TextIO, columns: Columns, progress: Progress | None = None) -> None:
    """Write columns as CSV.

    Args:
        file: An open text file.
        columns: Each column's name and its values.
        progress: Is called with the fraction of the rows that have been written.
    """
    writer = csv.writer(_Lines(file), lineterminator="\r\n")
    writer.writerow(_cell(name) for name, _ in columns)
    rows, count = zip(*(values for _, values in columns), strict=True), len(columns[0][1])
    for done in range(0, count, _BLOCK_ROWS):
        if progress:
            progress(done / count)
        writer.writerows(map(_cell, row) for row in itertools.islice(rows, _BLOCK_ROWS))


def _holds_predictions(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        try:
            header = next(csv.reader(file), [])
        except csv.Error:
            return False
    return bool(_OWN_HEADER.fullmatch("".join(name.replace("\t", " ") + "\t" for name in header)))


def check_destination(path: Path) -> None:
    """Refuse a path whose file would be lost: anything but earlier predictions or an empty file."""
    storage.check_destination(path, ".csv", "a file of predictions", _holds_predictions)


def save(path: Path, columns: Columns, progress: Progress | None = None) -> None:
    """Do as `write`, into a file that is replaced whole or not at all."""
    check_destination(path)  # predicting may have taken long
    with storage.replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        write(text, columns, progress)
        text.detach()
