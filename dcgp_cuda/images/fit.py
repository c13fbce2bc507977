"""Trains a classifier of images."""

import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import limits
from ..data import Split, Streamed, for_training
from ..errors import InputError
from ..models import calibration, metrics
from ..models.sizes import step_memory
from ..training import distributed, storage
from ..training.job import Job, run
from ..training.reporting import Reporter
from ..training.run_folder import RunFolder
from ..training.validation import Verdict
from .classifier import Classifier
from .recipe import balanced_rows
from .settings import Settings

Images = Split | Streamed

_VALIDATION_DRAWS = 2
_MOST_VALIDATED = 2000  # images; more would tell little more, and take longer
_SETTLING = 512  # training images that set the normalisation for a validation
_MOST_FAMILIAR, _FAMILIAR_PIXELS = 3000, 1 << 25  # in those that the last model is fitted to


def _some(images: Images, most: int) -> Images:
    """Of the run's own, shuffled so that every batch of them has all classes."""
    return replace(images[np.random.default_rng(0).permutation(len(images))[:most]], on_scale=True)


def verdict(probs: Tensor, y: Tensor) -> Verdict:
    """As a model would be scored if it were calibrated now."""
    probs = calibration.cooled(probs, calibration.best_temperature(probs, y))
    scores = metrics.scores(probs, y)
    return Verdict({name: scores[name] for name in ("accuracy", "nll")}, metrics.losses(probs, y))


def _judge(classifier: Classifier, held_out: Images, trained: Images, batch_size: int) -> Verdict:
    classifier.model.fit_normalisation(classifier.inputs(_some(trained, _SETTLING), batch_size))
    probs = classifier.predict_quietly([held_out], _VALIDATION_DRAWS).probs
    return verdict(probs, classifier.encode(held_out))


def _finish(
    classifier: Classifier, held_out: Images | None, trained: Images, batch_size: int
) -> None:
    model, fitting = classifier.model, _FAMILIAR_PIXELS // math.prod(trained.shape)
    familiar = _some(trained, min(max(fitting, _SETTLING), _MOST_FAMILIAR))
    model.fit_normalisation(classifier.inputs(familiar, batch_size))
    if held_out:
        y, probs = classifier.encode(held_out), classifier.predict_quietly([held_out]).probs
        model.temperature = calibration.best_temperature(probs, y)
    unseen = classifier.inputs(held_out, batch_size) if held_out else None
    model.fit_novelty(classifier.inputs(familiar, batch_size), unseen)


def parts(images: Images, settings: Settings) -> tuple[Images, Images | None]:
    """Those to train on, and those to validate on: the given share, or else the source's own."""
    share = settings.validation
    training, held_out = images.hold_out(share, 0) if share else (images, images.validation)
    if settings.balance and len(rows := balanced_rows(training.require_labels())) > len(training):
        added = len(rows) - len(training)
        training = training[rows].noting(f"Each epoch repeats {added:,} images of rare classes")
    return training, _some(held_out, _MOST_VALIDATED) if held_out else None


def _require_room(images: Images, settings: Settings, classes: int, device: torch.device) -> None:
    plans = settings.architecture.plan(images.shape, classes)
    sizes = settings.architecture.sizes(plans, settings.samples)
    needs = step_memory(sizes, min(settings.batch_size, len(images)), value_bytes=4)
    if isinstance(images, Split):
        needs["Lower image size, or stream the images from a Dataset."] = images.images.nbytes
    limits.require_memory(needs, device)


def _notes(
    images: Images, training: Images, held_out: Images | None, settings: Settings
) -> list[str]:
    notes = [*training.notes, *images.summary(), f"Layers: {settings.architecture.layers}"]
    length = f"{settings.minutes:g} minutes" if settings.minutes else f"{settings.steps:,} steps"
    shifts = f", each moved by up to {settings.shift} pixels" * bool(settings.shift)
    notes.append(f"Training for {length} on batches of {settings.batch_size:,} images{shifts}")
    if held_out:
        kind = "are held out of training to" if settings.validation else "of the validation part"
        notes.append(f"{len(held_out):,} images {kind} choose the model to keep and calibrate it")
    return notes


def _opened(model: Classifier | str | Path | None) -> Classifier | None:
    if isinstance(model, str | Path):
        return storage.read(storage.model_file(model), [Classifier])[0]  # type: ignore[return-value]
    if model is not None and not isinstance(model, Classifier):
        raise InputError("the model to grow from is no classifier")
    return model


def _format_1_run(folder: RunFolder) -> str | None:
    """The fingerprint of its data, if the run began in format 1."""
    if not folder.checkpoint.exists():
        return None
    classifier, training, _ = storage.read(folder.checkpoint, [Classifier])
    return training["data"] if training and classifier.intake.marks is None else None  # type: ignore[union-attr]


@torch.inference_mode(False)
@torch.enable_grad()
def train(
    data: Any,
    out: str | Path,
    settings: Settings | None = None,
    *,
    device: str | torch.device | None = None,
    resume: bool = False,
    grow_from: Classifier | str | Path | None = None,
    tensorboard: bool = False,
    reporter: Reporter | None = None,
) -> Classifier:
    """Train a classifier into the run folder `out`. `grow_from` lends its hidden layers.

    `data` is what `data.training_part` gives, a pair of images and labels, a torch Dataset of such
    pairs, or a DataLoader over one.
    """
    settings, folder = settings or Settings(), RunFolder(out, tensorboard)
    shallower = _opened(grow_from)
    with distributed.joined(device) as processes:
        processes.from_leader(lambda: folder.check_start(resume))
        if stored := processes.from_leader(lambda: folder.stored_settings(Classifier)):
            settings = settings.filled_from(stored.flat())
        elif shallower:
            settings = settings.filled_from({"normalise": bool(shallower.architecture.normalise)})
        format_1_run = processes.from_leader(lambda: _format_1_run(folder))
        images = for_training(data, settings.image_size, format_1_run)
        suited, classes = settings.suited_to(images), len(set(images.require_labels().tolist()))
        _require_room(images, suited, classes, processes.device)
        training, held_out = parts(images, suited)

        def start() -> Classifier:
            classifier = Classifier.from_data(training, suited, shallower)
            for part in filter(None, (images, held_out)):
                classifier.intake.remember(part)
            return classifier

        shared: dict[str, Any] = {"trained": training, "batch_size": suited.batch_size}
        judge = functools.partial(_judge, **shared)

        def finish(classifier: Classifier) -> None:
            (reporter or Reporter()).note("Learning which images are familiar")
            _finish(classifier, held_out, **shared)

        notes, known_by = _notes(images, training, held_out, suited), images.fingerprint()
        job = Job(Classifier, suited, known_by, training, held_out, notes, start, judge, finish)
        return run(job, processes, folder, resume, reporter)
