"""Opens a stored model of any kind."""

from pathlib import Path
from typing import Any

import torch

from . import backends
from .images.classifier import Classifier
from .tables.regressor import Regressor
from .training import storage

KINDS = Classifier, Regressor


def load(path: str | Path, device: str | torch.device | None = None) -> Any:
    """The `Classifier` or `Regressor` in a run folder or a model file, by default on a GPU."""
    return storage.read(storage.model_file(path), KINDS)[0].to(backends.choose_device(device))
