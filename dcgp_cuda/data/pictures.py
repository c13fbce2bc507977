"""One picture file as the pixels that a viewer shows."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ..errors import InputError
from ..limits import MOST_PICTURE_BYTES, MOST_PICTURE_PIXELS
from .arrays import Shape, resized
from .files import reading

# Not every format that Pillow knows: some of those run other programs.
_FORMATS = "PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
_DEEP = "I", "I;16", "I;16L", "I;16B", "I;16N"
_GREY = "1", "L", "LA", "F", *_DEEP


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """With only its header read."""
    with reading(path), warnings.catch_warnings(action="ignore"):  # about its size and its EXIF
        if (size := path.stat().st_size) > MOST_PICTURE_BYTES:
            raise InputError(f"it has {size:,} bytes, and the limit is {MOST_PICTURE_BYTES:,}")
        too_large = InputError(f"it has more than the limit of {MOST_PICTURE_PIXELS:,} pixels")
        try:
            with Image.open(path, formats=_FORMATS) as picture:
                if picture.width * picture.height > MOST_PICTURE_PIXELS:
                    raise too_large
                yield picture
        except Image.DecompressionBombError:
            raise too_large from None
        except SyntaxError as error:  # Pillow's word for a broken PNG
            raise InputError(error.msg) from error


def shape_of(picture: Image.Image) -> Shape:
    # The base class's method reads the header alone; a PNG's own would decode the picture.
    on_its_side = Image.Image.getexif(picture).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    on_its_side &= picture.format != "TIFF"  # whose size is upright already
    height, width = picture.size if on_its_side else picture.size[::-1]
    return 1 if picture.mode in _GREY else 3, height, width


def _in_bytes(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip at 255."""
    if picture.mode not in (*_DEEP, "F"):
        return picture
    values, white = np.asarray(picture, np.float32), 1 if picture.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise InputError(
            f"its values run from {values.min():g} to {values.max():g}, not from 0 to {white}. "
            "Give such images as an array."
        )
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def pixels(picture: Image.Image | Path, shape: Shape) -> np.ndarray:
    """(C, H, W) bytes: upright, on white where it is transparent, and stretched to the shape."""
    if shape[0] not in (1, 3):
        raise InputError(f"pictures have 1 or 3 channels, but the model takes {shape[0]}")
    if isinstance(picture, Path):
        with opened(picture) as content:
            return pixels(content, shape)
    picture = _in_bytes(ImageOps.exif_transpose(picture))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    planes = np.atleast_3d(np.asarray(picture.convert("L" if shape[0] == 1 else "RGB")))
    return resized(np.ascontiguousarray(planes.transpose(2, 0, 1))[None], shape[1:])[0]
