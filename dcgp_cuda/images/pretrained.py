"""Sets a run on a backbone up: its network, its default settings and its features."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data import Images, is_signal
from ..errors import InputError, notify
from ..training.reporting import Reporter
from .backbone import Backbone
from .features import Features, extract
from .input_spec import InputSpec
from .model import ImageModel
from .settings import Settings

KL_WEIGHTS = {"the plain ELBO": 1.0, "a KL weight of 0.1": 0.1}  # among which folds choose
_MIN_STEPS, _EPOCHS = 150, 6
_NOTE_SECONDS = 5.0  # between two lines of progress, or a tenth of the time so far


def network(settings: Settings, known: ImageModel | None = None) -> Backbone | None:
    """Give the settings' backbone, if any. A known model lends a copy of its own."""
    if known:
        return copy.deepcopy(known.backbone)
    return (
        Backbone.pretrained(settings.backbone, settings.image_size) if settings.backbone else None
    )


def with_defaults(settings: Settings, images: Images) -> Settings:
    """Fill in the open settings that are not as they are without a backbone, if there is one."""
    if not settings.backbone:
        return settings
    labels = images.require_labels()
    outputs = labels.shape[1] if images.numeric else len(np.unique(labels))
    batch_size = settings.batch_size or 32
    return settings.filled_from(
        {
            "layers": "1:1",
            "inducing": min(max(64, 2 * outputs), 512),
            "positions": False,
            "normalise": False,
            "smoothing": 0.0,
            "batch_size": batch_size,
            "steps": max(_MIN_STEPS, math.ceil(_EPOCHS * len(images) / batch_size)),
            "learning_rate": 0.05,
            "mean_rate": 1.0,
            "covariance_rate": 1.0,
            "kl_weight": 1.0,
            "kl_warm_up": 0.0,
            "shift": 0,
            "centre": False,
        }
    )


def fit_to(
    backbone: Backbone, images: Images, settings: Settings, known: ImageModel | None = None
) -> InputSpec:
    """Give the form of a run's images. A backbone that no known model lent is told their scale."""
    if is_signal(images.shape) or images.shape[0] not in (1, 3):
        raise InputError(
            f"a backbone takes grey or colour images; found (C, H, W) = {images.shape}. Leave it "
            "out, to train layers that suit these."
        )
    spec = replace(InputSpec.of(images, settings), resizes=True)
    if known:
        spec.inherit(known.input_spec, images)
        return spec
    black, white = (
        (0.0, spec.white) if spec.white else (spec.pixel_range.low, spec.pixel_range.high)
    )
    if not spec.white:
        notify(f"The backbone takes a pixel of {black:g} as black, and one of {white:g} as white")
    backbone.take_pixels_from(black, white)
    return spec


def _noting(reporter: Reporter) -> Callable[[float], None]:
    began = last = time.monotonic()

    def note(fraction: float) -> None:
        nonlocal last
        if (now := time.monotonic()) - last > max(_NOTE_SECONDS, (now - began) / 10):
            reporter.note(f"Computing features: {fraction:.0%}")
            last = now

    return note


def features_of(
    images: Images, backbone: Backbone, spec: InputSpec, folder: Path | None, reporter: Reporter
) -> Features:
    """Compute the features of a training part and of its validation part, as `extract` does."""
    channels, rows, columns = backbone.shape
    reporter.note(
        f"Backbone: {backbone.name}, frozen. From {backbone.side}×{backbone.side} pixels it gives "
        f"{rows}×{columns} patches of {channels:,} features."
    )

    def of(part: Images) -> Features:
        return extract(replace(part, on_scale=True), backbone, spec, folder, _noting(reporter))

    if not images.validation:
        return of(images)
    return replace(of(images), splits=replace(images.splits, validation=of(images.validation)))
