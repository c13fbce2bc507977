"""Turns one picture into the pixels that a viewer shows. Any number of threads may call it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..errors import InputError
from ..limits import MAX_PICTURE_BYTES, MAX_PICTURE_PIXELS
from . import depth, tiff
from .arrays import Shape, resized
from .depth import Decoded
from .files import errors_named, refuse_other_formats
from .scale import BYTE, WORD

# Not every format that Pillow knows: some of those run other programs.
_FORMATS = "PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
_GREY = "1", "L", "LA", *depth.GREY
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow turns colour to grey


def _is_unread_tiff(picture: Any) -> bool:
    """Whether the user has opened it from a TIFF file, and Pillow has not yet decoded it."""
    return picture.format == "TIFF" and bool(picture.filename and picture.tile)


def _require_one_frame(picture: Any) -> None:
    """MPO is a camera's JPEG with a preview, which is one picture."""
    if picture.format != "MPO" and getattr(picture, "is_animated", False):
        raise depth.too_many_frames(picture.n_frames)


@contextmanager
def _opened_by_pillow(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PICTURE_PIXELS:
                raise depth.too_many_pixels()
            if picture.format != "TIFF":  # whose pages tifffile has looked at
                _require_one_frame(picture)
            yield picture
    except Image.UnidentifiedImageError:
        refuse_other_formats([path])
        raise
    except Image.DecompressionBombError:
        raise depth.too_many_pixels() from None
    except (SyntaxError, RuntimeError) as error:  # Pillow's words for a broken PNG and AVIF
        raise InputError(str(error)) from error


@contextmanager
def _opened(picture: Image.Image | Path, in_bytes: bool) -> Iterator[Image.Image | Decoded]:
    if isinstance(picture, Image.Image) and not _is_unread_tiff(picture):
        _require_one_frame(picture)
        yield picture
        return
    path = Path(getattr(picture, "filename", picture))  # type: ignore[arg-type]
    with errors_named(path):
        if (size := path.stat().st_size) > MAX_PICTURE_BYTES:
            raise InputError(f"it has {size:,} bytes, and the limit is {MAX_PICTURE_BYTES:,}")
        if tiff.is_tiff(path) and (content := tiff.read(path, in_bytes)) is not None:
            yield content
        else:
            with _opened_by_pillow(path) as opened:
                yield opened


def _shown(picture: Image.Image, channels: int) -> np.ndarray:
    """(C, H, W) bytes, of a picture that Pillow holds in 8 bits."""
    picture = ImageOps.exif_transpose(picture)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    planes = np.atleast_3d(np.asarray(picture.convert("L" if channels == 1 else "RGB")))
    return np.ascontiguousarray(planes.transpose(2, 0, 1))


def _decoded(content: Image.Image | Decoded) -> Decoded:
    if isinstance(content, Image.Image):
        if depth.white_of(content) == BYTE:
            return Decoded(_shown(content, 1 if content.mode in _GREY else 3), BYTE)
        content = depth.decoded(content)
    if not np.isfinite(content.values).all():
        raise InputError("it has a NaN or infinite pixel")
    return content


def as_stored(picture: Image.Image | Path) -> Decoded:
    """Decode a Pillow image or a file, at its own size and on its own scale."""
    with _opened(picture, in_bytes=False) as content:
        return _decoded(content)


def white_of(picture: Image.Image) -> float:
    """Give the value of white in what `as_stored` makes of a Pillow image."""
    return as_stored(picture).white if _is_unread_tiff(picture) else depth.white_of(picture)


def common_white(whites: set[float]) -> float:
    """Give the white of a scale on which pictures with these whites all keep their levels."""
    return next(iter(whites)) if len(whites) == 1 else WORD


def _with_channels(planes: np.ndarray, channels: int) -> np.ndarray:
    """Floats. Colour may become grey, and grey stays one plane. Other bands must be the model's."""
    if len(planes) != channels and not {len(planes), channels} <= {1, 3}:
        raise InputError(f"it has {len(planes)} channels, but the model takes {channels}")
    planes = planes.astype(np.float32, copy=False)
    return np.tensordot(_LUMA, planes, 1)[None] if len(planes) > channels else planes


def _in_bytes(content: Image.Image | Decoded, channels: int) -> np.ndarray:
    if isinstance(content, Image.Image) and channels in (1, 3):
        is_plain_colour = content.mode not in depth.GREY and "transparency" not in content.info
        if is_plain_colour or depth.white_of(content) == BYTE:
            return _shown(content, channels)
    stored, white = _decoded(content)
    if not 0 <= stored.min() <= stored.max() <= white:
        raise InputError(
            f"its values run from {stored.min():g} to {stored.max():g}, not from 0 to {white}, "
            "and the model was trained on bytes. Give such images as an array, on that scale."
        )
    return (_with_channels(stored, channels) * (BYTE / white)).round().astype(np.uint8)


def pixels(picture: Image.Image | Path, shape: Shape, white: float | None = BYTE) -> np.ndarray:
    """Decode a picture, and bring it to a model's shape and scale.

    Args:
        picture: A Pillow image or a file.
        shape: (C, H, W), to which it is stretched.
        white: The value that white is given. None leaves the values as they are stored.

    Returns:
        (C, H, W), as uint8 if `white` is 255, and otherwise as float32.
    """
    with _opened(picture, in_bytes=white == BYTE) as content:
        if white == BYTE:
            planes = _in_bytes(content, shape[0])
        else:
            stored, own_white = _decoded(content)
            factor = np.float32(white / own_white if white else 1)
            planes = _with_channels(stored, shape[0]) * factor
    return resized(planes[None], shape[1:])[0].repeat(shape[0] // len(planes), 0)
