"""Trains other models for as long as ours took: python -m bench.rivals DATA [GROUP/NAME ...]

DATA is as for bench.accuracy, whose runs these follow; those that are missing are made first. A
rival gets the same images, whitening, flips, shifts, smoothing and balancing, the same likelihood,
the same calibration on the same held-out images or folds, and the same processor time on as many
threads.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dcgp_cuda import Settings
from dcgp_cuda.data import Images
from dcgp_cuda.images import finishing, recipe, search
from dcgp_cuda.images.input_spec import validation_split
from dcgp_cuda.images.tasks import task_for
from dcgp_cuda.models.novelty import Novelty, observe_all
from dcgp_cuda.models.novelty_features import Features
from dcgp_cuda.models.preprocessing import Standardise
from dcgp_cuda.ops.update import DECAY_SHARE
from dcgp_cuda.training.batches import balanced_rows
from dcgp_cuda.training.validation import Validation

from . import experiments, unfamiliar
from .experiments import Experiment, Record
from .networks import DeepCnn, DeepKernel, Network, ShallowCnn

NETWORKS = {"CNN": DeepCnn, "shallow CNN": ShallowCnn, "deep kernel learning": DeepKernel}
_WARM_UP = 0.1
_FOLDS, _FOLD_TIME = 3, 0.1  # each takes this fraction of the whole time
_BATCH = 250  # images in a prediction


class Rival:
    """A network that is trained and calibrated as our model was.

    Args:
        kind: The network's class.
        images: The training part.
        settings: Those of our run, with nothing left open.
        seconds: The processor time that our run took.
        folds: Whether our run was calibrated out of fold.
    """

    def __init__(
        self, kind: type, images: Images, settings: Settings, seconds: float, folds: bool = False
    ) -> None:
        torch.manual_seed(settings.seed)
        self.kind, self.settings = kind, settings
        images = recipe.labelled(images, settings.likelihood)
        self.training, aside = validation_split(images, settings.validation, None)
        self.held_out = finishing.some(aside, finishing.MAX_VALIDATED) if aside else None
        self.standardise = Standardise(images.shape[0], settings.whiten, bool(settings.centre))
        sample = torch.from_numpy(finishing.some(self.training, 1000).images)
        self.standardise.fit(sample, settings.whiten_ridge)
        task_type = task_for(settings.likelihood)
        self.task = task_type(task_type.names_in(self.training))
        self.likelihood = settings.make_likelihood(len(self.task.names))
        self.task.start(self.training, settings, self.likelihood)

        unseen = self._out_of_fold(_FOLD_TIME * seconds) if folds else []
        seconds *= 1 - _FOLD_TIME * len(unseen)
        self.network, self.steps = self._trained(self.training, self.held_out, seconds)
        if self.held_out:
            unseen.append(self._raw_and_labels(self.network, self.held_out))
        if unseen:
            *raw, y = (torch.cat(parts) for parts in zip(*unseen, strict=True))
            self.task.calibrate(self.task.raw_type(*raw), y)

    def _inputs(self, images: Tensor, *moves: Any) -> Tensor:
        return self.standardise(images, *moves).contiguous(memory_format=torch.channels_last)

    def _out_of_fold(self, seconds: float) -> list[tuple[Tensor, ...]]:
        fold_of, parts = self.training.folds(_FOLDS, self.settings.seed), []
        for fold in np.unique(fold_of[fold_of >= 0]):
            network, _ = self._trained(self.training[fold_of != fold], None, seconds)
            parts.append(self._raw_and_labels(network, self.training[fold_of == fold]))
        return parts

    def _trained(
        self, data: Images, held_out: Images | None, seconds: float
    ) -> tuple[Network, int]:
        """A new network after so much training, and the steps that it took."""
        settings, validation = self.settings, None
        outputs = len(self.task.names) * (2 if settings.likelihood == "gaussian" else 1)
        network = self.kind(data.shape, outputs).to(memory_format=torch.channels_last)
        network.likelihood = self.likelihood
        optimiser = network.optimiser(len(data))
        if held_out:
            y = self.task.encode(held_out)
            validation = Validation(
                network,
                lambda: self.task.validate(self._raw(network, held_out.images), y),
                len(held_out),
                settings,
            )
        data = data[balanced_rows(data.classes())] if settings.balance else data
        images, labels = torch.from_numpy(data.images), self.task.encode(data)
        peaks = [group["lr"] for group in optimiser.param_groups]
        size, began, step = min(settings.batch_size, len(data)), time.process_time(), 0
        while True:
            for rows in torch.randperm(len(data))[: len(data) // size * size].split(size):
                done = (time.process_time() - began) / seconds
                if validation and (done >= 1 or step == validation.next_step(max(step - 1, 0))):
                    validation.score(step)
                if done >= 1:
                    if validation:
                        validation.load_best()
                    return network.eval(), step
                for group, peak in zip(optimiser.param_groups, peaks, strict=True):
                    group["lr"] = peak * min(1, done / _WARM_UP + 0.01, (1 - done) / DECAY_SHARE)
                optimiser.zero_grad()
                x = self._inputs(images[rows], settings.flip, settings.shift, settings.cutout)
                network.train().loss(x, labels[rows], len(data)).backward()
                optimiser.step()
                step += 1

    @torch.no_grad()
    def _raw(self, network: Network, pixels: np.ndarray) -> Any:
        """The likelihood's own prediction, averaged over the mirror image if ours is."""
        parts = []
        for x in torch.as_tensor(pixels).split(_BATCH):
            views = [x, x.flip(3)] if self.settings.flip else [x]
            moments = zip(*(network(self._inputs(view)) for view in views), strict=True)
            mean, var = (torch.stack(each).double() for each in moments)
            parts.append(self.likelihood.predictive(mean, var))
        return self.task.raw_type(*(torch.cat(each) for each in zip(*parts, strict=True)))

    def _raw_and_labels(self, network: Network, images: Images) -> tuple[Tensor, ...]:
        return *self._raw(network, images.images), self.task.encode(images)

    def scores(self, test: Images) -> Record:
        """Score the calibrated network, as `dcgp evaluate` would."""
        prediction = self.task.present(self._raw(self.network, test.images), lambda same: same)
        return self.task.scores(prediction, test)

    @torch.no_grad()
    def _observe(self, pixels: Tensor) -> tuple[Features, Any]:
        features, f = self.network.features(self._inputs(pixels))
        mean = f[None].double()
        return features, self.task(self.likelihood.predictive(mean, torch.zeros_like(mean)))

    def fit_novelty(self) -> None:
        """Give the network our novelty score, on its own features."""
        trained, held_out = (
            torch.from_numpy(images.images).split(self.settings.batch_size) if images else None
            for images in (finishing.familiar(self.training), self.held_out)
        )
        base_rate = self.task.base_rate(self.task.encode(self.training))
        self.novelty = Novelty.fit(self._observe, trained, held_out, 1, base_rate)

    def both_predictions(self, pixels: np.ndarray) -> unfamiliar.Predictions:
        """Predict classes with the novelty score, and without it."""
        features, plain = observe_all(self._observe, torch.as_tensor(pixels).split(_BATCH))
        if self.settings.flip:
            plain = self.task(self._raw(self.network, pixels))
        assessment = self.novelty(features)
        scored = plain.towards(self.novelty.base_rate, assessment.trust)
        return unfamiliar.Predictions(assessment.applied_to(scored), plain)


