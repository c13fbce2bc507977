"""Reads images, signals and tables. docs/data.md has the formats."""

from . import labels
from .arrays import LAYOUTS, Shape, as_images, is_signal
from .datasets import from_dataset
from .images import Images, Splits
from .parts import Reading
from .sources import for_training, test_part, training_part, unlabelled
from .tables import Table

__all__ = [
    "LAYOUTS",
    "Images",
    "Reading",
    "Shape",
    "Splits",
    "Table",
    "as_images",
    "for_training",
    "from_dataset",
    "is_signal",
    "labels",
    "test_part",
    "training_part",
    "unlabelled",
]
