"""Brings arrays of images or signals to (N, C, H, W), however they were laid out."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..errors import InputError
from ..limits import MAX_SIDE, require_choice, require_memory
from . import signals
from .labels import as_array

Shape = tuple[int, int, int]  # (C, H, W); a signal is (C, 1, L)
LAYOUTS = "NCHW", "NHWC", "NHW", "NCL", "NLC", "NL"

_MIN_IMAGE_SIDE = 5  # a long array that is thinner than this is a signal
_MAX_SIGNAL_CHANNELS = 64  # of an array that is too long to be an image
_SCALE_JUMP = 30  # between neighbouring rows, which no image has
_HOW_TO_GIVE = "as --layout, as an entry named `layout` in an .npz or as that argument in Python"


def is_signal(shape: Shape) -> bool:
    """Say whether (C, H, W) is the shape of a signal, which is kept as an image one pixel high."""
    return shape[1] == 1 < shape[2]


def resized(images: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Stretch images with Pillow's antialiased bilinear filter.

    Args:
        images: (N, C, H, W), as uint8 or float32.
        size: The new height and width.

    Returns:
        (N, C, *size), of the same type.
    """
    if images.shape[2:] == size:
        return images
    shape = *images.shape[:2], *size
    if len(images) > 1:  # the check takes longer than a picture
        needs = {"Lower image size.": math.prod(shape) * images.itemsize}
        require_memory(needs, torch.device("cpu"))
    result = np.empty(shape, images.dtype)
    for index in np.ndindex(images.shape[:2]):
        plane = Image.fromarray(images[index])
        result[index] = plane.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    return result


def _channels_last(given: tuple[int, ...], shape: Shape | None) -> bool:
    """Whether images of this shape are (H, W, C), going by the expected shape or by looks."""
    if shape is not None and len({*given, *shape}) > 1:
        return given == (*shape[1:], shape[0])  # if neither fits, the caller says so
    if given[1] == 1 and given[2] not in (2, 3, 4):
        return False  # features, (C, 1, 1), or signals, (C, 1, L)
    # Channels are most likely 1 or 3, or else few, or else beside a square.
    first, last = ((c in (1, 3), c <= 4, h == w) for c, h, w in (given, given[::-1]))
    if first != last:
        return last > first
    raise InputError(
        f"are images of shape {given} (C, H, W) or (H, W, C)? Give a layout of 'NCHW' or 'NHWC', "
        f"{_HOW_TO_GIVE}."
    )


def _are_signals(given: tuple[int, ...], shape: Shape | None, layout: str | None) -> bool:
    if len(given) > 3 or layout in ("NCL", "NLC", "NL"):
        return len(given) <= 3
    if shape is not None:
        return is_signal(shape) and given != shape
    if len(given) == 2:
        return given[1] >= signals.MIN_SAMPLES
    if layout is not None or len(given) < 3:
        return False
    short, long = sorted(given[1:])
    is_thin = short < _MIN_IMAGE_SIDE and long >= signals.MIN_SAMPLES
    return is_thin or (long > MAX_SIDE and short <= _MAX_SIGNAL_CHANNELS)


def _as_signals(array: np.ndarray, shape: Shape | None, layout: str | None) -> np.ndarray:
    """(N, C, 1, L). Without a layout, the expected shape tells the axes, or else their lengths."""
    if shape is not None and array.ndim < 2 + (shape[0] > 1):
        array = array[None]
    if array.ndim != 3:
        return array[:, None, None] if array.ndim == 2 else array
    if layout in ("NCL", "NLC"):
        last = layout == "NLC"
    else:
        last = array.shape[1] != shape[0] if shape else array.shape[1] > array.shape[2]
    return (array.swapaxes(1, 2) if last else array)[:, :, None]


def arranged(array: np.ndarray, shape: Shape | None, layout: str | None) -> np.ndarray:
    """Put an array's axes in the order (N, C, H, W), and leave its values as they are.

    The arguments are those of `as_images`.
    """
    given = array.shape
    if array.dtype.kind not in "buif":
        raise InputError(f"images must hold real numbers; found {array.dtype}")
    require_choice("layout", layout or "NCHW", LAYOUTS)
    if _are_signals(given, shape, layout):
        array, layout = _as_signals(array, shape, layout), "NCHW"
    elif shape is not None and array.ndim < 4:
        one_grey = array.ndim == 2 or (shape[0] == 1 and given == (*shape[1:], 1))
        array = array[None] if one_grey or shape[0] > 1 else array
    if array.ndim == 3:
        return array[:, None]
    if array.ndim != 4 or 0 in array.shape[1:]:
        raise InputError(
            "images must be (N, H, W), (N, H, W, C) or (N, C, H, W), and signals (N, C, L) or "
            f"(N, L) with L at least {signals.MIN_SAMPLES}; found {given}"
        )
    if layout == "NHWC" or (layout is None and _channels_last(array.shape[1:], shape)):
        return array.transpose(0, 3, 1, 2)
    return array


