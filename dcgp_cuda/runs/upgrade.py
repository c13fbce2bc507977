"""Brings files of earlier format versions up to today's, as they load. Nothing else knows them."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Description = dict[str, Any]
Tensors = dict[str, Tensor]
Rule = Callable[[Any], bool]


def _list_of(*types: type) -> Rule:
    return lambda value: type(value) is list and {type(each) for each in value} <= {*types}


def _amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


# Version 1 has no checksum, so what no constructor would refuse is checked by key.
_VERSION_1_RULES: dict[str, Rule] = {
    "classes": lambda names: _list_of(str, int, float, bool)(names) and len({*names}) == len(names),
    "inputs": _list_of(str),
    "targets": _list_of(str),
    "sides": lambda count: type(count) is int and count >= 0,
    "image_shape": _list_of(int),
    "pixel_range": lambda ends: _amount(ends[1] - ends[0]) and type(ends[2]) is bool,
    "resizes": lambda value: type(value) is bool,
    "training": lambda run: run is None or (_amount(run["seconds"]) and type(run["data"]) is str),
}


def _check_version_1(description: Description, tensors: Tensors) -> None:
    """Raise a `ValueError` for what no file that training wrote can hold, or lack."""
    for key, is_sound in _VERSION_1_RULES.items():
        if key in description and not is_sound(description[key]):
            raise ValueError(f"its description has {key} = {description[key]!r:.80}")
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() and not name.startswith("training."):
            raise ValueError(f"{name} is of type {tensor.dtype}")
        if name.endswith(".std") and (tensor <= 0).any():
            raise ValueError(f"{name} holds a deviation that is not positive")
        if name.startswith(("training.count", "training.adam.second")) and (tensor < 0).any():
            raise ValueError(f"{name} is negative")
    if not description["training"]:
        return
    sizes = {"training.count": 1}
    for name, tensor in tensors.items():
        if name.startswith("model.") and not name.endswith(("mean_filter", "mean_map")):
            for part in "first", "second", "age":
                sizes[f"training.adam.{part}.{name}"] = 1 if part == "age" else tensor.numel()
    for name, size in sizes.items():
        if tensors[name].numel() != size:
            raise ValueError(f"{name} has {tensors[name].numel()} values, not {size}")


def _fill(values: dict[str, Any], **defaults: Any) -> None:
    for name, default in defaults.items():
        if values.get(name) is None:
            values[name] = default


def _fill_optional_keys(description: Description) -> None:
    """Say what versions 1 and 2 meant by a key that they left out."""
    run = description["training"]
    if run:
        run["search_seconds"] = 0.0
        _fill(run["settings"], kernel="rbf")
        if not run["settings"].get("minutes"):
            _fill(run["settings"], steps=10_000)
    if description["kind"] == "regressor":
        _fill(description, trained_on="", trained_on_more=False, finished=not run)
        _fill(description["shape"], kernel="rbf")
        return
    description.setdefault("white", 255)  # null has a meaning of its own
    _fill(description, resizes=False, pads=False, marks=None, trained_on="", aside=[], reading={})
    _fill(description, kl_weight=None, mirror=False, temperature=1.0, centre=False)
    _fill(description["architecture"], normalise=False, smoothing=0.0, kernel="rbf", ard=False)
    if run:
        _fill(run["settings"], optimiser="adam", balance=False, precision="float32", mean_rate=1.0)
        _fill(run["settings"], centre=False, log_targets=False)
        run["settings"] |= description["architecture"]  # version 1 left its defaults open


def _renamed(name: str) -> str:
    name = re.sub(r"\.(log_lengthscale|log_variance)$", r".kernel.\1", name)
    name = re.sub(r"\.log_reach$", ".log_position_lengthscale", name)
    name = re.sub(r"^model\.likelihood\.(centre|scale)$", r"task.\1", name)
    return re.sub(r"^(training\.(?:adam\.\w+|muon))\.model\.", r"\1.", name)


def _join_statistics(tensors: Tensors) -> None:
    for name in [name for name in tensors if name.endswith(".normalise.mean")]:
        layer = name.removesuffix(".normalise.mean")
        both = tensors.pop(name), tensors.pop(f"{layer}.normalise.var")
        tensors[f"{layer}.running_statistics"] = torch.stack(both)


def _split_novelty(tensors: Tensors, classes: int) -> None:
    """One score both flagged and distrusted, in all classes alike. It serves as each of today's."""
    gaussians = [f"{sign}.{part}" for sign in ("early", "late") for part in ("centre", "whitener")]
    score = {
        n: tensors.pop(f"model.novelty.{n}") for n in (*gaussians, "middle", "weight", "limit")
    }
    for name, tensor in (score | {"offsets": torch.zeros(classes, 3)}).items():
        tensors[f"model.novelty.strict.{name}"] = tensors[f"model.novelty.tolerant.{name}"] = tensor
    # Harmless changes score up to about 3 above the limit, and garbage 6 or more.
    tensors["model.novelty.tolerant.limit"] = score["limit"] + 3


def _add_calibration(description: Description, tensors: Tensors) -> None:
    """A temperature was all of a model's calibration, and it lay in the description."""
    likelihood, count = description["architecture"]["likelihood"], len(description["classes"])
    temperature = torch.tensor(description.pop("temperature"), dtype=torch.float64)
    if likelihood == "gaussian":
        factor, addend = temperature.T
        tensors["task.is_log"] = torch.zeros(count, dtype=torch.bool)
        tensors["task.calibration.factor"] = factor
        tensors["task.calibration.addend"] = addend / tensors["task.scale"].square()
        base_rate = torch.tensor([[0.0], [1.0]]).expand(2, count)
    else:
        shape = (count, 2) if likelihood == "bernoulli" else (count,)
        tensors["task.calibration.temperature"] = temperature
        tensors["task.calibration.floor"] = tensors["task.calibration.bias"] = torch.zeros(shape)
        tensors["task.calibration.base_rate"] = torch.ones(shape) / shape[-1]
        # How common each class was is not in the file. For several labels, it is.
        offset = tensors.get("model.likelihood.offset")
        base_rate = torch.ones(count).double() / count if offset is None else offset.sigmoid()
    description["finished"] = "model.novelty.limit" in tensors
    if description["finished"]:
        tensors["model.novelty.base_rate"] = base_rate
        tensors["model.novelty.samples"] = torch.tensor(4 if description["mirror"] else 8)
        _split_novelty(tensors, 1 if likelihood == "gaussian" else count)


def _fill_later_keys(description: Description) -> None:
    """A file without these keys was trained, and predicts, as they say."""
    if description["kind"] == "regressor":
        _fill(description, samples=256)
        return
    _fill(description, samples=8, bound=None, backbone=None)
    if run := description["training"]:
        _fill(run["settings"], covariance_rate=1.0, kl_warm_up=0.0)


def upgraded(description: Description, tensors: Tensors) -> tuple[Description, Tensors]:
    """Give a file's contents as today's format has them. The description is changed in place."""
    if description["format_version"] == 1:
        _check_version_1(description, tensors)
    if description["format_version"] <= 2:
        _fill_optional_keys(description)
        tensors = {_renamed(name): tensor for name, tensor in tensors.items()}
        _join_statistics(tensors)
        if description["kind"] == "classifier":
            _add_calibration(description, tensors)
    _fill_later_keys(description)
    return description, tensors
