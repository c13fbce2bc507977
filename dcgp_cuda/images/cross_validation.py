"""Scores a whole recipe by cross-validation: each fold is predicted by a run that never met it."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .. import backends
from ..data import Images, Splits
from ..errors import InputError, notify
from ..runs.predictor import Columns
from ..training.reporting import Reporter, display
from . import pretrained, recipe
from .input_spec import read_for_training
from .settings import Settings
from .tasks import SkewedEstimate, task_for
from .train import train

_MEANS = "log_density", "elbo", "elbo_se"  # each depends on its fold's own model
_COUNTS = "count", "unfamiliar", "per_class"  # which have no spread


@dataclass(frozen=True)
class CrossValidation:
    """What `cross_validate` found.

    Attributes:
        scores: Those of `ImageModel.scores`, over all folds' images together. Then `folds`, a list
            of the same for each fold, and `sd`, each score's standard deviation between the folds.
        rows: (N,): the images that were scored, as ascending rows of the data.
        fold: (N,): the fold of each, from 0.
        prediction: Their out-of-fold `Prediction` or `Estimate`.
        classes: The class, label or target of each of its columns.
        columns: All of that as a table, as `dcgp cross-validate --out` writes it.
    """

    scores: dict[str, Any]
    rows: np.ndarray
    fold: np.ndarray
    prediction: Any
    classes: list[Any]
    columns: Columns


def _dealt(images: Images, folds: int, seed: int) -> np.ndarray:
    fold_of = images.folds(folds, seed)
    if (filled := len(np.unique(fold_of[fold_of >= 0]))) < folds:
        raise InputError(
            f"{images.name} fills only {filled} of {folds} folds, since each group and the copies "
            "of an image stay together, and every class must stay in training. Ask for fewer."
        )
    if always := int((fold_of < 0).sum()):
        notify(
            f"{always:,} of the {len(images):,} images are always trained on and never scored, "
            "since their class would otherwise be missing from training"
        )
    return fold_of


def _joined(predictions: list[Any], order: np.ndarray) -> Any:
    """Put the folds' predictions into one, with its rows in that order."""

    def column(parts: Any) -> torch.Tensor:
        return torch.cat(list(parts))[order]

    tensors = [column(parts) for parts in zip(*predictions, strict=True)]
    if hasattr(predictions[0], "interval"):  # some folds may have modelled a logarithm
        joined: Any = SkewedEstimate(*tensors)
        joined.bounds = tuple(map(column, zip(*(p.interval for p in predictions), strict=True)))
        joined.modelled = joined
    else:
        joined = type(predictions[0])(*tensors)
    for flag in "novelty", "unfamiliar", "trust":
        setattr(joined, flag, column(getattr(each, flag) for each in predictions))
    return joined


def _summary(pooled: dict[str, Any], folds: list[dict[str, Any]]) -> dict[str, Any]:
    """Add the folds' scores, and their spreads, to the scores of all predictions together."""
    shared = {
        key: [fold[key] for fold in folds]
        for key in folds[0]
        if all(fold.get(key) is not None for fold in folds)
    }
    means = {
        key: float(np.average(shared[key], weights=shared["count"]))
        for key in _MEANS
        if key in shared
    }
    spreads = {
        key: np.std(values, 0, ddof=1).tolist()
        for key, values in shared.items()
        if key not in _COUNTS
    }
    return pooled | means | {"unfamiliar": sum(shared["unfamiliar"]), "sd": spreads, "folds": folds}


def _cross_validate(
    data: Any, folds: int, settings: Settings, device: torch.device, reporter: Reporter
) -> CrossValidation:
    if backbone := pretrained.network(settings):
        settings = settings.filled_from({"image_size": backbone.side})
    numeric = task_for(settings.likelihood).numeric if settings.likelihood else None
    images = read_for_training(data, settings, None, numeric, None, whole=True)
    # One likelihood and one kind of labels serve all folds, whatever a fold's own look like.
    usual = recipe.resolve(pretrained.with_defaults(settings, images), images)
    settings = settings.updated(likelihood=usual.likelihood)
    images = replace(recipe.labelled(images, usual.likelihood), splits=Splits())
    task_for(usual.likelihood).names_in(images)  # refuses a single class
    for line in images.summary():
        reporter.note(line)
    notify(*images.notes)
    images, fold_of = replace(images, notes=()), _dealt(images, folds, settings.seed)
    if backbone:
        spec = pretrained.fit_to(backbone, images, settings)
        images = pretrained.features_of(images, backbone.to(device), spec, None, reporter)

    predictions, scores = [], []
    for fold in range(folds):
        reporter.note(f"Fold {fold + 1} of {folds}")
        training, test = (images[np.flatnonzero(m)] for m in (fold_of != fold, fold_of == fold))
        with warnings.catch_warnings(record=True) as raised:
            model = train(training, None, settings, device=device, reporter=reporter)
        for each in raised:
            warnings.warn(f"Fold {fold + 1}: {each.message}", each.category, stacklevel=1)
        predictions.append(model.predict(replace(test, on_scale=True)))
        scores.append(model.scores_of(predictions[-1], test))

    rows = np.concatenate([np.flatnonzero(fold_of == fold) for fold in range(folds)])
    prediction, rows = _joined(predictions, rows.argsort()), np.sort(rows)
    scored, task = images[rows], model.task
    columns = [
        ("index", rows) if scored.names is None else ("name", scored.names.tolist()),
        *task.columns(prediction),
        ("novelty", prediction.novelty.float().numpy()),
        ("unfamiliar", prediction.unfamiliar.int().numpy()),
        ("fold", fold_of[rows]),
        ("truth", task.true_labels(scored)),
    ]
    summary = _summary(task.scores(prediction, scored), scores)
    return CrossValidation(summary, rows, fold_of[rows], prediction, model.classes, columns)


def cross_validate(
    data: Any,
    folds: int = 5,
    settings: Settings | None = None,
    *,
    device: str | torch.device | None = None,
    progress: bool = False,
) -> CrossValidation:
    """Score every image of a training part, each by a model that was trained without it.

    Each class is spread evenly over the folds, and each group and the copies of an image stay in
    one. Every fold gets a whole run, which chooses its settings and calibrates itself on its own
    training images. A backbone's features are computed once.

    Args:
        data: Anything that `train` takes. No test part is set aside, and if it has a validation or
            test part of its own, that is not used.
        folds: How many folds.
        settings: The options of each run. Their seed also decides the folds.
        device: Where to train. By default that is a GPU, if there is one.
        progress: Whether to show the runs' news, on standard error.

    Returns:
        The scores, and the out-of-fold predictions.
    """
    with display(stderr=True) if progress else nullcontext(Reporter()) as reporter:
        chosen = backends.choose_device(device)
        return _cross_validate(data, folds, settings or Settings(), chosen, reporter)