def is_finite(array: np.ndarray) -> bool:
    """Say whether an array is free of NaN and infinity, without making another of its size."""
    return not array.size or bool(np.isfinite([array.min(), array.max()]).all())


def _without_nan(array: np.ndarray, may_be_signals: bool) -> np.ndarray:
    if not is_signal(array.shape[1:]):
        hint = " If these are signals padded with NaN, give the layout NCL or NLC."
        raise InputError(
            f"image {np.isfinite(array).all((1, 2, 3)).argmin()} has a NaN or infinite pixel."
            + hint * may_be_signals
        )
    if not is_finite(array := signals.filled(array)):
        row, channel, _, sample = place = tuple(np.argwhere(~np.isfinite(array))[0])
        raise InputError(
            f"signal {row} has {array[place]} at sample {sample} of channel {channel}. NaN may "
            "only pad the ends of a signal: fill in its gaps."
        )
    return array


def as_images(
    images: Any, shape: Shape | None = None, layout: str | None = None, pads: bool = False
) -> np.ndarray:
    """Turn an array or a tensor of images or signals, in any layout, into the one that models take.

    Args:
        images: An array in one of the `LAYOUTS`, or a list of signals of unequal lengths. Signals
            that are shorter than others, or padded with NaN, repeat their last value.
        shape: The (C, H, W) that they must have. With it, one image alone will also do.
        layout: One of the `LAYOUTS`. By default the shape tells.
        pads: Whether signals of another length than `shape` are brought to it, or refused.

    Returns:
        (N, C, H, W), as uint8 if they came so, and otherwise as float32.
    """
    if signals.is_ragged(images):
        images, layout = signals.stacked(images), "NCL"
    array = arranged(given := as_array(images), shape, layout)
    array = np.ascontiguousarray(array, np.uint8 if array.dtype == np.uint8 else np.float32)
    if not is_finite(array):
        array = _without_nan(array, may_be_signals=given.ndim == 3 and shape is None)
    if shape is None or array.shape[1:] == shape:
        return array
    if pads and array.shape[1:3] == shape[:2]:
        return np.ascontiguousarray(signals.with_length(array, shape[2]))
    if is_signal(shape):
        expected = f"signals with (C, L) = {shape[::2]}"
    else:
        expected = f"images with (C, H, W) = {shape}"
    raise InputError(f"expected {expected}; found an array of {given.shape}")


def _require_one_scale(images: np.ndarray) -> None:
    """Rows of (N, H, W) that differ greatly in scale are more likely the channels of signals."""
    if images.dtype == np.uint8 or max(images.shape[1:]) < signals.MIN_SAMPLES:
        return
    along, layout = (2, "NCL") if images.shape[1] <= images.shape[2] else (1, "NLC")
    scales = np.median(images[:200].astype(np.float64).std(along), 0)
    low, high = np.sort([scales[:-1], scales[1:]], 0)
    # The first term passes over flat margins, whose spread is only rounding.
    if ((low > 1e-7 * high) & (high > _SCALE_JUMP * low)).any():
        raise InputError(
            f"are arrays of shape {images.shape[1:]} grey images, or signals whose channels have "
            f"different scales? Give a layout of 'NHW' or {layout!r}, {_HOW_TO_GIVE}."
        )


def layout_notes(given: np.ndarray, shape: Shape) -> list[str]:
    """Say what was guessed about an array that came without a layout, or ask where that is unsafe.

    Args:
        given: The array as it came.
        shape: The (C, H, W) that it was read as.

    Returns:
        A note, or none if the shape left no doubt.
    """
    channels, height, width = shape
    if given.ndim == 2:
        side = math.isqrt(width)
        form = f"(N, {side}, {side})" if side**2 == width else "(N, H, W) or (N, H, W, C)"
        return [
            f"The rows are read as signals, as with the layout NL. If they are images, make "
            f"them {form}."
        ]
    if given.ndim == 3 and is_signal(shape):
        note = (
            f"The arrays are read as signals of {channels} channels. If they are grey images, "
            "give the layout NHW."
        )
        return [note] if channels > 1 else []
    if given.ndim == 3:
        _require_one_scale(given)
        layout = "NCL" if height < width else "NLC"
        note = f"The arrays are read as grey images. If they are signals, give the layout {layout}."
        return [note] if max(height, width) >= 2 * min(height, width) + 1 else []
    if channels in (1, 3) or height == 1:
        return []
    other = "NHWC" if given.shape[1:] == shape else "NCHW"
    return [
        f"The arrays are read as {height}×{width} images of {channels} channels. If their "
        f"channels are at the other end, give the layout {other}."
    ]
