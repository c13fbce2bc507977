"""Tables, and the places that a page keeps for them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def table(header: str, rows: Iterable[Sequence[object]]) -> str:
    """`header` has the column names, with | between them."""
    names = header.split("|")
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in (names, ["---"] * len(names), *rows)
    )


def publish(page: Path, parts: dict[str, str], absent: str | None = None) -> None:
    """Put each part between <!-- name --> and <!-- end -->. A new page gets them all.

    A place without a part gets the text `absent` or, by default, stays as it is.
    """
    if not page.exists():
        page.write_text(
            "".join(f"## {name}\n\n<!-- {name} -->\n<!-- end -->\n\n" for name in parts)
        )

    def filled(match: re.Match[str]) -> str:
        text = parts.get(match[1], absent)
        return match[0] if text is None else f"<!-- {match[1]} -->\n{text}\n<!-- end -->"

    page.write_text(re.sub(r"<!-- (\w+) -->.*?<!-- end -->", filled, page.read_text(), flags=re.S))
