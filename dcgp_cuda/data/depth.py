"""Pictures of more than 8 bits, which Pillow's own conversions would cut or clip."""

import re
import sys
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from .scale import BYTE, WORD

GREY = "F", "I", "I;16", "I;16L", "I;16B", "I;16N"
_OTHER_END = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def _halves(picture: Image.Image) -> tuple[str, str] | None:
    """Pillow holds colour in 8 bits. These raw modes read the high and the low bytes of 16."""
    if not (tiles := getattr(picture, "tile", None)) or not getattr(picture, "filename", None):
        return None
    codec, _, _, args = tiles[0]
    stored = str(args[0] if isinstance(args, tuple) else args)
    if codec == "ppm" and stored == "RGB" and args[1] > BYTE:
        stored = "RGB;16B"
    if stored == "LA;16B":
        return stored, "ARGB"  # so that the second of each pixel's four bytes is red
    match = re.fullmatch(r"(RGB[AX]?;16)([BLN])", stored)
    return (stored, match[1] + _OTHER_END[match[2]]) if match else None


def white_of(picture: Any) -> float:
    """The value that a viewer shows as white."""
    if picture.mode in GREY:
        twelve = getattr(picture, "tag_v2", {}).get(BITSPERSAMPLE) == (12,)
        return 1 if picture.mode == "F" else 4095 if twelve else WORD
    if not _halves(picture):
        return BYTE
    return picture.tile[0].args[1] if picture.format == "PPM" else WORD


def _half(picture: Any, raw: str) -> np.ndarray:
    """From a fresh copy, since a loaded picture has forgotten its depth."""
    with Image.open(picture.filename, formats=[picture.format]) as copy:
        for index, tile in enumerate(copy.tile):
            args = (raw, *tile.args[1:]) if isinstance(tile.args, tuple) else raw
            plain = tile._replace(codec_name="raw", args=raw)
            copy.tile[index] = plain if tile.codec_name == "ppm" else tile._replace(args=args)
        values = np.asarray(ImageOps.exif_transpose(copy), np.float32)
    return values[..., [0, 0, 0, 2]] if raw == "ARGB" else values


def levels(picture: Image.Image) -> np.ndarray:
    """(C, H, W) floats on the picture's own scale: upright, and on white where transparent."""
    white = np.float32(white_of(picture))
    if halves := _halves(picture):
        values = 256 * _half(picture, halves[0]) + _half(picture, halves[1])
    else:
        values = np.asarray(ImageOps.exif_transpose(picture), np.float32)[..., None]
    if getattr(picture, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0:  # zero is white
        values = white - values
    if (clear := picture.info.get("transparency")) is not None:
        values = np.where((values == clear).all(2, keepdims=True), white, values)
    if values.shape[2] == 4:
        values = white - (white - values[..., :3]) * (values[..., 3:] / white)
    return np.ascontiguousarray(values.transpose(2, 0, 1))
