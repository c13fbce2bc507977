"""Trains a model of images, from raw data to a calibrated model."""

from pathlib import Path
from typing import Any

import torch

from .. import backends, limits
from ..data import Images, Shape, is_signal
from ..errors import InputError, notify
from ..models.sizes import step_memory
from ..options import resolved
from ..runs.run import Job, Run, opened
from ..training.batches import balanced_rows
from ..training.reporting import Reporter
from . import features, finishing, pretrained, recipe, search, timing, transfer
from .input_spec import read_for_training, validation_split
from .model import ImageModel
from .settings import Settings
from .tasks import Regression, task_for


def _read(
    data: Any, settings: Settings, known: ImageModel | None, fingerprint: str | None
) -> tuple[Images, Settings]:
    """Read the data. A known model lends its form, and its likelihood if the labels suit that."""
    if isinstance(data, features.Features):
        return data, settings
    numeric = task_for(settings.likelihood).numeric if settings.likelihood else None
    if known is None:
        return read_for_training(data, settings, None, numeric, None), settings
    if numeric is None and known.task.numeric:
        numeric = True
    images = read_for_training(data, settings, known.input_spec, numeric, fingerprint)
    if images.numeric == known.task.numeric:
        settings = settings.filled_from({"likelihood": known.architecture.likelihood})
    return images, settings


def _require_room(images: Images, shape: Shape, settings: Settings, device: torch.device) -> None:
    plans = settings.plan(shape, len(task_for(settings.likelihood).names_in(images)))
    sizes = settings.sizes(plans, resolved(settings.samples))
    needs = step_memory(sizes, min(resolved(settings.batch_size), len(images)), value_bytes=4)
    if images.in_memory and not settings.backbone:
        needs["Lower image size, or stream the images from a Dataset."] = images.images.nbytes
    limits.require_memory(needs, device)


def _plan_in_words(training: Images, held_out: Images | None, settings: Settings) -> list[str]:
    things, unit = ("signals", "samples") if is_signal(training.shape) else ("images", "pixels")
    length = f"{settings.minutes:g} minutes" if settings.minutes else f"{settings.steps:,} steps"
    shifts = f", each moved by up to {settings.shift} {unit}" * bool(settings.shift)
    lines = [
        f"Layers: {settings.layers}",
        f"Training for {length} on batches of {settings.batch_size:,} {things}{shifts}",
    ]
    if settings.balance and (added := len(balanced_rows(training.classes())) - len(training)):
        lines.append(f"Each epoch repeats {added:,} {things} of rare classes")
    if settings.kl_warm_up:
        lines.append(f"The KL weight rises over the first {settings.kl_warm_up:.0%} of the run")
    if settings.rounds:
        lines.append("Training rounds the patches between layers to bfloat16; prediction does not")
    if held_out:
        kind = "are held out of training to" if settings.validation else "of the validation part"
        purpose = " and calibrate it" * settings.calibrate
        lines.append(f"{len(held_out):,} {things} {kind} choose the model to keep{purpose}")
    return lines


