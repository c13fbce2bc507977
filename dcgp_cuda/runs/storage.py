"""The model file and the checkpoint: safetensors, with a JSON description. See docs/formats.md."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Generic, NamedTuple, TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import InputError
from .upgrade import upgraded

if TYPE_CHECKING:
    from .predictor import Predictor

FORMAT_VERSION = 3
MODEL_FILE, MEMORY_FILE = "model.safetensors", "memory.safetensors"
_KEY, _EXTRA = "dcgp_cuda", "training."
_DESCRIPTION = "_extra_state"  # its name in a state_dict
# What a model's constructors raise on values of the wrong kind.
_MALFORMED = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError

P = TypeVar("P", bound="Predictor")


class Contents(NamedTuple, Generic[P]):
    """What a file holds. The last three fields are empty, unless it is a checkpoint."""

    predictor: P
    finished: bool  # whether it has all that is fitted after the last step
    settings: Any
    training: dict[str, Any]  # the data's fingerprint, and the seconds so far
    tensors: dict[str, Tensor]  # the optimiser's and the validation's


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file to write. Whatever happens, the path then holds the old content or the new.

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


def check_destination(
    path: Path, suffix: str | None, own: str, is_own: Callable[[Path], bool]
) -> None:
    """Refuse a place to write that would lose a file of the user's.

    Args:
        path: The place. It may hold an empty file, or an earlier result.
        suffix: The ending that a command's --out must have. It is None for a call in Python.
        own: What an earlier result is, in words.
        is_own: Tells whether a file is one.
    """
    what = "--out" if suffix else "the path"
    if (suffix and path.suffix.lower() != suffix) or not path.resolve().parent.is_dir():
        kind = f"a {suffix} file" if suffix else "a file"
        raise InputError(f"{what} must be {kind} in a folder that exists; found {path}")
    if not path.exists():
        return
    if not path.is_file() or (path.stat().st_size and not is_own(path)):
        raise InputError(
            f"{what} would overwrite {path}, which is not {own}. Choose another name, or remove it."
        )
    if not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only. Choose another name for {what}.")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file's content whole, or not at all."""
    with replacing(path) as file:
        file.write(content)


def checksum(description: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """SHA-256 of the description, then of each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(json.dumps(description).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def require_sound(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Raise a `ValueError` unless a file's content matches its checksum, which is taken out."""
    if description.pop("checksum") != checksum(description, tensors):
        raise ValueError("its content does not match its checksum")


def write_tensors(path: Path, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write tensors and their description, with a checksum."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    description = description | {"checksum": checksum(description, tensors)}
    write_atomically(path, safetensors.torch.save(tensors, {_KEY: json.dumps(description)}))


def write(
    predictor: "Predictor",
    path: Path,
    finished: bool = True,
    training: dict[str, Any] | None = None,
    training_tensors: dict[str, Tensor] | None = None,
) -> None:
    """Write a model file or, with the state of training, a checkpoint."""
    description = {"format_version": FORMAT_VERSION, "kind": predictor.kind}
    description |= {"finished": finished, "training": training} | predictor.description()
    tensors = predictor.state_dict()
    del tensors[_DESCRIPTION]
    tensors |= {_EXTRA + name: tensor for name, tensor in (training_tensors or {}).items()}
    write_tensors(path, description, tensors)


def is_model_file(path: Path) -> bool:
    """Tell whether a file is one of our models, and no checkpoint."""
    try:
        return not json.loads(contents(path)[0])["training"]
    except _MALFORMED:
        return False


def contents(path: Path) -> tuple[str, dict[str, Tensor]]:
    """Read the description, as JSON, and the tensors of one of our files."""
    try:
        with safe_open(path, "pt") as file:
            if _KEY not in (metadata := file.metadata() or {}):
                raise InputError(f"{path} is not a dcgp_cuda model: it has no description")
            names = file.keys()
            return metadata[_KEY], {name: file.get_tensor(name).clone() for name in names}
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}, which is damaged or no model: {error}") from error


@contextmanager
def as_damage(path: Path) -> Iterator[None]:
    """Within this, an error that a wrong value would cause is put down to the file."""
    try:
        yield
    except _MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(". ")
        raise InputError(
            f"cannot read {path}, which is damaged: {cause}. Copy it anew, or train again."
        ) from error


def read(path: Path, kinds: Sequence[type[P]]) -> Contents[P]:
    """Read a file of any format version onto the CPU, if it is sound and of one of these kinds."""
    if path.name == MEMORY_FILE:
        raise InputError(f"{path} holds no model. Open its folder, or {MODEL_FILE} beside it.")
    text, tensors = contents(path)
    with as_damage(path):
        description = json.loads(text)
        version, name = description["format_version"], description["kind"]
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version!r}, and this release reads up to version "
            f"{FORMAT_VERSION}; upgrade dcgp_cuda"
        )
    if not (kind := next((each for each in kinds if each.kind == name), None)):
        raise InputError(
            f"cannot read {path}: it holds the run of a {name}, and no {kinds[0].kind}"
        )
    with as_damage(path):
        if version > 1 or "checksum" in description:
            require_sound(description, tensors)
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise ValueError(f"{name} holds NaN or infinity")
        description, tensors = upgraded(description, tensors)
        own = {name: t for name, t in tensors.items() if not name.startswith(_EXTRA)}
        extra = {name.removeprefix(_EXTRA): t for name, t in tensors.items() if name not in own}
        predictor = kind.described(description, own)
        predictor.load_state_dict(own | {_DESCRIPTION: predictor.get_extra_state()})
        training = description["training"] or {}
        settings = kind.settings_type(**training["settings"]) if training else None
    return Contents(predictor.eval(), description["finished"], settings, training, extra)


def model_file(path: str | Path) -> Path:
    """Find the model file: the path itself, or the one in the run folder that it names."""
    file = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
    if not file.exists():
        raise InputError(f"there is no model at {path}: {file} does not exist")
    return file
