"""Pictures of more than 8 bits, which Pillow's own conversions would cut or clip."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from ..errors import InputError
from ..limits import MAX_PICTURE_PIXELS
from .scale import BYTE, WORD

GREY = "F", "I", "I;16", "I;16L", "I;16B", "I;16N"  # Pillow's modes for deep grey
# Pillow holds colour in 8 bits. For each raw mode of PNG that reads the high bytes of 16, this has
# one that reads the low bytes. Under ARGB, the second of a pixel's four bytes is red.
_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L", "LA;16B": "ARGB"}


class Decoded(NamedTuple):
    """A picture at its own size and on its own scale: upright, and on white where transparent.

    Attributes:
        values: (C, H, W), as uint8 if `white` is 255, and otherwise as float32.
        white: The value that a viewer shows as white.
    """

    values: np.ndarray
    white: float


def too_many_pixels() -> InputError:
    """Make the error for a picture that is over the limit."""
    return InputError(f"it has more than the limit of {MAX_PICTURE_PIXELS:,} pixels")


def too_many_frames(count: int) -> InputError:
    """Make the error for an animation or a stack of pages."""
    return InputError(
        f"it has {count} pages or frames, and a picture must have one. Save the one that you "
        "mean, or give them as the bands of one page or the channels of an (N, C, H, W) array."
    )


def on_white(
    colours: np.ndarray, alpha: np.ndarray, white: float, premultiplied: bool = False
) -> np.ndarray:
    """Lay (C, H, W) colours with an (H, W) alpha, both on the scale of `white`, over white."""
    full = np.float32(white)
    if premultiplied:
        return np.minimum(colours + (full - alpha), full)
    return full - (full - colours) * (alpha / full)


def _deep_colour_mode(picture: Image.Image) -> str | None:
    """The raw mode of a PNG or PPM file with 16 bits of colour, if it has not been loaded yet."""
    if not (tiles := getattr(picture, "tile", None)) or not getattr(picture, "filename", None):
        return None
    codec, _, _, args = tiles[0]
    mode = str(args[0] if isinstance(args, tuple) else args)
    if codec == "ppm" and mode == "RGB" and args[1] > BYTE:
        return "RGB;16B"
    return mode if mode in _LOW_BYTES else None


def white_of(picture: Any) -> float:
    """Give the value that a viewer shows as white in a Pillow image."""
    if picture.mode in GREY:
        twelve = getattr(picture, "tag_v2", {}).get(BITSPERSAMPLE) == (12,)
        return 1 if picture.mode == "F" else 4095 if twelve else WORD
    if not _deep_colour_mode(picture):
        return BYTE
    return picture.tile[0].args[1] if picture.format == "PPM" else WORD


def _bytes_under(picture: Any, raw_mode: str) -> np.ndarray:
    """From a fresh copy, since a loaded picture has forgotten its depth."""
    with Image.open(picture.filename, formats=[picture.format]) as copy:
        for index, tile in enumerate(copy.tile):
            codec = "raw" if tile.codec_name == "ppm" else tile.codec_name
            copy.tile[index] = tile._replace(codec_name=codec, args=raw_mode)
        values = np.asarray(ImageOps.exif_transpose(copy), np.float32)
    return values[..., [0, 0, 0, 2]] if raw_mode == "ARGB" else values


def decoded(picture: Image.Image) -> Decoded:
    """Give every level of a Pillow image whose white is not 255."""
    white = white_of(picture)
    if mode := _deep_colour_mode(picture):
        values = 256 * _bytes_under(picture, mode) + _bytes_under(picture, _LOW_BYTES[mode])
    else:
        values = np.asarray(ImageOps.exif_transpose(picture), np.float32)[..., None]
    if getattr(picture, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0:  # zero is white
        values = np.float32(white) - values
    if (clear := picture.info.get("transparency")) is not None:
        values = np.where((values == clear).all(2, keepdims=True), np.float32(white), values)
    planes = values.transpose(2, 0, 1)
    planes = on_white(planes[:3], planes[3], white) if len(planes) == 4 else planes
    return Decoded(np.ascontiguousarray(planes), white)