def _train(
    run: Run[ImageModel],
    data: Any,
    given: Settings,
    shallower: ImageModel | None,
    earlier: ImageModel | None,
) -> ImageModel:
    known, fingerprint, device = earlier, None, run.group.device
    if run.checkpoint:
        known, fingerprint = run.checkpoint.predictor, run.checkpoint.training["data"]
        given = given.filled_from(run.checkpoint.settings.as_dict())
    elif earlier:
        given = transfer.settings_to_continue(earlier, given)
    elif shallower:
        given = transfer.settings_to_grow(shallower, given)
    backbone = None if isinstance(data, features.Features) else pretrained.network(given, known)
    if backbone:
        given = given.filled_from({"image_size": backbone.side})
    images, given = _read(data, given, known, fingerprint)
    is_new = not (known or shallower)  # a trained model may have seen the folds
    if chooses := is_new and search.chooses(given, images):
        given = given.filled_from({"validation": 0.0})  # the folds take the place of a hold-out
    fast_bfloat16, usual = (
        backends.has_fast_bfloat16(device),
        pretrained.with_defaults(given, images),
    )
    settings = recipe.resolve(usual, images, fast_bfloat16)
    images = recipe.labelled(images, settings.likelihood)
    if backbone:
        spec = pretrained.fit_to(backbone, images, settings, known)
    _require_room(images, backbone.shape if backbone else images.shape, settings, device)
    epochs = (settings.steps or 0) * resolved(settings.batch_size) / len(images)
    if settings.minutes and usual.open_options() & {"kl_weight", "shift"}:
        alone = run.group.from_rank_zero(lambda: timing.epochs_in_time(images, settings, device))
        epochs = alone * run.group.size
        settings = recipe.resolve(usual, images, fast_bfloat16, epochs)
    if earlier and given.learning_rate is None:
        factor = transfer.rate_factor(earlier, images, settings)
        settings = settings.updated(learning_rate=factor * resolved(settings.learning_rate))

    run.claim_folder()
    run.announce(images.summary())
    if run.group.rank == 0:
        notify(*images.notes)
    fingerprint, folder = images.fingerprint(), run.own_folder
    if backbone:
        images = pretrained.features_of(images, backbone.to(device), spec, folder, run.reporter)
    known_spec = known.input_spec if known else None
    training, aside = validation_split(images, resolved(settings.validation), known_spec)
    held_out = finishing.some(aside, finishing.MAX_VALIDATED) if aside else None

    result = search.Result(settings)
    if run.checkpoint:
        result = search.Result.stored(settings, run.checkpoint)
    elif chooses or (is_new and search.needs_folds(given, training, held_out)):
        fixed = given if chooses else settings
        result = run.group.from_rank_zero(
            lambda: search.cross_validate(training, fixed, settings, epochs, device, run.reporter)
        )
    settings = result.settings
    for line in _plan_in_words(training, held_out, settings):
        run.reporter.note(line)

    def start() -> ImageModel:
        if earlier:
            predictor = transfer.continued(earlier, training, settings)
        elif shallower:
            predictor = transfer.grown(shallower, training, settings)
        else:
            predictor = result.started or ImageModel.from_data(training, settings)
        predictor.input_spec.remember(images, training, aside)
        if isinstance(predictor.task, Regression) and settings.log_targets is None:
            predictor.task.notify_of_logs()
        if settings.centre and given.centre is None:
            notify("Each signal's own mean is subtracted, as a baseline. --no-centre keeps it.")
        return predictor

    def finish(predictor: ImageModel) -> None:
        run.reporter.note("Learning which images are familiar")
        finishing.finish(predictor, training, held_out, result.out_of_fold, settings)
        if settings.kl_weight == 1:
            run.reporter.note("Computing the evidence lower bound over all training images")
            finishing.measure_bound(predictor, training)
            run.reporter.note(str(predictor.bound))

    trained = run.train(
        Job(
            settings,
            fingerprint,
            training,
            start,
            len(held_out or ()),
            lambda predictor: finishing.validate(predictor, training, resolved(held_out), settings),
            finish,
            result.seconds,
            result.tensors(),
        )
    )
    if backbone and folder:
        features.remove_from(folder)
    return trained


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
    """Train a model of images or signals, calibrate it, and give it a novelty score.

    Every guess about the data is raised as a `Notice`.

    Args:
        data: A path or a name as `dcgp train` takes it, what `data.training_part` gives, a pair of
            images and labels, a list of pictures' paths, a torch Dataset, or a DataLoader over one.
        out: A run folder to write. Without one, nothing is written.
        settings: The options. Those that are left open are suited to the data.
        device: Where to train. By default that is a GPU, if there is one.
        resume: Whether to continue the run in `out`.
        grow_from: A trained model, or its path, whose hidden layers the new one begins with.
        start_from: A trained model, or its path, that the new one begins as a copy of.
        tensorboard: Whether to log to `out/tensorboard` too.
        reporter: Takes the run's news.
        progress: Whether to show that news, as the command does.

    Returns:
        The trained model, in `eval()` mode.
    """
    if grow_from and start_from:
        raise InputError("give a model to start from or one to grow from, not both")
    with opened(ImageModel, out, device, resume, tensorboard, reporter, progress) as run:
        if run.checkpoint:  # it has all that it took from those
            grow_from = start_from = None
        shallower, earlier = transfer.opened(grow_from), transfer.opened(start_from)
        return _train(run, data, settings or Settings(), shallower, earlier)
