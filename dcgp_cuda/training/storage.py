"""The model file and the checkpoint: safetensors, with a JSON description. See docs/formats.md."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import InputError
from . import integrity
from .trainable import Learner

FORMAT_VERSION = 2
MODEL_FILE = "model.safetensors"
_KEY, _EXTRA = "dcgp_cuda", "training."
# What a model's constructors raise on values of the wrong kind.
_MALFORMED = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError

L = TypeVar("L", bound=Learner)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Whatever happens, the path holds either the old content or the new.

    A link is followed, and the file keeps its permissions.
    """
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)  # of a process that was killed
    try:
        with partial.open("xb") as file:
            if path.exists():
                with suppress(PermissionError):  # only a member may give a file to a group
                    os.chown(partial, -1, path.stat().st_gid)
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_destination(path: Path, suffix: str, own: str, is_own: Callable[[Path], bool]) -> None:
    """Of a command's --out. Only an empty file may be replaced, or what `own` says in words."""
    if path.suffix.lower() != suffix or not path.resolve().parent.is_dir():
        raise InputError(f"--out must be a {suffix} file in a folder that exists; found {path}")
    if not path.exists():
        return
    if not path.is_file() or (path.stat().st_size and not is_own(path)):
        raise InputError(
            f"--out would overwrite {path}, which is not {own}. Choose another name, or remove it."
        )
    if not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only. Choose another name for --out.")


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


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
    description["checksum"] = integrity.checksum(description, tensors)
    write_atomically(Path(path), safetensors.torch.save(tensors, {_KEY: json.dumps(description)}))


def _contents(path: Path) -> tuple[str, dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            if _KEY not in (metadata := file.metadata() or {}):
                raise InputError(f"{path} is not a dcgp_cuda model: it has no description")
            names = file.keys()
            return metadata[_KEY], {name: file.get_tensor(name).clone() for name in names}
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}, which is damaged or no model: {error}") from error


@contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(". ")
        raise InputError(
            f"cannot read {path}, which is damaged: {cause}. Copy it anew, or train again."
        ) from error


def read(
    path: Path, kinds: Sequence[type[L]]
) -> tuple[L, dict[str, Any] | None, dict[str, Tensor]]:
    """What `save` was given, on the CPU, if it is sound and of one of these kinds."""
    text, tensors = _contents(path)
    with _as_damage(path):
        description = json.loads(text)
        version, name, training = (description[k] for k in ("format_version", "kind", "training"))
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version!r}, and this release reads up to version "
            f"{FORMAT_VERSION}; upgrade dcgp_cuda"
        )
    if not (kind := next((each for each in kinds if each.kind == name), None)):
        raise InputError(
            f"cannot read {path}: it holds the run of a {name}, and no {kinds[0].kind}"
        )
    own = {name: t for name, t in tensors.items() if not name.startswith(_EXTRA)}
    extra = {name.removeprefix(_EXTRA): t for name, t in tensors.items() if name not in own}
    with _as_damage(path):
        has_checksum = version > 1 or "checksum" in description
        if not has_checksum:
            integrity.check_description(description)
        elif description.pop("checksum") != integrity.checksum(description, tensors):
            raise ValueError("its content does not match its checksum")
        integrity.check_values(tensors)
        learner = kind.described(description, own)
        learner.load_state_dict(own)
        if not has_checksum:
            integrity.check_tensors(learner, tensors, is_checkpoint=bool(training))
        if training:
            learner.settings_from(training["settings"])
    return learner, training, extra


def model_file(path: str | Path) -> Path:
    """The file itself, or the one in a run folder."""
    file = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
    if not file.exists():
        raise InputError(f"there is no model at {path}: {file} does not exist")
    return file
