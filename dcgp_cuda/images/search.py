"""Lets small data choose their own settings, by cross-validation among a few candidates."""

import copy
import math
import time
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..data import Images, is_signal
from ..errors import notify
from ..models.architecture import MANY_IMAGES
from ..options import resolved
from ..runs.storage import Contents
from ..training.batches import balanced_rows
from ..training.loop import Loop
from ..training.reporting import Reporter
from . import finishing, pretrained, recipe
from .finishing import OutOfFold, Unseen
from .model import ImageModel
from .settings import Settings

_FOLDS = 3
_FOLD_STEPS = 2.0  # of all folds and candidates together, as a multiple of the run itself
_MIN_FOLD_STEPS = 150
_TIME_FRACTION, _MIN_MINUTES = 0.3, 0.1  # of a timed run, and the least that has a search
_CLEARLY = 2.0  # standard errors
_LONG_SIGNAL = 64  # samples
_VARYING_BASELINE = 3.0
_PREFIX, _MEANS_PREFIX = "folds.", "folds_of_means."


@dataclass(frozen=True)
class Result:
    """What a search found.

    Attributes:
        settings: The chosen ones.
        out_of_fold: Their predictions, by which the model is calibrated.
        seconds: The time that the search took.
        started: A model for those settings that has not been trained yet.
    """

    settings: Settings
    out_of_fold: OutOfFold | None = None
    seconds: float = 0.0
    started: ImageModel | None = None

    def tensors(self) -> dict[str, Tensor]:
        """Give what a checkpoint must hold, so that a resumed run is calibrated alike."""
        if not self.out_of_fold:
            return {}
        rows, unseen = self.out_of_fold
        return {f"{_PREFIX}rows": rows} | {
            f"{prefix}{index}": tensor
            for prefix, raw in zip((_PREFIX, _MEANS_PREFIX), unseen, strict=True)
            for index, tensor in enumerate(raw)
        }

    @classmethod
    def stored(cls, settings: Settings, checkpoint: Contents) -> Self:
        """Read the result of the search, if any, that a checkpoint's run began with."""
        of_folds, of_means = (
            [
                tensor
                for name, tensor in sorted(checkpoint.tensors.items())
                if name.startswith(prefix)
            ]
            for prefix in (_PREFIX, _MEANS_PREFIX)
        )
        if not of_folds:
            return cls(settings)
        *sampled, rows = of_folds
        out_of_fold = OutOfFold(rows, Unseen(sampled, of_means))
        return cls(settings, out_of_fold, checkpoint.training["search_seconds"])


@dataclass
class _Candidate:
    """Some settings, a model that was started for them, and its predictions of the folds so far."""

    name: str
    settings: Settings
    started: ImageModel
    rows: list[np.ndarray] = field(default_factory=list)
    predictions: list[Unseen] = field(default_factory=list)

    def predict_fold(self, images: Images, fold: np.ndarray, length: dict[str, Any]) -> None:
        """Train a copy of the model without the fold's rows, and predict those."""
        training = images[np.setdiff1d(np.arange(len(images)), fold)]
        predictor, settings = copy.deepcopy(self.started), self.settings.updated(**length)
        Loop(predictor.training_step(training, settings)).run()
        finishing.normalise(predictor, training, settings)
        self.predictions.append(Unseen.of(predictor, replace(images[fold], on_scale=True)))
        self.rows.append(fold)

    def out_of_fold(self) -> OutOfFold:
        rows = torch.from_numpy(np.concatenate(self.rows))
        return OutOfFold(rows, Unseen.joined(self.predictions))

    def losses(self, images: Images) -> Tensor:
        """The calibrated loss of each image that has been predicted."""
        (rows, unseen), task = self.out_of_fold(), self.started.task
        return task.validate(task.raw_type(*unseen.sampled), task.encode(images)[rows]).losses


def _allows_folds(given: Settings) -> bool:
    is_long = given.steps is None and (given.minutes is None or given.minutes >= _MIN_MINUTES)
    return is_long and given.calibrate


def chooses(given: Settings, images: Images) -> bool:
    """Tell whether a new run with these settings chooses among candidates."""
    return _allows_folds(given) and len(images) < recipe.SCARCE_IMAGES


def needs_folds(given: Settings, training: Images, held_out: Images | None) -> bool:
    """Tell whether a new run can afford folds, and has too little held out to do without."""
    has_rare_class = not training.numeric and len(balanced_rows(training.classes())) > len(training)
    return _allows_folds(given) and len(training) < MANY_IMAGES and (not held_out or has_rare_class)


