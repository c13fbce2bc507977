"""Opens a stored model of any kind."""

from pathlib import Path

import torch

from . import backends, selfcheck
from .images.model import ImageModel
from .runs import storage
from .tables.regressor import Regressor


def load(path: str | Path, device: str | torch.device | None = None) -> ImageModel | Regressor:
    """Open a stored model, in `eval()` mode. Nothing is unpickled.

    Args:
        path: A run folder, or a model file.
        device: Where the model is to run. By default that is a GPU, if there is one.

    Returns:
        An `ImageModel` for images or signals, or a `Regressor` for tables.
    """
    kinds: list[type[ImageModel | Regressor]] = [ImageModel, Regressor]
    predictor = storage.read(file := storage.model_file(path), kinds).predictor
    if isinstance(predictor, ImageModel) and file.name == storage.MODEL_FILE:
        predictor.memory = file.absolute().with_name(storage.MEMORY_FILE)
    selfcheck.guard(device := backends.choose_device(device))
    return predictor.to(device)
