"""Trains a model of images."""

import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import backends, limits
from ..data import Images
from ..data.arrays import is_signal
from ..data.labels import listed
from ..errors import InputError
from ..models.sizes import step_memory
from ..training import storage
from ..training.job import Job, run, set_up
from ..training.reporting import Reporter
from ..training.run_folder import RunFolder
from ..training.validation import Verdict
from .input_spec import InputSpec, read_for_training, validation_split
from .learner import ImageModel, names_in
from .recipe import balanced_rows
from .settings import Settings

_VALIDATION_DRAWS = 2
_MAX_VALIDATED = 2000  # images; more would tell little more, and take longer
_SETTLING = 512  # training images that set the normalisation for a validation
_MAX_FAMILIAR, _FAMILIAR_PIXELS = 3000, 1 << 25  # in those that the last model is fitted to


def _some(images: Images, most: int) -> Images:
    """Of the run's own, shuffled so that every batch of them has all classes."""
    return replace(images[np.random.default_rng(0).permutation(len(images))[:most]], on_scale=True)


def _judge(learner: ImageModel, held_out: Images, trained: Images, batch_size: int) -> Verdict:
    learner.model.fit_normalisation(learner.inputs(_some(trained, _SETTLING), batch_size))
    found = learner.predict_quietly([held_out], _VALIDATION_DRAWS, adjust=False)
    return Verdict(*learner.model.likelihood.verdict(found, learner.encode(held_out)))


def _finish(learner: ImageModel, held_out: Images | None, trained: Images, batch_size: int) -> None:
    model, fitting = learner.model, _FAMILIAR_PIXELS // math.prod(trained.shape)
    familiar = _some(trained, min(max(fitting, _SETTLING), _MAX_FAMILIAR))
    model.fit_normalisation(learner.inputs(familiar, batch_size))
    if held_out:
        found = learner.predict_quietly([held_out], adjust=False)
        model.likelihood.calibrate(found, learner.encode(held_out))
    unseen = learner.inputs(held_out, batch_size) if held_out else None
    model.fit_novelty(learner.inputs(familiar, batch_size), unseen)


def parts(
    images: Images, settings: Settings, known: InputSpec | None = None
) -> tuple[Images, Images | None]:
    """Those to train on, and those to validate on: the given share, or else the source's own."""
    training, held_out = validation_split(images, settings.validation, known)
    if settings.balance and len(rows := balanced_rows(training.classes())) > len(training):
        added = len(rows) - len(training)
        training = training[rows].noting(f"Each epoch repeats {added:,} images of rare classes")
    return training, held_out or None


def _require_room(images: Images, settings: Settings, device: torch.device) -> None:
    plans = settings.architecture.plan(images.shape, len(names_in(images, settings.architecture)))
    sizes = settings.architecture.sizes(plans, settings.samples)
    needs = step_memory(sizes, min(settings.batch_size, len(images)), value_bytes=4)
    if images.in_memory:
        needs["Lower image size, or stream the images from a Dataset."] = images.images.nbytes
    limits.require_memory(needs, device)


def _notes(
    images: Images, training: Images, held_out: Images | None, settings: Settings
) -> list[str]:
    notes = [*training.notes, *images.summary(), f"Layers: {settings.architecture.layers}"]
    length = f"{settings.minutes:g} minutes" if settings.minutes else f"{settings.steps:,} steps"
    things, unit = ("signals", "samples") if is_signal(images.shape) else ("images", "pixels")
    shifts = f", each moved by up to {settings.shift} {unit}" * bool(settings.shift)
    notes.append(f"Training for {length} on batches of {settings.batch_size:,} {things}{shifts}")
    if settings.precision == "bfloat16":
        notes.append("Training rounds the patches between layers to bfloat16; prediction does not")
    if held_out:
        kind = "are held out of training to" if settings.validation else "of the validation part"
        notes.append(f"{len(held_out):,} {things} {kind} choose the model to keep and calibrate it")
    return notes


