"""Which rows a model was trained on, in a bounded size."""

import base64
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..errors import notify

MAX_MARKS = 100_000


@dataclass(frozen=True)
class Seen:
    """The least of the rows' marks, in order. Of a larger table they are a random sample."""

    marks: np.ndarray
    complete: bool = True

    @classmethod
    def of(cls, marks: np.ndarray) -> Self:
        marks = np.sort(marks)  # np.unique's hash table would take several times the memory
        marks = np.delete(marks, np.flatnonzero(marks[1:] == marks[:-1]))
        return cls(marks[:MAX_MARKS].copy(), len(marks) <= MAX_MARKS)

    def description(self) -> dict:
        text = base64.b64encode(self.marks.astype("<u8").tobytes()).decode()
        return {"trained_on": text, "trained_on_more": not self.complete}

    @classmethod
    def described(cls, description: dict) -> Self:
        marks = np.frombuffer(base64.b64decode(description.get("trained_on", "")), "<u8")
        return cls(marks, not description.get("trained_on_more"))

    def warn_of(self, marks: np.ndarray) -> None:
        """Says how many of the rows with these marks are not new."""
        decidable = marks if self.complete else marks[marks <= self.marks[-1]]
        if found := int(np.isin(decidable, self.marks).sum()):
            count = round(found / len(decidable) * len(marks))
            notify(
                f"{'' if self.complete else 'About '}{count:,} of these {len(marks):,} rows were "
                "in the training table, so this is not a score on new data"
            )
