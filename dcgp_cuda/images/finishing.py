"""Puts a model into its best form: for a validation, and after the last step."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import Images
from ..errors import notify
from ..models import bound, novelty
from ..models.convolutional import PREDICTION_SAMPLES
from ..options import resolved
from ..training.fit import FINAL_NORMALISING_IMAGES, NORMALISING_IMAGES, VALIDATION_SAMPLES
from ..training.validation import Score
from .memory import Memory, Rows, fingerprint
from .model import ImageModel
from .settings import Settings
from .tasks import Regression, Task

MAX_VALIDATED = 2000  # images; more would tell little more, and take longer
_FAMILIAR_PIXELS = 1 << 25  # in the training images that the last model is fitted to
_MAX_EXCESS = 0.005  # nats for each image, that predicting without samples may cost


class Unseen(NamedTuple):
    """The tensors of raw predictions, for images that their model was not trained on."""

    sampled: list[Tensor]
    of_means: list[Tensor]  # without samples, or empty where the model is to keep them

    @classmethod
    def of(cls, predictor: ImageModel, images: Images) -> "Unseen":
        """Predict the images both ways. On the plain ELBO, the samples are the posterior."""
        needs_samples = predictor.kl_weight == 1 or not predictor.model.hidden
        of_means = [] if needs_samples else [*predictor.raw_prediction(images, 0)]
        return cls([*predictor.raw_prediction(images, PREDICTION_SAMPLES)], of_means)

    @classmethod
    def joined(cls, parts: "list[Unseen]") -> "Unseen":
        """Put one part's images after another's. What a part lacks is left out."""
        ways = zip(*parts, strict=True)
        return cls(*([torch.cat(each) for each in zip(*way, strict=False)] for way in ways))


class OutOfFold(NamedTuple):
    """Predictions of training images, each by a model that was trained without it."""

    rows: Tensor  # (N,): which training images they are
    unseen: Unseen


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


def _means_suffice(task: Task, task_of_means: Task, unseen: Unseen, y: Tensor) -> bool:
    """Tell whether predicting without samples costs next to nothing.

    That is so if the held-out labels show it, with a standard error to spare. Few labels cannot, so
    it is also so if the two predictions hardly differ, by their KL divergence.
    """
    sampled = task(task.raw_type(*unseen.sampled))
    of_means = task_of_means(task.raw_type(*unseen.of_means))
    excess = task.losses(of_means, y) - task.losses(sampled, y)
    measured = excess.mean() + excess.std(correction=0) / len(y) ** 0.5
    divergence = (of_means.cross_entropy(sampled) - sampled.cross_entropy(sampled)).mean()
    return len(y) >= novelty.MIN_HELD_OUT and bool(min(measured, divergence) <= _MAX_EXCESS)


def _calibrate(predictor: ImageModel, unseen: Unseen, y: Tensor, base_rate: Tensor) -> None:
    """Calibrate the model for samples, and for its means too if they predict as well."""
    task, task_of_means = predictor.task, copy.deepcopy(predictor.task)
    task.calibrate(raw := task.raw_type(*unseen.sampled), y)
    _warn_if_no_better(task, raw, y, base_rate)
    if unseen.of_means:
        task_of_means.calibrate(task.raw_type(*unseen.of_means), y)
        if _means_suffice(task, task_of_means, unseen, y):
            predictor.task_of_means = task_of_means


def measure_bound(predictor: ImageModel, training: Images) -> None:
    """Give a model its ELBO over all of its training images."""
    images, size = some(training, len(training)), predictor.batch_size(1)
    y, done = predictor.task.encode(images), 0

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        nonlocal done
        for x in predictor.inputs(images, size):
            yield x, y[done : (done := done + len(x))]

    predictor.bound = bound.measure(predictor.model, batches())


def _fit_novelty(
    predictor: ImageModel, training: Images, held_out: Images | None, base_rate: Tensor, size: int
) -> None:
    device = predictor.model.output.z.device
    samples = predictor.samples_each_way(predictor.samples)
    task, pretrained = predictor.task_with(samples), predictor.backbone is not None
    observe = novelty.observer(
        predictor.model, samples, lambda x: predictor.standardise(x.to(device)), task, pretrained
    )
    trained = predictor.batches(familiar(training), size)
    unseen = predictor.batches(held_out, size) if held_out else None
    fitted = novelty.Novelty.fit(observe, trained, unseen, samples, base_rate, pretrained)
    predictor.model.novelty = fitted.to(device)


def _remembered(predictor: ImageModel, training: Images, trained_y: Tensor) -> Rows:
    """Give the rows of the familiar images, each of which stands for its share of its class."""
    y = predictor.task.encode(images := familiar(training))
    if training.numeric:
        return Rows.of(predictor, images, y, torch.full((len(y),), len(training) / len(y)))
    return Rows.of(predictor, images, y, trained_y.bincount()[y] / y.bincount()[y])


def finish(
    predictor: ImageModel,
    training: Images,
    held_out: Images | None,
    out_of_fold: OutOfFold | None,
    settings: Settings,
) -> None:
    """Give a trained model its running statistics, calibration, novelty score and memory."""
    model, task, size = predictor.model, predictor.task, resolved(settings.batch_size)
    model.fit_normalisation(predictor.inputs(some(training, _affordable(training)), size))

    trained_y, parts, checked = task.encode(training), [], []
    if held_out and settings.calibrate:
        parts.append(Unseen.of(predictor, held_out))
        checked.append(held_out)
    if out_of_fold:
        parts.append(out_of_fold.unseen)
        checked.append(replace(training[out_of_fold.rows.numpy()], on_scale=True))
    base_rate, balancing, raw = task.base_rate(trained_y), task.balancing(), []
    labels = [task.encode(images) for images in checked]
    if parts:
        _calibrate(predictor, unseen := Unseen.joined(parts), torch.cat(labels), base_rate)
        raw = unseen.sampled if predictor.samples else unseen.of_means
    elif isinstance(task, Regression) and settings.calibrate:
        notify(
            "No image was held out, so the intervals are not calibrated, and are probably far too "
            "narrow. Give --validation, or leave out --steps so that folds can calibrate them."
        )

    _fit_novelty(predictor, training, held_out, base_rate, size)

    trained = _remembered(predictor, training, trained_y)
    rows = trained.select(slice(0))
    for images, y in zip(checked, labels, strict=True):
        rows = rows.followed_by(Rows.of(predictor, images, y, torch.ones(len(y))))
    aside = len(held_out) if held_out and settings.calibrate else 0
    predictor.memory = Memory(fingerprint(predictor), trained, rows, raw, aside, balancing)
