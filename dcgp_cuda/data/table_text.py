"""The text of a table, whatever its encoding or its container."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from ..errors import InputError
from .files import open_bytes

_HEAD_BYTES = 1 << 20  # that show the encoding


def opener(path: Path) -> Callable[[], TextIO]:
    """Opens a text file, plain or compressed, or the first sheet of a workbook as CSV."""
    import bs4  # these are slow to import
    import pandas

    if path.suffix.lower() in (".xlsx", ".xlsm"):
        try:
            sheet = pandas.read_excel(
                path, header=None, dtype=object, na_filter=False, engine="openpyxl"
            )
        except (KeyError, SyntaxError) as error:  # a missing part, or broken XML
            raise InputError(f"it is not a sound workbook: {error}") from error
        text = sheet.to_csv(header=False, index=False)
        return lambda: io.StringIO(text)

    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    while len(head) > _HEAD_BYTES - 1000 and head[-1] > 127:  # not to end inside a character
        head = head[:-2]
    # It goes by a byte-order mark, and then by the first of these that fits: no statistics, which
    # misread a short file. A stray byte further on can only spoil a cell that is no number.
    found = bs4.UnicodeDammit(head, user_encodings=["utf-8", "windows-1252", "latin-1"])
    encoding = found.original_encoding
    return lambda: io.TextIOWrapper(open_bytes(path), encoding or "utf-8", "replace")
