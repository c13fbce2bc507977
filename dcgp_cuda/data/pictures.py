"""One picture file as the pixels that a viewer shows."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import InputError
from ..limits import MAX_PICTURE_BYTES, MAX_PICTURE_PIXELS
from . import depth
from .arrays import Shape, resized
from .files import reading
from .scale import BYTE, WORD

# Not every format that Pillow knows: some of those run other programs.
_FORMATS = "PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
_GREY = "1", "L", "LA", *depth.GREY
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow turns colour to grey


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """With only its header read."""
    with reading(path), warnings.catch_warnings(action="ignore"):  # about its size and its EXIF
        if (size := path.stat().st_size) > MAX_PICTURE_BYTES:
            raise InputError(f"it has {size:,} bytes, and the limit is {MAX_PICTURE_BYTES:,}")
        too_large = InputError(f"it has more than the limit of {MAX_PICTURE_PIXELS:,} pixels")
        try:
            with Image.open(path, formats=_FORMATS) as picture:
                if picture.width * picture.height > MAX_PICTURE_PIXELS:
                    raise too_large
                yield picture
        except Image.DecompressionBombError:
            raise too_large from None
        except SyntaxError as error:  # Pillow's word for a broken PNG
            raise InputError(error.msg) from error


def common_white(whites: set[float]) -> float:
    """The scale on which pictures of these depths all keep their levels."""
    return next(iter(whites)) if len(whites) == 1 else WORD


def _require_one_frame(picture: Image.Image) -> None:
    """A camera's JPEG may carry a preview, and a TIFF smaller copies. Those are one picture."""
    if picture.format == "MPO" or not getattr(picture, "is_animated", False):
        return
    here, sizes = picture.tell(), []
    for frame in range(picture.n_frames if picture.format == "TIFF" else 0):  # type: ignore[attr-defined]
        picture.seek(frame)
        sizes.append(picture.width * picture.height)
    picture.seek(here)
    if not sizes or max(sizes[1:]) >= sizes[0]:
        raise InputError(
            f"it has {picture.n_frames} pages or frames, and a picture must have one. Save the "  # type: ignore[attr-defined]
            "one that you mean, or give them as the channels of an (N, C, H, W) array."
        )


def _shown(picture: Image.Image, channels: int) -> np.ndarray:
    """(C, H, W) bytes, of a picture that Pillow holds in 8 bits."""
    picture = ImageOps.exif_transpose(picture)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    planes = np.atleast_3d(np.asarray(picture.convert("L" if channels == 1 else "RGB")))
    return np.ascontiguousarray(planes.transpose(2, 0, 1))


def as_stored(picture: Image.Image) -> np.ndarray:
    """(C, H, W) at its own size and on its own scale: upright, and on white where transparent."""
    _require_one_frame(picture)
    if depth.white_of(picture) == BYTE:
        return _shown(picture, 1 if picture.mode in _GREY else 3)
    if not np.isfinite(values := depth.levels(picture)).all():
        raise InputError("it has a NaN or infinite pixel")
    return values


def _floats(picture: Image.Image, channels: int) -> np.ndarray:
    planes = as_stored(picture).astype(np.float32, copy=False)
    return np.tensordot(_LUMA, planes, 1)[None] if len(planes) > channels else planes


def _in_bytes(picture: Image.Image, channels: int) -> np.ndarray:
    white = depth.white_of(picture)
    if white == BYTE or (picture.mode not in depth.GREY and "transparency" not in picture.info):
        _require_one_frame(picture)
        return _shown(picture, channels)
    values = _floats(picture, channels)
    if picture.mode in depth.GREY and not 0 <= values.min() <= values.max() <= white:
        raise InputError(
            f"its values run from {values.min():g} to {values.max():g}, not from 0 to {white}, "
            "and the model was trained on bytes. Give such images as an array, on that scale."
        )
    return (values * (BYTE / white)).round().astype(np.uint8)


def pixels(picture: Image.Image | Path, shape: Shape, white: float | None = BYTE) -> np.ndarray:
    """(C, H, W), stretched to the shape, and scaled so that white has this value.

    At 255 they are bytes, and otherwise floats. None leaves the values as they are stored.
    """
    if shape[0] not in (1, 3):
        raise InputError(f"pictures have 1 or 3 channels, but the model takes {shape[0]}")
    if isinstance(picture, Path):
        with opened(picture) as content:
            return pixels(content, shape, white)
    if white == BYTE:
        planes = _in_bytes(picture, shape[0])
    else:
        factor = np.float32(white / depth.white_of(picture) if white else 1)
        planes = _floats(picture, shape[0]) * factor
    return resized(planes[None], shape[1:])[0].repeat(shape[0] // len(planes), 0)
