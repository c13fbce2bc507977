"""Trains a model of images."""

import functools
import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import backends, limits
from ..data import Split, Streamed, for_training
from ..errors import InputError
from ..models.sizes import step_memory
from ..training import distributed, storage
from ..training.job import Job, run
from ..training.reporting import Reporter, display
from ..training.run_folder import RunFolder
from ..training.validation import Verdict
from .learner import ImageModel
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


def _judge(learner: ImageModel, held_out: Images, trained: Images, batch_size: int) -> Verdict:
    learner.model.fit_normalisation(learner.inputs(_some(trained, _SETTLING), batch_size))
    found = learner.predict_quietly([held_out], _VALIDATION_DRAWS, adjust=False)
    return Verdict(*learner.model.likelihood.verdict(found, learner.encode(held_out)))


def _finish(learner: ImageModel, held_out: Images | None, trained: Images, batch_size: int) -> None:
    model, fitting = learner.model, _FAMILIAR_PIXELS // math.prod(trained.shape)
    familiar = _some(trained, min(max(fitting, _SETTLING), _MOST_FAMILIAR))
    model.fit_normalisation(learner.inputs(familiar, batch_size))
    if held_out:
        found = learner.predict_quietly([held_out], adjust=False)
        model.likelihood.calibrate(found, learner.encode(held_out))
    unseen = learner.inputs(held_out, batch_size) if held_out else None
    model.fit_novelty(learner.inputs(familiar, batch_size), unseen)


def parts(images: Images, settings: Settings) -> tuple[Images, Images | None]:
    """Those to train on, and those to validate on: the given share, or else the source's own."""
    share = settings.validation
    training, held_out = images.hold_out(share, 0) if share else (images, images.validation)
    if settings.balance and len(rows := balanced_rows(training.classes())) > len(training):
        added = len(rows) - len(training)
        training = training[rows].noting(f"Each epoch repeats {added:,} images of rare classes")
    return training, _some(held_out, _MOST_VALIDATED) if held_out else None


def _require_room(images: Images, settings: Settings, device: torch.device) -> None:
    classes = len(images.columns if images.numeric else np.unique(images.classes()))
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
    if settings.precision == "bfloat16":
        notes.append("Training rounds the patches between layers to bfloat16; prediction does not")
    if held_out:
        kind = "are held out of training to" if settings.validation else "of the validation part"
        notes.append(f"{len(held_out):,} images {kind} choose the model to keep and calibrate it")
    return notes


def _opened(model: ImageModel | str | Path | None) -> ImageModel | None:
    if isinstance(model, str | Path):
        return storage.read(storage.model_file(model), [ImageModel])[0]  # type: ignore[return-value]
    if model is not None and not isinstance(model, ImageModel):
        raise InputError("the model to grow from is no model of images")
    return model


def _format_1_run(folder: RunFolder | None) -> str | None:
    """The fingerprint of its data, if the run began in format 1."""
    if not (folder and folder.checkpoint.exists()):
        return None
    learner, training, _ = storage.read(folder.checkpoint, [ImageModel])
    return training["data"] if training and learner.intake.marks is None else None  # type: ignore[union-attr]


@torch.inference_mode(False)
@torch.enable_grad()
def train(
    data: Any,
    out: str | Path | None = None,
    settings: Settings | None = None,
    *,
    device: str | torch.device | None = None,
    resume: bool = False,
    grow_from: ImageModel | str | Path | None = None,
    tensorboard: bool = False,
    reporter: Reporter | None = None,
    progress: bool = False,
) -> ImageModel:
    """Train a model, into the run folder `out` if it is given. `grow_from` lends its hidden layers.

    `data` is what `data.training_part` gives, a pair of images and labels, a torch Dataset of such
    pairs, or a DataLoader over one. `progress` shows what the command shows.
    """
    settings, folder = settings or Settings(), None if out is None else RunFolder(out, tensorboard)
    if folder is None and (resume or tensorboard):
        raise InputError("resuming and TensorBoard need a run folder: give --out")
    shallower = _opened(grow_from)
    with (
        distributed.joined(device, alone=folder is None) as processes,
        display() if progress else nullcontext(reporter) as reporter,
    ):
        processes.from_leader(lambda: folder.check_start(resume) if folder else None)
        if stored := processes.from_leader(lambda: folder and folder.stored_settings(ImageModel)):
            settings = settings.filled_from(stored.flat())
        elif shallower:
            settings = settings.filled_from({"normalise": bool(shallower.architecture.normalise)})
        format_1_run = processes.from_leader(lambda: _format_1_run(folder))
        images = for_training(data, settings.image_size, format_1_run)
        images = (suited := settings.suited_to(images)).labelled(images)
        rounds = suited.architecture.normalise and backends.has_fast_bfloat16(processes.device)
        suited = suited.filled_from({"precision": "bfloat16" if rounds else "float32"})
        _require_room(images, suited, processes.device)
        training, held_out = parts(images, suited)

        def start() -> ImageModel:
            learner = ImageModel.from_data(training, suited, shallower)
            for part in filter(None, (images, held_out)):
                learner.intake.remember(part)
            return learner

        shared: dict[str, Any] = {"trained": training, "batch_size": suited.batch_size}
        judge = functools.partial(_judge, **shared)

        def finish(learner: ImageModel) -> None:
            (reporter or Reporter()).note("Learning which images are familiar")
            _finish(learner, held_out, **shared)

        notes, known_by = _notes(images, training, held_out, suited), images.fingerprint()
        job = Job(ImageModel, suited, known_by, training, held_out, notes, start, judge, finish)
        return run(job, processes, folder, resume, reporter)
