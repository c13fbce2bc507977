"""Trains other models for as long as ours took: python -m bench.rivals DATA [GROUP/NAME ...]

DATA is as for bench.accuracy, whose runs these follow; those that are missing are made first. A
rival gets the same images, whitening, flips, shifts and smoothing, the same validation part to keep
and calibrate its best model on, and the same processor time on as many threads.
"""

import time
from pathlib import Path
from typing import Any

import torch
from dcgp_cuda.images.learner import names_in
from dcgp_cuda.images.preprocessing import Standardise
from torch import Tensor

from dcgp_cuda import Settings
from dcgp_cuda.data import Images
from dcgp_cuda.images import fit
from dcgp_cuda.models import metrics
from dcgp_cuda.ops.update import DECAY_SHARE
from dcgp_cuda.training.validation import Validation, Verdict

from . import experiments, unfamiliar
from .experiments import Experiment, Record
from .networks import DeepCnn, DeepKernel, Network, ShallowCnn

NETWORKS = {"CNN": DeepCnn, "shallow CNN": ShallowCnn, "deep kernel learning": DeepKernel}
_WARM_UP = 0.1


class Rival:
    def __init__(self, kind: type, images: Images, settings: Settings, seconds: float) -> None:
        torch.manual_seed(settings.seed)
        self.settings = settings
        training, held_out = fit.parts(images, settings)
        held_out = held_out[:2000]
        self.standardise = Standardise(images.shape[0], settings.whiten)
        self.standardise.fit(torch.from_numpy(training.images[:1000]))
        likelihood = settings.architecture.likelihood_for(names_in(training, settings.architecture))
        likelihood.start(training.labels)
        network = kind(images.shape, len(likelihood.names) * likelihood.latents)
        network.likelihood = self.likelihood = likelihood
        validation = Validation(held_out, self._judge, settings)
        self.steps = self._train(network, training, validation, seconds)
        self.network = validation.kept
        found = self._found(self.network, held_out.images)
        likelihood.calibrate(found, likelihood.targets(held_out.labels))

    def _inputs(self, images: Tensor, *moves: Any) -> Tensor:
        return self.standardise(images, *moves).contiguous(memory_format=torch.channels_last)

    def _train(self, network: Network, data: Images, validation: Validation, seconds: float) -> int:
        images, labels = torch.from_numpy(data.images), self.likelihood.targets(data.labels)
        optimiser = network.to(memory_format=torch.channels_last).optimiser(len(data))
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
    def _found(self, network: Network, pixels: Any) -> Any:
        images, parts = torch.as_tensor(pixels), []
        for x in images.split(250):
            views = [x, x.flip(3)] if self.settings.flip else [x]
            moments = zip(*(network.eval()(self._inputs(view)) for view in views), strict=True)
            mean, var = (torch.stack(each).double() for each in moments)
            parts.append(torch.column_stack(self.likelihood.predictive(mean, var)))
        return self.likelihood.unpacked(torch.cat(parts))

    def _judge(self, network: Network, held_out: Images) -> Verdict:
        y = self.likelihood.targets(held_out.labels)
        return Verdict(*self.likelihood.verdict(self._found(network, held_out.images), y))

    def predict(self, images: Any) -> Any:
        return self.likelihood.adjusted(
            self._found(self.network, images), torch.ones(len(images)).double()
        )

    def scores(self, test: Images) -> Record:
        return self.likelihood.scores(
            self.predict(test.images), self.likelihood.targets(test.labels)
        )


def contest(experiment: Experiment, ours: Record, name: str, root: Path) -> Record:
    images, test = experiment.parts(root)
    settings, threads = Settings().updated(**ours["settings"]), torch.get_num_threads()
    torch.set_num_threads(ours["threads"])
    rival = Rival(NETWORKS[name], images, settings, ours["cpu_seconds"])
    torch.set_num_threads(threads)
    scores, own = rival.scores(test), rival.predict(test.images)
    del scores["per_class"]
    sets = unfamiliar.sets(experiment, root) if experiment.novelty else {}
    others = {kind: rival.predict(each) for kind, each in sets.items()}
    return {
        "steps": rival.steps,
        "parameters": sum(parameter.numel() for parameter in rival.network.parameters()),
        "scores": scores,
        "unfamiliar": {
            kind: {
                "entropy": metrics.auroc(own.entropy, each.entropy),
                "sure": unfamiliar.share_sure(each.probs),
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