def _changes(earlier: ImageModel, training: Images, settings: Settings) -> str:
    names = names_in(training, settings.architecture)
    kept = earlier.places_of(names, settings.architecture)
    lists = {
        "keeps": [names[place] for place in kept],
        "adds": [name for place, name in enumerate(names) if place not in kept],
        "drops": [name for place, name in enumerate(earlier.classes) if place not in kept.values()],
    }
    said = (f"{verb} {listed([*map(str, each)])}" for verb, each in lists.items() if each)
    return f"Going on from a trained model. It {'; '.join(said)}"


def _opened(model: ImageModel | str | Path | None) -> ImageModel | None:
    if isinstance(model, str | Path):
        return storage.read(storage.model_file(model), [ImageModel])[0]
    if model is not None and not isinstance(model, ImageModel):
        raise InputError("the model to start or grow from is no model of images")
    return model


def _checkpoint(folder: RunFolder | None, resume: bool) -> tuple[Any, Settings, str] | None:
    """The model, the settings and the data's fingerprint, of a run that is to be resumed."""
    if folder is None:
        return None
    folder.check_start(resume)
    if not folder.checkpoint.exists():
        return None
    learner, settings, training, _ = folder.read_checkpoint(ImageModel)
    return learner, settings, training["data"]


def train(
    data: Any,
    out: str | Path | None = None,
    settings: Settings | None = None,
    *,
    device: str | torch.device | None = None,
    resume: bool = False,
    grow_from: ImageModel | str | Path | None = None,
    start_from: ImageModel | str | Path | None = None,
    tensorboard: bool = False,
    reporter: Reporter | None = None,
    progress: bool = False,
) -> ImageModel:
    """Train a model, into the run folder `out` if it is given.

    `data` is what `data.training_part` gives, a pair of images and labels, a torch Dataset of such
    pairs, or a DataLoader over one. `grow_from` lends its hidden layers, and `start_from` all that
    it knows. `progress` shows what the command shows.
    """
    settings = settings or Settings()
    if grow_from and start_from:
        raise InputError("give a model to start from or one to grow from, not both")
    with set_up(out, device, resume, tensorboard, reporter, progress) as setup:
        shallower, earlier = _opened(grow_from), _opened(start_from)
        fingerprint, known = None, earlier
        if checkpoint := setup.team.from_leader(lambda: _checkpoint(setup.folder, resume)):
            resumed, stored, fingerprint = checkpoint
            settings = settings.filled_from(stored.flat())
            known = resumed
        if earlier:
            settings = earlier.continuing(settings)
        elif shallower:
            settings = settings.filled_from({"normalise": bool(shallower.architecture.normalise)})
        numeric = settings.architecture.task.numeric if settings.architecture.likelihood else None
        if known and numeric is None and known.model.likelihood.numeric:
            numeric = True
        spec = known.input_spec if known else None
        images = read_for_training(data, settings, spec, numeric, fingerprint)
        if known and images.numeric == known.model.likelihood.numeric:
            settings = settings.filled_from({"likelihood": known.architecture.likelihood})
        images = (suited := settings.suited_to(images)).labelled(images)
        precision = suited.usual_precision(backends.has_fast_bfloat16(setup.team.device))
        suited = suited.filled_from({"precision": precision})
        _require_room(images, suited, setup.team.device)
        training, aside = parts(images, suited, spec)
        held_out = _some(aside, _MAX_VALIDATED) if aside else None

        def start() -> ImageModel:
            if earlier:
                learner = earlier.continued(training, suited)
            else:
                learner = ImageModel.from_data(training, suited, shallower)
            learner.input_spec.remember(images, training, aside)
            return learner

        shared: dict[str, Any] = {"trained": training, "batch_size": suited.batch_size}
        judge = functools.partial(_judge, **shared)

        def finish(learner: ImageModel) -> None:
            setup.reporter.note("Learning which images are familiar")
            _finish(learner, held_out, **shared)

        notes, known_by = _notes(images, training, held_out, suited), images.fingerprint()
        notes += [_changes(earlier, training, suited)] if earlier and not checkpoint else []
        job = Job(ImageModel, suited, known_by, training, held_out, notes, start, judge, finish)
        return run(job, setup)
