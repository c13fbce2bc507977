"""What is to be learnt of each image: a class, or a row of numbers."""

import re
import unicodedata
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..errors import InputError

_MAX_LISTED = 12  # in a summary
_MANY_CLASSES, _SOME_CLASSES = 20, 5
_UNKNOWN_TEXTS = "", "nan", "NaN"  # the last two are what NumPy and pandas make of a NaN


class Labels(NamedTuple):
    """Labels in the form that `Images` keeps.

    Attributes:
        values: (K,) classes or (K, columns) float64, for the K images that have a label.
        columns: The names of the columns that they came in, or 0, 1, …
        known: (N,) bool, true for those K images.
    """

    values: np.ndarray
    columns: tuple[Any, ...]
    known: np.ndarray


def as_array(values: Any) -> np.ndarray:
    """Turn a tensor on any device, or anything that NumPy takes, into an array."""
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def unmasked(labels: Any) -> np.ndarray:
    """Do as `as_array`, but with None wherever a masked array hides a value."""
    if np.ma.isMaskedArray(labels) and np.ma.is_masked(labels):
        return np.where(np.ma.getmaskarray(labels), np.array(None), labels.data.astype(object))
    return as_array(labels)


def _unknown(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "O":
        import pandas  # slow to import

        return pandas.isna(array) | np.isin(array.astype(str), _UNKNOWN_TEXTS)
    if array.dtype.kind == "U":
        return np.isin(array, _UNKNOWN_TEXTS)
    return np.isnan(array) if array.dtype.kind == "f" else np.zeros(array.shape, bool)


def as_labels(labels: Any, count: int) -> Labels:
    """Tell classes from numbers, and known labels from unknown ones.

    Strings, one column of whole numbers and one-hot rows are classes. All else is columns of
    numbers. None, NaN, an empty string and a masked value are unknown: in a row that has other
    labels they become NaN.

    Args:
        labels: (N,) or (N, columns), as an array, a tensor, a list, a Series or a DataFrame.
        count: N.

    Returns:
        The labels of the images that have any.
    """
    array: Any = unmasked(labels)
    if array.ndim not in (1, 2) or len(array) != count or not array.size:
        raise InputError(
            f"expected one label, or a row of them, for each of {count} images; "
            f"found shape {array.shape}"
        )
    array, name = array.reshape(count, -1), getattr(labels, "name", None)  # that of a Series
    columns = tuple(getattr(labels, "columns", [name] if name else range(array.shape[1])))
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8")
    unknown = _unknown(array)
    known: Any = ~unknown.all(1)
    if not known.any():
        raise InputError("every label is missing")
    array, unknown = array[known], unknown[known]
    if array.dtype.kind == "O" and all(isinstance(v, Real | np.bool_) for v in array[~unknown]):
        array = np.array(np.where(unknown, np.nan, array).tolist())
    is_text = array.dtype.kind == "U" or all(isinstance(value, str) for value in array.flat)
    if is_text and len(columns) == 1:
        return Labels(array[:, 0].astype(str), columns, known)
    if array.dtype.kind not in "buif" or np.isinf(array).any():
        raise InputError("labels must be finite numbers, or one string for each image")
    if len(columns) == 1 and not (array % 1).any() and abs(array + 0.0).max() < 2**63:
        return Labels(array[:, 0].astype(np.int64), columns, known)
    if np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        return Labels(array.argmax(1), columns, known)
    return Labels(array.astype(np.float64), columns, known)


def as_numbers(labels: np.ndarray, columns: Sequence[Any], source: str) -> np.ndarray:
    """Turn labels that were taken for classes back into columns of numbers.

    Args:
        labels: (N,) classes. Labels of (N, columns) are returned as they are.
        columns: The columns that they came in. Several mean that the rows were one-hot.
        source: The data's name, for an error.

    Returns:
        (N, columns) float64.
    """
    if labels.ndim == 2:
        return labels
    if len(columns) > 1:
        keys = columns if labels.dtype.kind == "U" else range(len(columns))
        return (labels[:, None] == np.array(keys)).astype(np.float64)
    try:
        return np.asarray_chkfinite(labels.astype(np.float64))[:, None]
    except ValueError as error:
        raise InputError(
            f"this likelihood needs numbers, and {source} has classes such as "
            f"{str(max(labels))!r}. Give a column of numbers for each target or label, or use "
            "the softmax."
        ) from error


def plain_spelling(name: str) -> str:
    """Give the spelling that near-equal names share.

    That is in lower case, with single plain spaces, without invisible characters, and without a
    full stop, comma or the like at the end. A whole number loses leading zeros and a final ".0".
    """
    text = unicodedata.normalize("NFKC", name).casefold()
    text = " ".join(re.sub("[\u00ad\u200b-\u200f\ufeff]", "", text).split())
    text = text.rstrip(".,;: ") or text
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", text)


def column_names(columns: Sequence[Any]) -> list[str]:
    """Give the names of columns of targets. Columns that have none are y, or y1, y2, …"""
    if all(isinstance(name, str) for name in columns):
        return list(columns)
    return ["y"] if len(columns) == 1 else [f"y{i}" for i in range(1, len(columns) + 1)]


def columns_for(names: Sequence[Any], columns: Sequence[Any]) -> list[int]:
    """Find a model's targets among the data's columns: by name, or else in their order.

    Args:
        names: The model's targets or labels.
        columns: The data's columns.

    Returns:
        For each of the names, its index in `columns`.
    """
    if set(names) <= set(columns):
        return [columns.index(name) for name in names]
    if len(names) == len(columns) and set(names).isdisjoint(columns):
        return list(range(len(names)))
    raise InputError(f"the model predicts {list(names)}, and the data has {list(columns)}")


def listed(items: list[str]) -> str:
    """Join items with commas, and leave out the middle of a long list."""
    if len(items) > _MAX_LISTED:
        items = [*items[: _MAX_LISTED - 2], "…", items[-1]]
    return ", ".join(items)


def description(labels: np.ndarray, columns: Sequence[Any]) -> str:
    """Describe (N,) classes or (N, columns) numbers in one line, for the summary of a run."""
    if labels.ndim == 1:
        classes, counts = np.unique(labels, return_counts=True)
        items = [f"{label} ({count:,})" for label, count in zip(classes, counts, strict=True)]
        return f"{len(classes):,} classes: {listed(items)}"
    if np.isin(labels[~np.isnan(labels)], (0, 1)).all():
        sums = zip(columns, np.nansum(labels, 0), strict=True)
        return f"Labels: {listed([f'{name} ({count:,.0f})' for name, count in sums])}"
    spans = zip(column_names(columns), np.nanmin(labels, 0), np.nanmax(labels, 0), strict=True)
    return f"Targets: {listed([f'{name} ({low:.4g} to {high:.4g})' for name, low, high in spans])}"


def class_notes(classes: np.ndarray, columns: Sequence[Any]) -> list[str]:
    """Say where it was a guess to take labels for classes.

    Whole numbers look like amounts if there are over 20 distinct ones, or at least five that skip
    a number or of which one is ten times as common as another.

    Args:
        classes: (N,) classes.
        columns: The columns that they came in.

    Returns:
        A note, or none.
    """
    if len(columns) > 1:
        return [
            f"The {len(columns)} columns of labels are read as classes, since each row has one 1. "
            "For labels that may occur together, give --likelihood bernoulli."
        ]
    names, counts = np.unique(classes, return_counts=True)
    if len(names) < _SOME_CLASSES or not all(re.fullmatch(r"-?\d+", str(n)) for n in names):
        return []
    numbers = [int(name) for name in names]
    skips = max(numbers) - min(numbers) >= len(numbers)
    if len(names) > _MANY_CLASSES or skips or counts.max() >= 10 * counts.min():
        return [
            f"Each of the {len(names):,} numbers among the labels is a class of its own, in no "
            "order. For an amount, such as an age or a count, give --likelihood gaussian."
        ]
    return []
