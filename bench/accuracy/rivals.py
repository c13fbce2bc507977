"""Trains other models for as long as ours took: python -m bench.rivals DATA [GROUP/NAME ...]

DATA is as for bench.accuracy, whose runs these follow; those that are missing are made first. A
rival gets the same images, whitening, flips, shifts and smoothing, the same validation part to keep
and calibrate its best model on, and the same processor time on as many threads.
"""

import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dcgp_cuda import Prediction, Settings, Softmax
from dcgp_cuda.data import Split
from dcgp_cuda.images import fit
from dcgp_cuda.images.preprocessing import Standardise
from dcgp_cuda.models import calibration, metrics
from dcgp_cuda.models.predictions import entropy
from dcgp_cuda.ops.update import DECAY_SHARE
from dcgp_cuda.training.validation import Validation, Verdict

from . import experiments, unfamiliar
from .experiments import Experiment, Record
from .networks import DeepCnn, DeepKernel, Network, ShallowCnn

NETWORKS = {"CNN": DeepCnn, "shallow CNN": ShallowCnn, "deep kernel learning": DeepKernel}
_WARM_UP = 0.1


class Rival:
    def __init__(self, kind: type, images: Split, settings: Settings, seconds: float) -> None:
        torch.manual_seed(settings.seed)
        self.settings, self.temperature = settings, 1.0
        training, held_out = fit.parts(images, settings)
        held_out = held_out[:2000]
        self.standardise = Standardise(images.shape[0], settings.whiten)
        self.standardise.fit(torch.from_numpy(training.images[:1000]))
        network = kind(images.shape, int(images.labels.max()) + 1)
        network.smoothing = settings.architecture.smoothing
        validation = Validation(held_out, self._judge, settings)
        self.steps = self._train(network, training, validation, seconds)
        self.network, y = validation.kept, torch.from_numpy(held_out.labels)
        self.temperature = calibration.best_temperature(self.predict(held_out.images), y)

    def _inputs(self, images: Tensor, *moves: Any) -> Tensor:
        return self.standardise(images, *moves).contiguous(memory_format=torch.channels_last)

    def _train(self, network: Network, data: Split, validation: Validation, seconds: float) -> int:
        images, labels = torch.from_numpy(data.images), torch.from_numpy(data.labels)
        optimiser = network.to(memory_format=torch.channels_last).optimiser()
        peaks, settings = [group["lr"] for group in optimiser.param_groups], self.settings
        size, began, step = min(settings.batch_size, len(data)), time.process_time(), 0
        while True:
            for rows in torch.randperm(len(data))[: len(data) // size * size].split(size):
                done = (time.process_time() - began) / seconds
                if done >= 1 or (step and step == validation.next_step(step - 1)):
                    validation.score(network.eval(), step)  # GPyTorch drops its caches there
                if done >= 1:
                    return step
                for group, peak in zip(optimiser.param_groups, peaks, strict=True):
                    group["lr"] = peak * min(1, done / _WARM_UP + 0.01, (1 - done) / DECAY_SHARE)
                optimiser.zero_grad()
                x = self._inputs(images[rows], settings.flip, settings.shift, settings.cutout)
                network.train().loss(x, labels[rows], len(data)).backward()
                optimiser.step()
                step += 1

    @torch.no_grad()
    def _probs(self, network: Network, images: Tensor) -> Tensor:
        views = [images, images.flip(3)] if self.settings.flip else [images]
        each = [torch.cat([network.eval()(self._inputs(x)) for x in v.split(250)]) for v in views]
        return torch.stack(each).mean(0)

    def _judge(self, network: Network, held_out: Split) -> Verdict:
        probs = self._probs(network, torch.from_numpy(held_out.images))
        found = Prediction(probs, entropy(probs), 0 * entropy(probs))
        return Verdict(
            *Softmax(names=range(probs.shape[1])).verdict(found, torch.from_numpy(held_out.labels))
        )

    def predict(self, images: object) -> Tensor:
        probs = self._probs(self.network, torch.as_tensor(images))
        return calibration.cooled(probs, self.temperature)


def contest(experiment: Experiment, ours: Record, name: str, root: Path) -> Record:
    images, test = experiment.parts(root)
    settings, threads = Settings().updated(**ours["settings"]), torch.get_num_threads()
    torch.set_num_threads(ours["threads"])
    rival = Rival(NETWORKS[name], images, settings, ours["cpu_seconds"])
    torch.set_num_threads(threads)
    probs, y = rival.predict(test.images), torch.from_numpy(test.labels)
    auc = metrics.by_class(probs, y, range(probs.shape[1]))["auc"]
    sets = unfamiliar.sets(experiment, root) if experiment.novelty else {}
    others = {kind: rival.predict(each) for kind, each in sets.items()}
    return {
        "steps": rival.steps,
        "parameters": sum(parameter.numel() for parameter in rival.network.parameters()),
        "scores": metrics.scores(probs, y) | {"auc": auc},
        "unfamiliar": {
            kind: {
                "entropy": metrics.auroc(entropy(probs), entropy(each)),
                "sure": unfamiliar.share_sure(each),
            }
            for kind, each in others.items()
        },
    }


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
