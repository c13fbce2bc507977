"""How a source is to be read, and the parts that a reader finds in it before it reads any pixel."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..errors import InputError
from ..limits import require_choice

if TYPE_CHECKING:
    from .images import Images
    from .pixels import PixelSpec

# The words by which files and folders name the parts
WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
# The fields of `Reading` that are a user's settings
OPTIONS = (
    "target",
    "files",
    "group",
    "layout",
    "label_separator",
    "minus_one",
    "spelling",
    "keep_outliers",
)
MINUS_ONE = "unknown", "negative", "positive", "keep"
SPELLINGS = "merge", "keep"


def part_named(name: str) -> str | None:
    """Give the key in `WORDS` that a name such as train.csv or test_images stands for, if any."""
    own = set(re.findall("[a-z]+", name.lower()))
    return next((part for part, words in WORDS.items() if own & set(words)), None)


def several(names: str | Sequence[str] | None) -> tuple[str, ...]:
    """Turn one name, several or None into a tuple."""
    return (names,) if isinstance(names, str) else tuple(names or ())


@dataclass(frozen=True)
class Reading:
    """What the user, or a trained model, says about a source.

    Attributes:
        target: The columns of a table that are to be predicted.
        files: The column that names the pictures.
        group: The column whose equal rows, such as a patient's, are never split up.
        layout: The order of an array's axes; one of `LAYOUTS`.
        label_separator: What stands between several labels in one cell of a table.
        minus_one: What a label of −1 means: "unknown", "negative" (0), "positive" (1), or "keep".
        spelling: Whether to "merge" near-equal names of classes and groups, or "keep" them apart.
        keep_outliers: Whether signals may have values that lie far from all others.
        numeric: Whether the labels are numbers, or classes. None goes by their looks.
        label_names: The labels that a cell of several may hold, where a model knows them.
        inherited_group: A model's `group`, which is used if the table has that column.
        asks: Whether doubtful data is refused with a question. Once a model has been trained,
            the questions are settled.
    """

    target: tuple[str, ...] = ()
    files: str | None = None
    group: str | None = None
    layout: str | None = None
    label_separator: str | None = None
    minus_one: str | None = None
    spelling: str | None = None
    keep_outliers: bool = False
    numeric: bool | None = None
    label_names: tuple[str, ...] = ()
    inherited_group: str | None = None
    asks: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", several(self.target))
        object.__setattr__(self, "label_names", several(self.label_names))
        require_choice("minus_one", self.minus_one or "keep", MINUS_ONE)
        require_choice("spelling", self.spelling or "keep", SPELLINGS)
        if self.label_separator and self.numeric is False:
            raise InputError(
                "--label-separator gives several labels, which the softmax cannot take"
            )


class Part(NamedTuple):
    """The training, validation or test part of a source.

    Attributes:
        read: Reads it, to a model's spec or else as it is.
        labelled: Counts its images that have a label, as cheaply as it can.
    """

    read: Callable[["PixelSpec | None", Reading], "Images"]
    labelled: Callable[[], int]


Parts = dict[str, Part]  # by the keys of WORDS. A source without parts is all "train".
