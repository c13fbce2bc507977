"""The model file and the checkpoint: safetensors, with a JSON description. See docs/formats.md."""

import json
import os
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from . import backends, initialise
from .architecture import Architecture, default_layers
from .classifier import Classifier
from .errors import InputError
from .pixels import PixelRange, Standardise

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"
_KEY, _EXTRA = "dcgp_cuda", "training."


def write_atomically(path: Path, content: bytes) -> None:
    """Whatever happens, the path holds either the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save(
    classifier: Classifier,
    path: str | Path,
    training: dict[str, Any] | None = None,
    training_tensors: dict[str, Tensor] | None = None,
) -> None:
    """Write a model file or, with the state of training, a checkpoint."""
    architecture = asdict(classifier.architecture)
    architecture["layers"] = architecture["layers"] or default_layers(*classifier.image_shape[1:])
    description = {
        "format_version": FORMAT_VERSION,
        "kind": "classifier",
        "architecture": architecture,
        "image_shape": classifier.image_shape,
        "pixel_range": astuple(classifier.pixel_range),
        "classes": classifier.classes,
        "training": training,
    }
    tensors = classifier.state_dict() | {_EXTRA + k: t for k, t in (training_tensors or {}).items()}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(Path(path), safetensors.torch.save(tensors, {_KEY: json.dumps(description)}))


def read(path: Path) -> tuple[Classifier, dict[str, Any] | None, dict[str, Tensor]]:
    """What `save` was given, on the CPU."""
    try:
        with safe_open(path, "pt") as file:
            description = json.loads(file.metadata()[_KEY])
            if (version := description["format_version"]) != FORMAT_VERSION:
                raise InputError(
                    f"it has format version {version}, and this release reads version "
                    f"{FORMAT_VERSION}; upgrade dcgp_cuda"
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        extra = {
            name.removeprefix(_EXTRA): tensors.pop(name)
            for name in list(tensors)
            if name.startswith(_EXTRA)
        }
        architecture = Architecture(**description["architecture"])
        shape, classes = tuple(description["image_shape"]), description["classes"]
        grid = architecture.plan(shape, len(classes))[-1].grid
        if tensors["model.output.raw_w"].shape != grid:  # before a false size takes memory
            raise InputError(f"its tensors do not fit images of {shape}")
        classifier = Classifier(
            initialise.build(architecture, shape, len(classes)),
            Standardise(shape[0], whiten="standardise.zca" in tensors),
            architecture,
            shape,
            PixelRange(*description["pixel_range"]),
            classes,
        )
        classifier.load_state_dict(tensors)
        return classifier, description["training"], extra
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a dcgp_cuda model: its description is incomplete"
        ) from error
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def load(path: str | Path, device: str | torch.device | None = None) -> Classifier:
    """Open a run folder or a model file. By default it goes on the GPU if there is one."""
    path = Path(path)
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.exists():
        raise InputError(f"there is no model at {path}: {file} does not exist")
    return read(file)[0].to(backends.choose_device(device))
