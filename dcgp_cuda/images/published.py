"""Finds and reads a pretrained network's published files. No code and no pickle is ever read."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from ..errors import InputError

_CONFIG, _PREPROCESSING, _WEIGHTS = "config.json", "preprocessor_config.json", "model*.safetensors"


class Published(NamedTuple):
    """What a network's makers give.

    Attributes:
        config: Its shape, as `transformers` spells it.
        side: The side of the images that it was trained on.
        mean: For each colour, what is subtracted from pixels that run from 0 to 1.
        std: What they are then divided by.
        weights: Its tensors, under their published names.
    """

    config: dict[str, Any]
    side: int
    mean: list[float]
    std: list[float]
    weights: dict[str, Tensor]


def _download(name: str) -> Path:
    """Give the folder of a model of the Hugging Face Hub. Without a network, it must be cached."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[_CONFIG, _PREPROCESSING, _WEIGHTS]))
    except errors.HFValidationError:
        raise InputError(
            f"the backbone {name!r} is neither a folder, nor a name like facebook/dinov2-small"
        ) from None
    except errors.HfHubHTTPError as error:
        raise InputError(
            f"the backbone {name!r} is no folder, and the Hugging Face Hub does not give it (HTTP "
            f"{error.response.status_code}). Check the name. A private model needs HF_TOKEN."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f"the backbone {name!r} is no folder and has not been downloaded, and the Hugging Face "
            "Hub did not give it. Check the name and the network, or give a folder with its files."
        ) from error
    except Exception as error:  # the errors of a broken connection have no common class
        raise InputError(f"the download of the backbone {name!r} failed: {error}") from error


def _side(preprocessing: dict[str, Any]) -> int:
    """A network that crops its images was trained at the size of the crop."""
    crop = preprocessing.get("do_center_crop", True) and preprocessing.get("crop_size")
    size = crop or preprocessing["size"]
    return int(size.get("shortest_edge") or size["height"] if isinstance(size, dict) else size)


def _scaling(preprocessing: dict[str, Any]) -> tuple[list[float], list[float]]:
    """Give the mean and the deviation for pixels from 0 to 1, whatever the network's own scale."""
    rescales = preprocessing.get("do_rescale", True)
    white = 255 * (preprocessing.get("rescale_factor", 1 / 255) if rescales else 1)
    mean, std = [0.0] * 3, [1.0] * 3
    if preprocessing.get("do_normalize", True):
        mean, std = preprocessing["image_mean"], preprocessing["image_std"]
    return [each / white for each in mean], [each / white for each in std]


def read(name: str) -> Published:
    """Read a network from its folder, or else download it by its name."""
    folder = Path(name) if Path(name).is_dir() else _download(name)
    files = sorted(folder.glob("model.safetensors")) or sorted(folder.glob("model-*.safetensors"))
    if not (files and (folder / _CONFIG).exists() and (folder / _PREPROCESSING).exists()):
        raise InputError(
            f"the backbone {name!r} must be a model of images with {_CONFIG}, {_PREPROCESSING} and "
            "model.safetensors. Weights in any other format could run code, and are never read."
        )
    try:
        config, preprocessing = (
            json.loads((folder / file).read_bytes()) for file in (_CONFIG, _PREPROCESSING)
        )
        weights: dict[str, Tensor] = {}
        for file in files:
            weights |= safetensors.torch.load(file.read_bytes())
        return Published(dict(config), _side(preprocessing), *_scaling(preprocessing), weights)
    except (SafetensorError, ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"{_PREPROCESSING} lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot read the backbone {name!r}: {cause}") from error