def _signal_models(length: int, given: Settings) -> dict[str, dict[str, Any]]:
    """Give models whose last layer sums over many patches, unlike the usual one's."""

    def layer(size: int, stride: int, pool: int, inducing: int, channels: int) -> str:
        sizes = f":m{inducing}" * (not given.inducing) + f":c{channels}" * (not given.channels)
        return f"1x{size}:1x{stride}:same:max1x{pool}{sizes}"

    def stride_for(patches: int) -> int:
        return 2 ** max(0, math.ceil(math.log2(length / patches)))

    def four_layers(stride: int) -> str:
        first = layer(7 if stride == 1 else max(8, 2 * stride), stride, 2, 24, 16)
        return ",".join([first, *[layer(7, 1, 2, 48, 32)] * 2, last])

    last, wide = "1x3:1:same" + ":m128" * (not given.inducing), stride_for(100)
    models: dict[str, dict[str, Any]] = {
        "a sum over patches wherever they lie": {
            "layers": four_layers(stride_for(400)),
            "positions": False,
            "shift": 0,
        },
        "a sum over patches, with long shifts": {
            "layers": four_layers(stride_for(200)),
            "shift": min(length // 14, 1000),
        },
        "two layers of long patches": {
            "layers": f"{layer(4 * wide, wide, 4, 64, 48)},{last}",
            "shift": length // 28,
        },
    }
    return {name: changes | {"batch_size": 32} for name, changes in models.items()}


def _variations(
    images: Images, given: Settings, usual: Settings, epochs: float
) -> dict[str, dict[str, Any]]:
    """Give each candidate's name and changes. Only what the user left open is varied."""
    open_options, length = given.open_options(), images.shape[2]
    variations: dict[str, dict[str, Any]] = {"the given settings": {}}
    if usual.backbone:
        weights = {name: {"kl_weight": weight} for name, weight in pretrained.KL_WEIGHTS.items()}
        return weights if "kl_weight" in open_options else variations
    if "shift" in open_options:
        shift = recipe.usual_shift(images, epochs)
        variations = {f"shifts of {n}" if n else "no shifts": {"shift": n} for n in (shift, 0)}
    if is_signal(images.shape) and length >= _LONG_SIGNAL and "layers" in open_options:
        for name, changes in _signal_models(length, given).items():
            variations[name] = {option: changes[option] for option in changes.keys() & open_options}
    if "centre" in open_options and recipe.baseline_ratio(images) > _VARYING_BASELINE:
        variations = {
            f"{name}, {'without' if centre else 'with'} the baseline": changes | {"centre": centre}
            for name, changes in variations.items()
            for centre in (usual.centre, not usual.centre)
        }
    return variations


def _candidates(
    images: Images, given: Settings, usual: Settings, epochs: float, device: torch.device
) -> list[_Candidate]:
    """The start looks at no image's own label, so one start serves all folds and all shifts."""
    started: dict[Settings, ImageModel] = {}
    candidates = []
    for name, changes in _variations(images, given, usual, epochs).items():
        settings = usual.updated(**changes)
        if (key := settings.updated(shift=0)) not in started:
            started[key] = ImageModel.from_data(images, settings).to(device)
        candidates.append(_Candidate(name, settings, started[key]))
    return candidates


def _survivors(candidates: list[_Candidate], images: Images) -> list[_Candidate]:
    """Sort the candidates, best first, and drop those that are clearly worse than the best."""
    if len(candidates) == 1:
        return candidates
    scored = sorted(((c.losses(images), c) for c in candidates), key=lambda pair: pair[0].mean())
    excesses = [(losses - scored[0][0], candidate) for losses, candidate in scored]
    return [
        candidate
        for excess, candidate in excesses
        if excess.mean() <= _CLEARLY * excess.std(correction=0) / len(excess) ** 0.5
    ]


def cross_validate(
    images: Images,
    given: Settings,
    usual: Settings,
    epochs: float,
    device: torch.device,
    reporter: Reporter,
) -> Result:
    """Choose among a few candidates by their out-of-fold negative log likelihood.

    Each fold is a shorter run. A candidate that is clearly behind is dropped after any fold.

    Args:
        images: The training images.
        given: The user's settings, none of which is varied.
        usual: Those with the rest filled in by the fixed rules.
        epochs: How many passes over the images the run will make.
        device: Where to train.
        reporter: Is told what was chosen.
    """
    began, fold_of = time.monotonic(), images.folds(_FOLDS, usual.seed)
    folds = [rows for fold in range(_FOLDS) if (rows := np.flatnonzero(fold_of == fold)).size]
    if not folds:  # every image is the last of its class
        return Result(usual)
    candidates = _candidates(images, given, usual, epochs, device)
    tried = [candidate.name for candidate in candidates]
    reporter.note(f"Cross-validating in {len(folds)} folds: {'; '.join(tried)}")
    if usual.minutes:
        seconds = 60 * _TIME_FRACTION * usual.minutes
        length = {"minutes": max(seconds / 60 / (len(folds) * len(candidates)), 0.001)}
    else:
        seconds = math.inf
        steps = _FOLD_STEPS * resolved(usual.steps) / (_FOLDS * len(candidates))
        length = {"steps": max(round(steps), _MIN_FOLD_STEPS)}
    for fold in folds:
        for candidate in candidates:
            candidate.predict_fold(images, fold, length)
        candidates = _survivors(candidates, images)
        if time.monotonic() - began > seconds:
            break
    best = candidates[0]
    if usual.likelihood == "gaussian":  # a short run may be too rough to show what shifts blur
        best = min(candidates, key=lambda candidate: bool(candidate.settings.shift))
    if usual.backbone:  # only a clear gain is worth giving up the bound
        best = max(candidates, key=lambda candidate: resolved(candidate.settings.kl_weight))
    if len(tried) > 1:
        notify(f"Cross-validation chose {best.name}, out of: {'; '.join(tried)}")
    spent = min(time.monotonic() - began, 2 * seconds)  # most of a timed run is left to train
    return Result(best.settings, best.out_of_fold(), spent, best.started.cpu())
