"""The model file and the checkpoint: safetensors, with a JSON description. See docs/formats.md."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import InputError
from .trainable import Learner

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
    learner: Learner,
    path: str | Path,
    training: dict[str, Any] | None = None,
    training_tensors: dict[str, Tensor] | None = None,
) -> None:
    """Write a model file or, with the state of training, a checkpoint."""
    description = {"format_version": FORMAT_VERSION, "kind": learner.kind, "training": training}
    description |= learner.description()
    tensors = learner.state_dict() | {_EXTRA + k: t for k, t in (training_tensors or {}).items()}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(Path(path), safetensors.torch.save(tensors, {_KEY: json.dumps(description)}))


def read(
    path: Path, kinds: Sequence[type[Learner]]
) -> tuple[Learner, dict[str, Any] | None, dict[str, Tensor]]:
    """What `save` was given, on the CPU, if it is of one of these kinds."""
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
        kind = next((each for each in kinds if each.kind == description["kind"]), None)
        if kind is None:
            raise InputError(f"it holds the run of a {description['kind']}")
        learner = kind.described(description, tensors)
        learner.load_state_dict(tensors)
        return learner, description["training"], extra
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a dcgp_cuda model: its description is incomplete"
        ) from error
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def model_file(path: str | Path) -> Path:
    """The file itself, or the one in a run folder."""
    file = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
    if not file.exists():
        raise InputError(f"there is no model at {path}: {file} does not exist")
    return file
