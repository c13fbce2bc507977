"""The default model and training, suited to the images' size and number.

docs/training.md gives the rules in words, and docs/results.md what they reach.
"""

import math
from typing import Any

import numpy as np

from ..data import Images, is_signal
from ..models.architecture import MANY_IMAGES
from .settings import Settings

SCARCE_IMAGES = 3000
_FEW_CLASSES = 20
_MIN_STEPS, _MAX_IMAGES = 300, 1_000_000  # in a run
_DROWNING_BASELINE = 10.0


def labelled(images: Images, likelihood: str | None) -> Images:
    """Give the images with their labels as that likelihood takes them: classes, or numbers."""
    if likelihood in ("gaussian", "bernoulli"):
        return images.with_numbers()
    images.classes()  # refuses numbers
    return images


def _likelihood(images: Images) -> str:
    if not images.numeric:
        return "softmax"
    labels = images.require_labels()
    return "bernoulli" if (np.isin(labels, (0, 1)) | np.isnan(labels)).all() else "gaussian"


def baseline_ratio(images: Images) -> float:
    """Measure how much signals differ in their means, against how much each varies in itself."""
    if not is_signal(images.shape):
        return 0.0
    signals = images[:: math.ceil(len(images) / 500)].images[:, :, 0].astype(np.float64)
    between, within = signals.mean(2).std(0), signals.std(2).mean(0)
    return float(np.divide(between, within, np.zeros_like(within), where=within > 0).max())


def usual_shift(images: Images, epochs: float) -> int:
    """Give the shift that suits a run of so many epochs, if shifts suit the labels at all."""
    few = len(images) < MANY_IMAGES
    return min(max(images.shape[1:]) // (14 if few else 16), (epochs > 4) + (epochs > 15))


def _training(images: Images, given: Settings, epochs: float | None) -> dict[str, Any]:
    count, classes = len(images), 10 if images.numeric else len(np.unique(images.classes()))
    few = count < MANY_IMAGES
    batch_size = given.batch_size or (64 if few else 128)
    seen = min(500 * (count * min(classes, 10)) ** 0.5, _MAX_IMAGES)
    steps = given.steps or max(math.ceil(seen / max(batch_size, 64)), _MIN_STEPS)
    epochs = epochs or steps * batch_size / count  # the more, the more there is to over-fit
    plain = given.kl_weight == 1
    smooths = few and given.likelihood == "softmax" and not plain
    # From scarce images, a few classes are learnt best by fast inducing patches and slow means.
    scarce = (
        smooths and count < SCARCE_IMAGES and classes <= _FEW_CLASSES and given.optimiser != "adam"
    )
    kl_weight = 1e-3 if few else min(max(round(epochs / 25_000, 4), 1e-4), 1e-3)
    can_spare = count >= 10 * (1 if images.numeric else classes) and not images.validation
    return {
        "batch_size": batch_size,
        "steps": steps,
        "normalise": True,
        "optimiser": "muon",
        "balance": not images.numeric,
        "samples": 1,
        "learning_rate": 0.1 if scarce else 0.025,
        "mean_rate": 0.125 if scarce else 1.0,
        "covariance_rate": 4.0 if plain else 1.0,
        "kl_warm_up": 0.5 if plain else 0.0,
        "kl_weight": 3e-3 if scarce else kl_weight,
        "smoothing": 0.1 if smooths else 0.0,
        # A continuous target may be a position, which a shift would blur.
        "shift": 0 if given.likelihood == "gaussian" else usual_shift(images, epochs),
        "centre": baseline_ratio(images) > _DROWNING_BASELINE,
        "validation": min(0.1, 1000 / count) if can_spare else 0.0,
    }


def resolve(
    settings: Settings, images: Images, fast_bfloat16: bool = False, epochs: float | None = None
) -> Settings:
    """Fill in every open setting by the fixed rules.

    Args:
        settings: What the user gave.
        images: The training part.
        fast_bfloat16: Whether bfloat16 is faster than float32 on the run's device.
        epochs: For a timed run, the passes that it will make over the images. Without them, it is
            regularised like a run of the default length.
    """
    settings = settings.filled_from({"likelihood": _likelihood(images)})
    images = labelled(images, settings.likelihood)
    settings = settings.filled_from(_training(images, settings, epochs))
    settings = settings.suited_to(images.shape, len(images), settings.kl_weight == 1)
    rounds = settings.normalise and fast_bfloat16  # only normalised inputs are rounded
    return settings.filled_from({"precision": "bfloat16" if rounds else "float32"})
