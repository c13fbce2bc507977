"""Whole training steps, Adam included, and prediction. Every contender runs in our own trainer."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor

from dcgp_cuda import Classifier, Settings
from dcgp_cuda.data import Split
from dcgp_cuda.ops import linalg
from dcgp_cuda.training.step import Step

from . import baselines
from .cases import CLASSES, RECIPE, Case, Suite, flops
from .measure import Contender, Record, captured, matmul_rate, race


@functools.cache
def random_data(image: tuple[int, int, int]) -> Split:
    """Speed does not depend on the pixels."""
    pixels = np.random.default_rng(0).integers(0, 256, (320, *image), np.uint8)
    return Split(pixels, labels=np.arange(len(pixels)) % CLASSES)


@functools.cache
def _start(image: tuple[int, int, int], settings: Settings) -> Classifier:
    """The usual start, moved a little so that no gradient is zero."""
    classifier = Classifier.from_data(random_data(image)[:64], settings)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for layer in classifier.model.layers:
            layer.q_mu += 0.1 * torch.randn(layer.q_mu.shape, generator=generator)
    return classifier


def classifier_of(case: Case, settings: Settings, form: str, compiled: bool = False) -> Classifier:
    classifier = copy.deepcopy(
        _start(case.image, replace(RECIPE, architecture=settings.architecture))
    )
    if form != "fused":
        classifier.model = baselines.Model(classifier.model, baselines.Operators(form, compiled))
    return classifier


def _moments(step: Step) -> dict[str, Tensor]:
    """The ELBO, and Adam's first moments, which after one step are the gradients."""
    first = step.optimiser.first
    scalars = torch.stack([t for t in first.values() if t.ndim == 0])  # together, as some are 0
    found = {"elbo": step.elbo_sum.clone(), "scalars": scalars}
    for name, t in first.items():
        if t.ndim:
            found[name] = linalg.split_factor(t)[1] if t.ndim == 3 else t.clone()
    return found


def stepping(classifier: Classifier, case: Case, settings: Settings) -> Contender:
    step = Step(classifier, random_data(case.image), settings)
    start = {name: tensor.clone() for name, tensor in step.state().items()}
    numbers = itertools.count()

    def taking(advance: Callable[[], None]) -> Contender:
        def run() -> None:
            step.prepare(next(numbers))
            advance()

        def outcome() -> dict[str, Tensor]:
            for name, tensor in step.state().items():
                tensor.copy_(start[name])
            step.prepare(0)
            advance()
            return _moments(step)

        return Contender(run, outcome)

    return taking(step)._replace(graphed=lambda: taking(captured(step, step.device)))


def _race(entry: Callable[..., Contender], device: torch.device, compiles: bool) -> Record:
    compiled = functools.partial(entry, compiled=True) if compiles else None
    return race({form: entry(form) for form in ("unfold", "conv2d", "fused")}, device, compiled)


def _training(case: Case, device: torch.device, compiles: bool) -> Record:
    def entry(form: str, compiled: bool = False) -> Contender:
        classifier = classifier_of(case, case.settings, form, compiled).to(device)
        return stepping(classifier, case, case.settings)

    work = sum(flops(problem, 2 if depth == 1 else 3) for depth, problem in case.operators())
    return asdict(case) | {"flops": work, "results": _race(entry, device, compiles)}


def training(suite: Suite, device: torch.device) -> Iterator[Record]:
    return (_training(case, device, suite.compiles) for case in suite.training)


def scaling(suite: Suite, device: torch.device) -> Iterator[Record]:
    return (_training(case, device, compiles=False) for case in suite.scaling)


def prediction(suite: Suite, device: torch.device) -> Iterator[Record]:
    for case in suite.prediction:

        def entry(form: str, compiled: bool = False, case: Case = case) -> Contender:
            classifier = classifier_of(case, case.settings, form, compiled).to(device)
            images = random_data(case.image).images[: case.batch]

            def run() -> dict[str, Tensor]:
                probs = classifier.predict_quietly([images], case.draws).probs
                return {"probabilities": probs - 1 / CLASSES}

            return Contender(run, run)

        yield asdict(case) | {
            "flops": sum(flops(problem, 1) for _, problem in case.operators()),
            "results": _race(entry, device, suite.compiles),
        }


def recipes(suite: Suite, device: torch.device) -> Iterator[Record]:
    """Not the same maths: our recipe, against the paper's formulation in float64."""
    for case in suite.recipes:
        paper = case.settings.updated(covariance="full", samples=10, likelihood="robust-max")

        def entry(form: str, case: Case = case, paper: Settings = paper) -> Contender:
            classifier = classifier_of(case, paper, form).to(device, torch.float64)
            return stepping(classifier, case, paper)._replace(graphed=None)

        ours = stepping(classifier_of(case, case.recipe, "fused").to(device), case, case.recipe)
        # Ours has no unfused twin here: its kernels are the ones that `training` checks.
        results = _race(entry, device, compiles=False) | race({"default": ours}, device)
        yield asdict(case) | {"results": results}


def threads(suite: Suite, device: torch.device) -> Iterator[Record]:
    """The fused step on one thread and on two. The matrix product shows what the machine allows."""
    if device.type != "cpu":
        return
    before = torch.get_num_threads()

    def on(count: int, work: Callable) -> Callable:
        return lambda: (torch.set_num_threads(count), work())[1]

    for case in (case for case in suite.training if case.covariance == "diagonal"):
        step = stepping(classifier_of(case, case.settings, "fused"), case, case.settings)
        contenders = {str(n): Contender(on(n, step.run), on(n, step.outcome)) for n in (1, 2)}
        yield asdict(case) | {"results": race(contenders, device)}
    yield {
        "name": "matrix product",
        "rates": [on(n, lambda: matmul_rate(suite, device))() for n in (1, 2)],
    }
    torch.set_num_threads(before)
