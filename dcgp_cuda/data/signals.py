"""What only signals need: padding to one length, and a check for stray values."""

import re
from typing import Any

import numpy as np

from ..errors import InputError, notify
from .labels import as_array

MIN_SAMPLES = 16  # in an array or a table that is taken for signals
STRAY_ADVICE = (
    "which is far from every other value and would hide them. If it stands for a missing "
    "sample, fill that in. If it is real, give --keep-outliers, or keep_outliers=True in Python."
)
_STRAY_FACTOR = 20  # how many times as far from the median a stray value lies as any other
_MAX_STRAY_VALUES = 3  # distinct ones
_RECURRING = 0.1  # a value in more than this fraction of the signals belongs to them


def is_ragged(values: Any) -> bool:
    """Say whether this is a list of items that differ in shape, or a column that holds signals."""
    if isinstance(values, list | tuple):
        return len({*map(np.shape, values)}) > 1
    if getattr(values, "dtype", None) != np.dtype("O") or values.ndim != 1:
        return False
    shapes = {*map(np.shape, values)}
    return len(shapes) > 1 or any(len(shape) == 1 for shape in shapes)


def stacked(signals: Any) -> np.ndarray:
    """Put signals of unequal lengths into one array.

    Args:
        signals: Arrays that are all (L,), all (C, L) or all (L, C). L is the axis that varies.

    Returns:
        (N, C, L) float32 at the greatest length, with NaN after the end of each signal.
    """
    arrays = [np.atleast_2d(as_array(signal)) for signal in signals]
    if len({len(array) for array in arrays}) > 1:
        arrays = [array.T for array in arrays]
    for index, array in enumerate(arrays):
        if array.ndim != 2 or len(array) != len(arrays[0]) or array.dtype.kind not in "buif":
            raise InputError(
                "images in a list must have one shape, and signals may differ only in length; "
                f"item {index} is {array.dtype} of shape {array.shape}"
            )
    shape = len(arrays), len(arrays[0]), max(array.shape[1] for array in arrays)
    result = np.full(shape, np.nan, np.float32)
    for row, array in zip(result, arrays, strict=True):
        row[:, : array.shape[1]] = array
    return result


def filled(signals: np.ndarray) -> np.ndarray:
    """Replace the NaN before and after each signal with its first and its last value.

    Args:
        signals: (N, C, 1, L).

    Returns:
        An array of that shape. A NaN between two values stays.
    """
    known, length = ~np.isnan(signals), signals.shape[3]
    first = known.argmax(3, keepdims=True)
    last = length - 1 - known[..., ::-1].argmax(3, keepdims=True)
    return np.take_along_axis(signals, np.arange(length).clip(first, last), 3)


def with_length(signals: np.ndarray, length: int) -> np.ndarray:
    """Bring (N, C, 1, L) signals to a length: repeat their last value, or cut them and say so."""
    if (signals[..., length:] != signals[..., length - 1 : length]).any():
        notify(f"Signals of more than the model's {length:,} samples are cut to that length")
    return signals[..., np.arange(length).clip(max=signals.shape[3] - 1)]


def _is_placeholder(value: float) -> bool:
    """Whether instruments write this for "no value": −999, 9999.9, or the end of a type's range."""
    return abs(value) >= 32767 or bool(re.fullmatch(r"9{2,}(\.9+)?", f"{abs(value):g}"))


def find_stray(signals: np.ndarray) -> tuple[int, int, int] | None:
    """Look for a value, such as −9999, with a wide gap between it and the rest of its channel.

    Real spikes come in many heights, or in many of the signals, and are not stray.

    Args:
        signals: (N, C, 1, L).

    Returns:
        The signal, the channel and the sample of the first such value, or None.
    """
    for channel, values in enumerate(signals[:, :, 0].swapaxes(0, 1)):
        distances = abs(values - np.median(values))
        farthest = distances.max()
        for _ in range(_MAX_STRAY_VALUES):
            next_farthest = distances.max(initial=0, where=distances < farthest)
            if next_farthest and farthest / _STRAY_FACTOR > next_farthest:
                far = distances >= farthest
                row, sample = np.argwhere(far)[0].tolist()
                recurs = far.any(1).sum() > max(1, _RECURRING * len(values))
                if not recurs or _is_placeholder(values[row, sample]):
                    return row, channel, sample
            farthest = next_farthest
    return None
