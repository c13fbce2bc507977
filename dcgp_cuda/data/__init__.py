"""Reads images and tables. docs/data.md has the formats."""

from .arrays import Split, as_images
from .datasets import from_dataset
from .sources import for_training, test_part, training_part, unlabelled
from .streams import Streamed
from .tables import Table

__all__ = [
    "Split",
    "Streamed",
    "Table",
    "as_images",
    "for_training",
    "from_dataset",
    "test_part",
    "training_part",
    "unlabelled",
]
