"""Which rows a model was trained on, in a bounded size."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..data.hashes import from_text, to_text
from ..errors import notify

MAX_HASHES = 100_000


@dataclass(frozen=True)
class Seen:
    """The hashes of a model's training rows.

    Attributes:
        hashes: The least of them, in order, as uint64. Of a large table they are a random sample.
        complete: Whether those are all of them.
    """

    hashes: np.ndarray
    complete: bool = True

    @classmethod
    def of(cls, hashes: np.ndarray) -> Self:
        """Remember the rows with these (N,) hashes, as `Table.hashes` gives them."""
        hashes = np.sort(hashes)  # np.unique's hash table would take several times the memory
        hashes = np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))
        return cls(hashes[:MAX_HASHES].copy(), len(hashes) <= MAX_HASHES)

    def description(self) -> dict[str, Any]:
        """Give the entries that stand for this record in a model's file."""
        return {"trained_on": to_text(self.hashes), "trained_on_more": not self.complete}

    @classmethod
    def described(cls, description: dict[str, Any]) -> Self:
        """Rebuild a record from the entries that `description` gave, or from none."""
        hashes = from_text(description.get("trained_on", "")).view("<u8")
        return cls(hashes, not description.get("trained_on_more"))

    def warn_of(self, hashes: np.ndarray) -> None:
        """Raise a `Notice` that says how many of the rows with these (N,) hashes are not new."""
        decidable = hashes if self.complete else hashes[hashes <= self.hashes[-1]]
        if matches := int(np.isin(decidable, self.hashes).sum()):
            count = round(matches / len(decidable) * len(hashes))
            notify(
                f"{'' if self.complete else 'About '}{count:,} of these {len(hashes):,} rows were "
                "in the training table, so this is not a score on new data"
            )
