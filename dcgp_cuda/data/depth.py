"""Pictures of more than 8 bits, which Pillow's own conversions would cut or clip."""

import re
import sys

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from .scale import BYTE, WORD

GREY = "F", "I", "I;16", "I;16L", "I;16B", "I;16N"
_OTHER_END = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def _low_bytes(picture: Image.Image) -> str | None:
    """Pillow reads only the high bytes of 16-bit colour. This raw mode reads the low ones."""
    if not (tiles := getattr(picture, "tile", None)) or not getattr(picture, "filename", None):
        return None
    stored = tiles[0].args[0] if isinstance(tiles[0].args, tuple) else tiles[0].args
    if stored == "LA;16B":
        return "ARGB"  # so that the second of each pixel's four bytes is red
    match = re.fullmatch(r"(RGB[AX]?;16)([BLN])", str(stored))
    return match[1] + _OTHER_END[match[2]] if match else None


def white_of(picture: Image.Image) -> float:
    """The value that a viewer shows as white."""
    if picture.mode not in GREY:
        return WORD if _low_bytes(picture) else BYTE
    if picture.mode == "F":
        return 1
    return 4095 if getattr(picture, "tag_v2", {}).get(BITSPERSAMPLE) == (12,) else WORD


def _colour(picture: Image.Image) -> np.ndarray:
    """(H, W, 3 or 4). Each half comes from a fresh copy, as a loaded picture forgets its depth."""

    def half(raw: str | None) -> np.ndarray:
        with Image.open(picture.filename, formats=[picture.format]) as copy:  # type: ignore[attr-defined, list-item]
            if raw:
                copy.tile = [
                    tile._replace(args=(raw, *tile.args[1:]) if type(tile.args) is tuple else raw)
                    for tile in copy.tile
                ]
            return np.asarray(ImageOps.exif_transpose(copy), np.float32)

    low = half(raw := _low_bytes(picture))
    return 256 * half(None) + (low[..., [0, 0, 0, 2]] if raw == "ARGB" else low)


def levels(picture: Image.Image) -> np.ndarray:
    """(C, H, W) floats on the picture's own scale: upright, and on white where transparent."""
    white = np.float32(white_of(picture))
    if picture.mode in GREY:
        values = np.asarray(ImageOps.exif_transpose(picture), np.float32)[..., None]
    else:
        values = _colour(picture)
    if getattr(picture, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0:  # zero is white
        values = white - values
    if (clear := picture.info.get("transparency")) is not None:
        values = np.where((values == clear).all(2, keepdims=True), white, values)
    if values.shape[2] == 4:
        values = white - (white - values[..., :3]) * (values[..., 3:] / white)
    return np.ascontiguousarray(values.transpose(2, 0, 1))
