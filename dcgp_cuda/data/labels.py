"""What is to be learnt of each image: a class, or a row of numbers."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import InputError

_LISTED = 12  # in a summary
_MANY_CLASSES = 20


def as_array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def as_labels(labels: Any, count: int) -> dict[str, Any]:
    """The `labels` and `columns` of so many images.

    Strings, a column of whole numbers and one-hot rows are (N,) classes. All else is (N, columns).
    """
    if labels is None:
        return {"labels": None}
    array: Any = as_array(labels)
    if array.ndim not in (1, 2) or len(array) != count or not array.size:
        raise InputError(
            f"expected one label, or a row of them, for each of {count} images; "
            f"found shape {array.shape}"
        )
    array, name = array.reshape(count, -1), getattr(labels, "name", None)  # that of a Series
    columns = tuple(getattr(labels, "columns", [name] if name else range(array.shape[1])))
    if array.dtype.kind == "O" and all(isinstance(value, Real | np.bool_) for value in array.flat):
        array = np.array(array.tolist())
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8")
    text = array.dtype.kind == "U" or all(isinstance(value, str) for value in array.flat)
    if text and len(columns) == 1:
        return {"labels": array[:, 0].astype(str), "columns": columns}
    if array.dtype.kind not in "buif" or not np.isfinite(array).all():
        raise InputError("labels must be numbers, or one string for each image, with none missing")
    if len(columns) == 1 and not (array % 1).any() and abs(array + 0.0).max() < 2**63:
        return {"labels": array[:, 0].astype(np.int64), "columns": columns}
    one_hot = np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()
    return {"labels": array.argmax(1) if one_hot else array.astype(np.float64), "columns": columns}


def as_numbers(labels: np.ndarray, columns: Sequence[Any], source: str) -> np.ndarray:
    """(N, columns), from what `as_labels` gave."""
    if labels.ndim == 2:
        return labels
    if len(columns) > 1:  # they were one-hot
        keys = columns if labels.dtype.kind == "U" else range(len(columns))
        return (labels[:, None] == np.array(keys)).astype(np.float64)
    try:
        return np.asarray_chkfinite(labels.astype(np.float64))[:, None]
    except ValueError as error:
        raise InputError(
            f"this likelihood needs numbers, and {source} has classes such as "
            f"{str(max(labels))!r}. Give a column "
            "of numbers for each target or label, or use the softmax."
        ) from error


def column_names(columns: Sequence[Any]) -> list[str]:
    """Those that have none are y, or y1, y2, …"""
    if all(isinstance(name, str) for name in columns):
        return list(columns)
    return ["y"] if len(columns) == 1 else [f"y{i}" for i in range(1, len(columns) + 1)]


def columns_for(names: Sequence[Any], columns: Sequence[Any]) -> list[int]:
    """Where a model's `names` are among the data's columns: by name, or else in their order."""
    if set(names) <= set(columns):
        return [columns.index(name) for name in names]
    if len(names) == len(columns) and set(names).isdisjoint(columns):
        return list(range(len(names)))
    raise InputError(f"the model predicts {list(names)}, and the data has {list(columns)}")


def listed(items: list[str]) -> str:
    return ", ".join(items if len(items) <= _LISTED else [*items[: _LISTED - 2], "…", items[-1]])


def described(labels: np.ndarray, columns: Sequence[Any]) -> list[str]:
    """For the summary of a run's data."""
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all():
        sums = zip(columns, labels.sum(0), strict=True)
        return [f"Labels: {listed([f'{name} ({count:,.0f})' for name, count in sums])}"]
    if labels.ndim == 2:
        spans = zip(column_names(columns), labels.min(0), labels.max(0), strict=True)
        return [f"Targets: {listed([f'{name} ({a:.4g} to {b:.4g})' for name, a, b in spans])}"]
    classes, counts = np.unique(labels, return_counts=True)
    items = [f"{label} ({count:,})" for label, count in zip(classes, counts, strict=True)]
    lines = [f"{len(classes):,} classes: {listed(items)}"]
    if len(classes) > _MANY_CLASSES and all(str(c).removeprefix("-").isdigit() for c in classes):
        lines.append(
            f"Each of these {len(classes):,} numbers is a class of its own, in no order. "
            "For a continuous target, give --likelihood gaussian."
        )
    return lines