def contest(experiment: Experiment, ours: Record, name: str, root: Path) -> Record:
    """Train the named rival for as long as our run took, and measure it in the same ways."""
    images, test = experiment.parts(root)
    settings, threads = Settings().updated(**ours["settings"]), torch.get_num_threads()
    torch.set_num_threads(ours["threads"])
    given, (training, aside) = (
        experiment.settings,
        validation_split(images, settings.validation, None),
    )
    folds = search.chooses(given, images) or search.needs_folds(given, training, aside)
    rival = Rival(NETWORKS[name], images, settings, ours["cpu_seconds"], folds)
    torch.set_num_threads(threads)
    result = {
        "steps": rival.steps,
        "parameters": sum(parameter.numel() for parameter in rival.network.parameters()),
        "scores": {key: value for key, value in rival.scores(test).items() if key != "per_class"},
    }
    if experiment.novelty:
        rival.fit_novelty()
        predict, y = rival.both_predictions, rival.task.encode(test)
        result |= unfamiliar.measure(
            experiment, root, predict, test.images, y, predict(test.images)
        )
    return result


def main() -> None:
    arguments, chosen = experiments.choose(__doc__)
    for group, experiment in (pair for pair in chosen if pair[1].rivals):
        if experiment.name not in experiments.results(group):
            result = experiments.run(experiment, arguments.root, arguments.runs / group, "cpu")
            experiments.record(group, experiment.name, result)
        ours = experiments.results(group)[experiment.name]
        for name in experiment.rivals:
            result = contest(experiment, ours, name, arguments.root)
            experiments.record("rivals", f"{experiment.name}: {name}", result)
