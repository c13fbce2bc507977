"""Opens a stored model of any kind."""

from pathlib import Path
from typing import Any

import torch

from . import backends
from .errors import InputError
from .images.classifier import Classifier
from .tables.regressor import Regressor
from .training import storage

KINDS = Classifier, Regressor


def load(path: str | Path, device: str | torch.device | None = None) -> Any:
    """The `Classifier` or `Regressor` in a run folder or a model file, by default on a GPU."""
    path = Path(path)
    file = path / storage.MODEL_FILE if path.is_dir() else path
    if not file.exists():
        raise InputError(f"there is no model at {path}: {file} does not exist")
    return storage.read(file, KINDS)[0].to(backends.choose_device(device))
