"""What every reader tells of a source, before it reads any pixel."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .arrays import Split
from .holding import NO_SIDES, Sides
from .streams import Form, Streamed

# The words by which files and folders name the parts
WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def part_named(name: str) -> str | None:
    """The part that a file or folder is called after, as train.csv or test_images/."""
    found = set(re.findall("[a-z]+", name.lower()))
    return next((part for part, words in WORDS.items() if found & set(words)), None)


@dataclass(frozen=True)
class Reading:
    """What the user or a trained model says about a source."""

    target: tuple[str, ...] = ()  # in a table of file names: the columns to predict,
    files: str | None = None  # that of the names,
    group: str | None = None  # and that whose equal rows a hold-out keeps on one side
    layout: str | None = None  # of arrays
    numeric: bool | None = None  # whether the labels are numbers, or classes; None goes by looks
    form: Form | None = None
    sides: Sides = NO_SIDES

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", several(self.target))


def several(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


class Part(NamedTuple):
    read: Callable[[Form | None], Split | Streamed]  # in a model's form, or else as they are
    labelled: Callable[[], int]  # how many of its images have a label


Parts = dict[str, Part]  # by the keys of WORDS. A source without parts is all "train".
