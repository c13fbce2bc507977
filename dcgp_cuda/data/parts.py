"""What every reader tells of a source, before it reads any pixel."""

from collections.abc import Callable
from typing import NamedTuple

from .arrays import Split
from .streams import Form, Streamed

# The words by which files and folders name the parts
WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


class Part(NamedTuple):
    read: Callable[[Form | None], Split | Streamed]  # in a model's form, or else as they are
    labelled: Callable[[], int]  # how many of its images have a label


Parts = dict[str, Part]  # by the keys of WORDS. A source without parts is all "train".
