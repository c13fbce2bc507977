"""Teaches a finished model new images and new classes, without its old images."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..data import Images
from ..data.hashes import NO_HASHES
from ..data.labels import listed, plain_spelling
from ..errors import InputError, notify
from ..likelihoods import Likelihood, Prediction
from ..models.novelty_features import Features
from ..models.refit import Posterior, Refit
from ..options import resolved
from .memory import Memory, Rows, fingerprint, recall
from .tasks import Classification, Task

if TYPE_CHECKING:
    from .model import ImageModel

_FOLDS = 3
_MIN_KL_WEIGHT = 0.1  # at less, a few new images would be learnt by heart


def _unmet(predictor: ImageModel, images: Images) -> Images:
    """A known image would count twice, and one that was held out would spoil the test."""
    seen = predictor.input_spec.seen
    if (met := images.among(np.union1d(seen.used, seen.tested))).all():
        raise InputError(
            f"nothing in {images.name} is new: the model was trained on all of it, or holds it out"
        )
    if met.any():
        notify(
            f"Left out {met.sum():,} of the {len(images):,} images, since the model was trained on "
            "them or holds them out"
        )
    return images[np.flatnonzero(~met)]


def _new_classes(known: list[Any], images: Images, spelling: str | None) -> list[Any]:
    """Find the labels that are no known class. Among numbers, a folder named 7 is the number 7."""
    texts, plain = {*map(str, known)}, {plain_spelling(str(name)): name for name in known}
    new = [name for name in np.unique(images.classes()).tolist() if str(name) not in texts]
    for name in new:
        if plain_spelling(str(name)) in plain and spelling != "keep":
            raise InputError(
                f"the new label {name!r} is nearly the model's class "
                f"{plain[plain_spelling(str(name))]!r}. Spell it the same, or more differently."
            )
    if all(isinstance(name, int) for name in known):
        return [int(n) if str(n).isdecimal() and str(int(n)) == str(n) else n for n in new]
    return [*map(str, new)]


def _emphasis(rows: Rows, classes: int, added: int) -> Tensor:
    """Give (classes,) factors on the weights, which make an added class as common as the others.

    A user's few examples of it do not say that it is rare.
    """
    totals, factors = rows.y.bincount(rows.weight, classes), torch.ones(classes).double()
    usual, own = totals[: classes - added].mean(), totals[classes - added :]
    factors[classes - added :] = (usual / own).clamp_min(1).nan_to_num(posinf=1)
    return factors


def _with_classes(raw: list[Tensor], now: Prediction) -> list[Tensor]:
    """Give old predictions the probabilities that the model now has for the new classes."""
    old = Prediction(*raw)
    new = now.probs[:, old.probs.shape[1] :]
    return [*old.with_probs(torch.cat([old.probs * (1 - new.sum(1, keepdim=True)), new], 1))]


class _Update:
    """One update. It works on a copy of the model, so a failure leaves the model as it was."""

    def __init__(
        self, predictor: ImageModel, memory: Memory, images: Images, new: list[Any]
    ) -> None:
        shared = {id(each): each for each in (predictor.backbone, predictor.memory)}
        self.trial, self.memory, self.images = copy.deepcopy(predictor, shared), memory, images
        self.new, self.added = len(new), memory.added + len(new)
        self.task: Task = copy.deepcopy(predictor.task).cpu()
        if new:
            self.task = Classification([*predictor.classes, *new])
            smoothing = predictor.architecture.smoothing or 0
            self.task.calibration.floor.fill_(smoothing / len(self.task.names))
        self.fresh = Rows.of(predictor, images, self.task.encode(images), torch.ones(len(images)))
        self.rows, self.known = memory.trained.followed_by(self.fresh), len(memory.trained.y)
        self.likelihood: Likelihood = copy.deepcopy(predictor.model.likelihood).cpu()
        self.refit = Refit(
            Posterior.of(predictor.model.output),
            self.likelihood,
            self.rows.projection,
            self.rows.y,
            self.known,
            self.new,
            max(resolved(predictor.kl_weight), _MIN_KL_WEIGHT),
        )

    def weights(self, rows: Rows, among: Rows) -> Tensor:
        """Give the rows' weights, with the emphasis that added classes have among those."""
        if not self.added:
            return rows.weight
        return rows.weight * _emphasis(among, len(self.task.names), self.added)[rows.y]

    def fit(self, without: np.ndarray) -> Posterior:
        """Give the copy a last layer that has learnt all new images but those rows."""
        weight = self.rows.weight.index_fill(0, self.known + torch.from_numpy(without), 0)
        rows = self.rows._replace(weight=weight)
        posterior = self.refit.posterior(self.weights(rows, rows))
        posterior.put_into(self.trial.model.output)
        return posterior

    def out_of_fold(self) -> tuple[Rows, list[Tensor]]:
        """Give the images that are to calibrate the model, and the new ones' raw predictions."""
        checked, trained, parts = self.memory.checked, self.memory.trained, []
        # A new image is to have the same weight beside the old ones as it has in training.
        share = checked.weight.sum() / trained.weight.sum()
        fold_of = self.images.folds(_FOLDS, seed=0)
        for fold in range(_FOLDS):
            if (rows := np.flatnonzero(fold_of == fold)).size:
                self.fit(without=rows)
                parts.append(self.trial.raw_batches([self.images[rows]], self.trial.samples))
                fresh = self.fresh.select(torch.from_numpy(rows))
                checked = checked.followed_by(fresh._replace(weight=share * fresh.weight))
        return checked, [torch.cat(each) for each in zip(*parts, strict=True)]

    def calibrate(self, memory: Memory, base_rate: Tensor) -> None:
        """Fit the calibration anew, to the old images' predictions and the new ones'."""
        task, checked = self.task, memory.checked
        task.restart(base_rate, memory.balancing)
        if memory.raw and isinstance(task, Classification):
            counts = functional.one_hot(checked.y, len(task.names))
            task.calibration.fit(memory.raw[0], self.weights(checked, self.rows)[:, None] * counts)
        elif memory.raw:
            task.calibrate(task.raw_type(*memory.raw), checked.y)

    def features(self, rows: Rows, posterior: Posterior) -> Features:
        """Give what the novelty score now reads of those images."""
        moments = posterior.moments(rows.projection)
        return Features.again(rows.early.double(), rows.late.double(), *moments, self.likelihood)

    def run(self) -> tuple[Posterior, Memory]:
        """Fit the last layer, the task's calibration and the copy's novelty score."""
        old = self.memory
        checked, new_raw = self.out_of_fold() if old.raw else (old.checked, [])
        posterior, raw = self.fit(without=np.empty(0, int)), old.raw
        if raw and self.new:
            mean, var = posterior.moments(old.checked.projection)
            raw = _with_classes(raw, self.likelihood.predictive(mean[None], var[None]))
        if new_raw:
            raw = [torch.cat(pair) for pair in zip(raw, new_raw, strict=True)]
        balancing = functional.pad(old.balancing, (0, self.new))
        memory = Memory("", self.rows, checked, raw, old.held_out, balancing, self.added)

        base_rate = self.task.base_rate(self.rows.y, self.weights(self.rows, self.rows))
        self.calibrate(memory, base_rate)
        held_out = checked.select(slice(old.held_out))
        unseen = self.features(held_out, posterior) if old.held_out else None
        novelty = resolved(self.trial.model.novelty).cpu()
        novelty.refit(self.features(self.rows, posterior), unseen, base_rate)
        return posterior, memory


@torch.inference_mode(False)
def update(predictor: ImageModel, images: Images) -> None:
    """Do as `ImageModel.update`, for labelled images that are in the model's form."""
    memory, spec, new = recall(predictor), predictor.input_spec, []
    images = _unmet(predictor, images)
    if isinstance(predictor.task, Classification):
        images = images.named(predictor.classes)
        new = _new_classes(predictor.classes, images, spec.reading.get("spelling"))
    else:
        predictor.task.encode(images)  # refuses other columns before the work
    job = _Update(predictor, memory, predictor.encoded(images), new)
    posterior, memory = job.run()

    device = predictor.standardise.mean.device
    posterior.put_into(predictor.model.output)
    predictor.model.novelty = resolved(job.trial.model.novelty).to(device)
    predictor.task, predictor.bound = job.task.to(device).train(predictor.training), None
    if predictor.task_of_means is not None:
        predictor.task_of_means = copy.deepcopy(predictor.task)
    spec.seen = spec.seen.adding(images.all_hashes(), NO_HASHES, NO_HASHES)
    predictor.memory = replace(memory, model=fingerprint(predictor))
    if new:
        notify(f"Added the class{'es' * (len(new) > 1)} {listed([*map(str, new)])}")
