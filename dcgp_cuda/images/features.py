"""Computes a backbone's features of a data set once, and holds them in memory or on disk."""

import hashlib
import json
import math
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from ..data import Images
from ..data.pixels import LazyPixels, PixelSpec
from ..data.scale import PixelRange
from ..errors import InputError
from .backbone import Backbone
from .input_spec import InputSpec

MAX_HELD_BYTES = 256 << 20  # more features than this stay on disk
_PATTERN = "features-*.partial"  # in the folder of a run that has not ended


@dataclass(frozen=True, kw_only=True)
class Features(Images):
    """Labelled images whose `pixels` are a backbone's features, (N, D, h, w).

    They train and are predicted as any images, but do not go through the backbone again.

    Attributes:
        backbone: The network that gave them.
        input_spec: The form of the images that they came from.
    """

    backbone: Backbone
    input_spec: InputSpec


def _opened(images: Images, backbone: Backbone, folder: Path | None) -> BinaryIO:
    """A file in a folder is named for its images and network, so that it serves no others."""
    if folder is None or images.hashes is None:  # without hashes, the images may have changed
        return tempfile.TemporaryFile(dir=folder)
    digest = hashlib.sha256(json.dumps([images.shape, backbone.description()]).encode())
    digest.update(images.hashes.tobytes())
    for _, tensor in sorted(backbone.named_buffers()):
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return (folder / _PATTERN.replace("*", digest.hexdigest()[:16])).open("a+b")


def remove_from(folder: Path) -> None:
    """Remove the features that `extract` has left in a folder."""
    for path in folder.glob(_PATTERN.replace("*", "[0-9a-f]" * 16)):
        path.unlink()


def _require_disk(size: int, folder: Path | None) -> None:
    place = folder or tempfile.gettempdir()
    if size > shutil.disk_usage(place).free:
        raise InputError(
            f"the features need {size / 2**30:,.1f} GiB more, which {place} does not have. Put "
            f"{'--out' if folder else 'TMPDIR'} on a larger disk."
        )


@torch.no_grad()
def extract(
    images: Images,
    backbone: Backbone,
    spec: InputSpec,
    folder: Path | None = None,
    progress: Callable[[float], None] = lambda fraction: None,
) -> Features:
    """Send the images through the backbone, on its device, and write their features to a file.

    Args:
        images: The images.
        backbone: The network.
        spec: The form that they are brought to.
        folder: Where the file stays, so that another call goes on where this one stopped. Without
            one, the file is temporary.
        progress: Is called with the fraction of the images that is done.

    Returns:
        The features, with the images' labels, names, hashes and groups.
    """
    shape = len(images), *backbone.shape
    row_bytes, device = 4 * math.prod(backbone.shape), next(backbone.buffers()).device
    with _opened(images, backbone, folder) as file:
        done = file.tell() // row_bytes
        file.truncate(done * row_bytes)
        _require_disk((len(images) - done) * row_bytes, folder)
        rest = spec.batches(images[done:], backbone.batch_size()) if done < len(images) else ()
        for batch in rest:
            if not (features := backbone(batch.to(device)).cpu()).isfinite().all():
                raise InputError(f"the backbone {backbone.name!r} gives NaN or infinite features")
            file.write(features.numpy().data)
            progress((done := done + len(batch)) / len(images))
        file.flush()
        stored = np.memmap(file, np.float32, "r", shape=shape)
    pixels: np.ndarray | LazyPixels
    if stored.nbytes <= MAX_HELD_BYTES:
        pixels = np.array(stored)
    else:
        form = PixelSpec(shape[1:], layout="NCHW")
        pixels = LazyPixels(stored, np.arange(len(images)), form, PixelRange.of(stored))
    own = replace(images, pixels=pixels, white=None, on_scale=True)
    values = {each.name: getattr(own, each.name) for each in fields(Images)}
    return Features(**values, backbone=backbone, input_spec=spec)
