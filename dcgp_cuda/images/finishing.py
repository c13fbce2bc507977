"""Puts a model into its best form: for a validation, and after the last step."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import Images
from ..errors import notify
from ..models import novelty
from ..models.convolutional import PREDICTION_SAMPLES
from ..options import resolved
from ..training.fit import FINAL_NORMALISING_IMAGES, NORMALISING_IMAGES, VALIDATION_SAMPLES
from ..training.validation import Score
from .model import ImageModel
from .settings import Settings
from .tasks import Regression, Task

MAX_VALIDATED = 2000  # images; more would tell little more, and take longer
_FAMILIAR_PIXELS = 1 << 25  # in the training images that the last model is fitted to


class OutOfFold(NamedTuple):
    """Raw predictions of training images, each by a model that was trained without it."""

    rows: Tensor  # (N,): which training images they are
    raw: list[Tensor]  # the prediction's tensors


def some(images: Images, count: int) -> Images:
    """Pick at most so many of a run's own images, shuffled so that each batch has all classes."""
    return replace(images[np.random.default_rng(0).permutation(len(images))[:count]], on_scale=True)


def _distinct(images: Images) -> Images:
    """Leave out copies. With them, every image looks known, and the novelty limit is too low."""
    if images.hashes is None:
        return images
    return images[np.sort(np.unique(images.hashes, return_index=True)[1])]


def _affordable(training: Images) -> int:
    """Count the training images that a finished model is fitted to."""
    count = max(_FAMILIAR_PIXELS // math.prod(training.shape), NORMALISING_IMAGES)
    return min(count, FINAL_NORMALISING_IMAGES)


def familiar(training: Images) -> Images:
    """Pick the images that a novelty score is fitted to, from each class in turn."""
    rows = np.random.default_rng(0).permutation(len(training))
    if not training.numeric:
        classes, turns = training.classes()[rows], np.empty_like(rows)
        by_class = classes.argsort(kind="stable")
        turns[by_class] = np.arange(len(rows)) - classes[by_class].searchsorted(classes[by_class])
        rows = rows[turns.argsort(kind="stable")]
    return replace(_distinct(training[rows[: _affordable(training)]]), on_scale=True)


def normalise(predictor: ImageModel, training: Images, settings: Settings) -> None:
    """Measure a model's running statistics anew, on a few hundred training images."""
    images = some(training, NORMALISING_IMAGES)
    predictor.model.fit_normalisation(predictor.inputs(images, resolved(settings.batch_size)))


def validate(
    predictor: ImageModel, training: Images, held_out: Images, settings: Settings
) -> Score:
    """Score a model in training, as it would be once it was finished."""
    normalise(predictor, training, settings)
    raw = predictor.raw_prediction(held_out, VALIDATION_SAMPLES)
    return predictor.task.validate(raw, predictor.task.encode(held_out))


def _warn_if_no_better(task: Task, raw: Any, y: Tensor, base_rate: Tensor) -> None:
    gain = task.constant_losses(base_rate, y) - task.losses(task(raw), y)
    if gain.mean() <= 2 * gain.std(correction=0) / len(y) ** 0.5:
        notify(
            f"On {len(y):,} held-out images, the model is no better than a constant prediction, "
            "within the margin of chance. Check that the labels belong to the images, or train for "
            "longer or on more of them."
        )


def _fit_novelty(
    predictor: ImageModel, training: Images, held_out: Images | None, base_rate: Tensor, size: int
) -> None:
    device = predictor.model.output.z.device
    samples = predictor.samples_each_way(PREDICTION_SAMPLES)
    observe = novelty.observer(
        predictor.model, samples, lambda x: predictor.standardise(x.to(device)), predictor.task
    )
    trained = predictor.input_spec.batches(familiar(training), size)
    unseen = predictor.input_spec.batches(held_out, size) if held_out else None
    fitted = novelty.Novelty.fit(observe, trained, unseen, samples, base_rate)
    predictor.model.novelty = fitted.to(device)


def finish(
    predictor: ImageModel,
    training: Images,
    held_out: Images | None,
    out_of_fold: OutOfFold | None,
    settings: Settings,
) -> None:
    """Measure a trained model's running statistics, calibrate it, and fit its novelty score."""
    model, task, size = predictor.model, predictor.task, resolved(settings.batch_size)
    model.fit_normalisation(predictor.inputs(some(training, _affordable(training)), size))

    trained_y, unseen = task.encode(training), []
    if held_out:
        unseen.append((*predictor.raw_prediction(held_out), task.encode(held_out)))
    if out_of_fold:
        unseen.append((*out_of_fold.raw, trained_y[out_of_fold.rows]))
    base_rate = task.base_rate(trained_y)
    if unseen:
        *tensors, y = (torch.cat(parts) for parts in zip(*unseen, strict=True))
        task.calibrate(raw := task.raw_type(*tensors), y)
        _warn_if_no_better(task, raw, y, base_rate)
    elif isinstance(task, Regression):
        notify(
            "No image was held out, so the intervals are not calibrated, and are probably far too "
            "narrow. Give --validation, or leave out --steps so that folds can calibrate them."
        )

    _fit_novelty(predictor, training, held_out, base_rate, size)
