"""Tells a damaged model file from a sound one. Each check raises ValueError."""

import hashlib
import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Rule = Callable[[Any], bool]


def checksum(description: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """SHA-256 of the description, then of each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(json.dumps(description).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def check_values(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")


def _a(*types: type) -> Rule:
    return lambda value: type(value) in types


def _whole(value: Any) -> bool:
    return type(value) is int and value >= 0


def _amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _optional(rule: Rule) -> Rule:
    return lambda value: value is None or rule(value)


def _list_of(rule: Rule) -> Rule:
    return lambda values: type(values) is list and bool(values) and all(map(rule, values))


def _labels(values: Any) -> bool:
    return _list_of(_a(str, int, float, bool))(values) and len(set(values)) == len(values)


def _pixel_range(values: Any) -> bool:
    low, high, are_bytes = values
    return _amount(high - low) and type(are_bytes) is bool


# Format 1 has no checksum, so its description is checked by key, at any depth.
_FORMAT_1: dict[str, Rule] = {
    **dict.fromkeys(("inducing", "channels", "width", "side_layer", "sides"), _whole),
    **dict.fromkeys(("batch_size", "samples", "shift", "cutout", "seed"), _whole),
    **dict.fromkeys(("learning_rate", "kl_weight", "validation", "seconds"), _amount),
    **dict.fromkeys(("positions", "resizes", "whiten", "flip"), _a(bool, int)),
    **dict.fromkeys(("data", "trained_on"), _a(str)),
    **dict.fromkeys(("inputs", "targets"), _list_of(_a(str))),
    **dict.fromkeys(("steps", "image_size"), _optional(_whole)),
    "layers": _a(str, int),
    "minutes": _optional(_amount),
    "training": _optional(lambda value: {"settings", "data", "seconds"} <= value.keys()),
    "image_shape": _list_of(_whole),
    "pixel_range": _pixel_range,
    "classes": _labels,
}


def check_description(description: dict[str, Any]) -> None:
    """Of format 1."""
    for key, value in description.items():
        if key in _FORMAT_1 and not _FORMAT_1[key](value):
            raise ValueError(f"its description has {key} = {value!r:.80}")
        if isinstance(value, dict):
            check_description(value)


def check_tensors(model: nn.Module, tensors: dict[str, Tensor], is_checkpoint: bool) -> None:
    """Of format 1: what no file that training wrote can hold, or lack."""
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() and not name.startswith("training."):
            raise ValueError(f"{name} is of type {tensor.dtype}")
        if name.endswith(".std") and (tensor <= 0).any():
            raise ValueError(f"{name} holds a deviation that is not positive")
        if name.startswith(("training.count", "training.adam.second")) and (tensor < 0).any():
            raise ValueError(f"{name} is negative")
    if is_checkpoint:
        sizes = {"training.count": 1}
        for name, parameter in model.named_parameters():
            for part in "first", "second", "age":
                sizes[f"training.adam.{part}.{name}"] = 1 if part == "age" else parameter.numel()
        for name, size in sizes.items():
            if tensors[name].numel() != size:
                raise ValueError(f"{name} has {tensors[name].numel()} values, not {size}")
