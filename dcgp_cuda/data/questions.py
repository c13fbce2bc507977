"""Asks about data that could be meant in two ways, and applies the answers that `Reading` has."""

from dataclasses import replace

import numpy as np

from ..errors import InputError
from . import signals
from .arrays import is_signal
from .images import Images
from .labels import Labels, plain_spelling
from .parts import Reading

_MEANINGS = {"unknown": np.nan, "negative": 0.0, "positive": 1.0}  # of a label of −1
_BLOCK_VALUES = 1 << 24  # of signals that are searched for stray values together


def _ask_about_minus_one(data: Images, reading: Reading) -> None:
    labels = data.require_labels()
    values = set(np.unique(labels[~np.isnan(labels)]).tolist())
    if labels.ndim == 1 or labels.shape[1] == 1:
        # In one column, −1 and 1 are two classes, and a softmax that was asked for settles it.
        doubtful = values == {-1, 0, 1} and reading.numeric is not False
    else:
        doubtful = -1 in values and values <= {-1, 0, 1}
    if doubtful:
        raise InputError(
            f"what does −1 mean among the labels of {data.name}? Give --minus-one, or minus_one= "
            "in Python: 'unknown' leaves those labels out, 'negative' and 'positive' make them 0 "
            "and 1, and 'keep' makes −1 a class or a value like the others."
        )


def _with_minus_one_settled(data: Images, reading: Reading) -> Images:
    labels = data.require_labels()
    if labels.dtype.kind not in "if" or not (labels == -1).any():
        return data
    if reading.minus_one is None and reading.asks:
        _ask_about_minus_one(data, reading)
    if reading.minus_one not in _MEANINGS:
        return data
    values = np.where(labels == -1, _MEANINGS[reading.minus_one], labels)
    known = np.isfinite(values).reshape(len(data), -1).sum(1) > 0
    if not known.any():
        raise InputError(f"every label in {data.name} is unknown")
    return data.with_labels(Labels(values[known].astype(labels.dtype), data.columns, known))


def _spelt(names: np.ndarray, what: str, data: Images, reading: Reading) -> np.ndarray:
    distinct, inverse = np.unique(names, return_inverse=True)
    if reading.spelling == "merge":
        return np.array([plain_spelling(name) for name in distinct])[inverse]
    if reading.spelling is None and reading.asks:
        first: dict[str, str] = {}
        for name in distinct.tolist():
            if (other := first.setdefault(plain_spelling(name), name)) != name:
                raise InputError(
                    f"are {other!r} and {name!r} in {data.name} one {what}, or two? Give "
                    "--spelling merge or --spelling keep, or spelling= in Python."
                )
    return names


def _refuse_stray_values(data: Images) -> None:
    step = max(1, _BLOCK_VALUES // (data.shape[0] * data.shape[2]))
    for start in range(0, len(data), step):
        block = data[start : start + step].images
        if place := signals.find_stray(block):
            row, channel, sample = place
            raise InputError(
                f"signal {start + row} of {data.name} has {block[row, channel, 0, sample]:g} at "
                f"sample {sample} of channel {channel}, {signals.STRAY_ADVICE}"
            )


def settled(data: Images, reading: Reading) -> Images:
    """Deal with stray values in signals, labels of −1, and near-equal names.

    Args:
        data: Images as a reader gave them.
        reading: The user's answers, if any.

    Returns:
        The images with those answers applied, and recorded in their `reading`.

    Raises:
        InputError: An answer is needed. The message names the option that gives it.
    """
    if data.labels is None:
        return data
    own = data.reading  # data that was read before has its answers with it
    answers = replace(
        own,
        minus_one=reading.minus_one or own.minus_one,
        spelling=reading.spelling or own.spelling,
        keep_outliers=reading.keep_outliers or own.keep_outliers,
        numeric=own.numeric if reading.numeric is None else reading.numeric,
        asks=reading.asks and own.asks,
    )
    if is_signal(data.shape) and answers.asks and not answers.keep_outliers:
        _refuse_stray_values(data)
    data = _with_minus_one_settled(data, answers)
    # The names of one-hot columns are not typed row by row, and `with_numbers` needs them.
    if data.require_labels().dtype.kind == "U" and len(data.columns) < 2:
        data = replace(data, labels=_spelt(data.classes(), "class", data, answers))
    if data.groups is not None:
        data = replace(data, groups=_spelt(data.groups, "group", data, answers))
    return replace(data, reading=replace(answers, asks=False))
