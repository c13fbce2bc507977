"""Opens a stored model of any kind."""

from pathlib import Path
from typing import Any

import torch

from . import backends, selfcheck
from .images.learner import ImageModel
from .tables.regressor import Regressor
from .training import storage

KINDS = ImageModel, Regressor


def load(path: str | Path, device: str | torch.device | None = None) -> Any:
    """The `ImageModel` or `Regressor` in a run folder or a model file, by default on a GPU."""
    model, device = storage.read(storage.model_file(path), KINDS)[0], backends.choose_device(device)
    selfcheck.guard(device)
    return model.to(device)
