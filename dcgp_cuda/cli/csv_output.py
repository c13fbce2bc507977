"""Predictions as CSV."""

import csv
import re
from typing import Any, TextIO

from ..training.trainable import Columns


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    )


def write(file: TextIO, columns: Columns) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_cell(name) for name, _ in columns)
    rows = zip(*(values for _, values in columns), strict=True)
    writer.writerows(map(_cell, row) for row in rows)
