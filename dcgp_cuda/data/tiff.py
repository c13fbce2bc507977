"""Reads TIFF files by tifffile, with every band and at their own depth."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import InputError
from ..limits import MAX_PICTURE_PIXELS
from .depth import Decoded, on_white, too_many_frames, too_many_pixels
from .scale import BYTE, WORD

_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_ZERO_IS_WHITE, _ZERO_IS_BLACK, _RGB = 0, 1, 2  # values of the tag PhotometricInterpretation
_PREMULTIPLIED, _PLAIN_ALPHA = 1, 2  # values of the tag ExtraSamples
# For each value of the tag Orientation: whether to transpose, and then the axes to reverse
_TURNS = {
    2: (False, (2,)),
    3: (False, (1, 2)),
    4: (False, (1,)),
    5: (True, ()),
    6: (True, (2,)),
    7: (True, (1, 2)),
    8: (True, (1,)),
}


def is_tiff(path: Path) -> bool:
    """Say whether a file begins as a TIFF does, whatever its name."""
    with path.open("rb") as file:
        return file.read(4) in _SIGNATURES


def _main_image(file: Any) -> Any:
    """The first page or, where ImageJ or OME-TIFF marks the pages as channels, all of them."""
    first, others = file.pages.first, file.pages[1:]
    area = first.imagewidth * first.imagelength
    if all(page.imagewidth * page.imagelength < area for page in others):  # thumbnails
        return first
    if len(file.series) == 1 and sorted(file.series[0].axes) == ["C", "X", "Y"]:
        return file.series[0]
    raise too_many_frames(len(file.pages))


def _bands(image: Any, page: Any) -> np.ndarray:
    """(C, H, W), upright."""
    if not set(image.axes) <= set("CSYX"):
        raise too_many_frames(page.imagedepth)
    values = np.moveaxis(image.asarray(maxworkers=1), [*map(image.axes.index, "YX")], (-2, -1))
    values = values.reshape(-1, *values.shape[-2:])
    transposes, reversed_axes = _TURNS.get(page.tags.valueof("Orientation"), (False, ()))
    return np.flip(values.swapaxes(1, 2) if transposes else values, reversed_axes)


def _white(dtype: np.dtype, bits: int) -> float:
    if dtype.kind == "f":
        return 1
    if dtype.kind == "i":
        return 127 if bits == 8 else WORD
    return min(2**bits - 1, WORD)


def _pillow_image(bands: np.ndarray, premultiplied: bool) -> Image.Image:
    """From one to four bands of bytes. Two or four end with an alpha."""
    mode = ("L", "LA", "RGB", "RGBA")[len(bands) - 1]
    content, size = bands.transpose(1, 2, 0).tobytes(), bands.shape[:0:-1]
    return Image.frombytes(mode, size, content, "raw", "RGBa" if premultiplied else mode)


def _decoded(bands: np.ndarray, page: Any, in_bytes: bool) -> Decoded | Image.Image:
    if bands.dtype.kind not in "uif":
        raise InputError(f"its pixels must be real numbers; found {bands.dtype}")
    white, colours = _white(bands.dtype, page.bitspersample), 3 if page.photometric == _RGB else 1
    kinds = dict(enumerate(page.extrasamples, colours))
    alphas = [band for band, kind in kinds.items() if kind in (_PREMULTIPLIED, _PLAIN_ALPHA)]
    premultiplied = bool(alphas) and kinds[alphas[0]] == _PREMULTIPLIED
    if in_bytes and colours == 3 and bands.dtype == np.uint16 and white == WORD:
        bands, white = (bands >> 8).astype(np.uint8), BYTE  # as Pillow does with a deep PNG
    bands = bands.astype(np.uint8 if white == BYTE else np.float32)
    if page.photometric == _ZERO_IS_WHITE:
        bands[0] = white - bands[0]

    # Bytes of grey or of colour are put on white, and turned grey, as in every other format.
    is_plain = len(bands) in (1, 3) and not alphas
    has_one_alpha = alphas == [colours] == [len(bands) - 1] and (colours == 3 or not premultiplied)
    if white == BYTE and (is_plain or has_one_alpha):
        return _pillow_image(bands, premultiplied)
    if alphas:
        shown = on_white(bands[:colours], bands[alphas[0]], white, premultiplied)
        bands[:colours] = shown.round() if white == BYTE else shown
    return Decoded(np.delete(bands, alphas, 0), white)


def read(path: Path, in_bytes: bool) -> Decoded | Image.Image | None:
    """Decode a TIFF: upright, and on white where it marks a band as alpha.

    Args:
        path: The file.
        in_bytes: Whether it is for a model of bytes.

    Returns:
        A Pillow image for bytes of grey or of colour, and otherwise its bands. None for a palette,
        CMYK, YCbCr or fewer than 8 bits, whose colours Pillow converts.
    """
    import tifffile  # slow to import

    try:
        with tifffile.TiffFile(path) as file:
            if not len(file.pages):
                raise InputError("it is a TIFF without any image")
            image, page = _main_image(file), file.pages.first
            area = page.imagewidth * page.imagelength
            if area > MAX_PICTURE_PIXELS or image.size > 4 * MAX_PICTURE_PIXELS:
                raise too_many_pixels()
            has_bands = page.photometric in (_ZERO_IS_WHITE, _ZERO_IS_BLACK, _RGB)
            if not has_bands or page.bitspersample < 8:
                return None
            return _decoded(_bands(image, page), page, in_bytes)
    except (RuntimeError, LookupError, TypeError, ZeroDivisionError, struct.error) as error:
        raise InputError(f"it is a damaged TIFF: {error}") from error
