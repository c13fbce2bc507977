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
from dcgp_cuda.training import cuda_graph
from dcgp_cuda.training.step import Step

from . import baselines
from .cases import CLASSES, MODELS, Case, flops
from .measure import Contender, Record, matmul_rate, race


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
    classifier = copy.deepcopy(_start(case.image, Settings(settings.architecture)))
    if form != "fused":
        classifier.model = baselines.Model(classifier.model, baselines.Operators(form, compiled))
    return classifier


def stepping(
    classifier: Classifier, case: Case, settings: Settings, graph: bool = False
) -> Contender:
    step = Step(classifier, random_data(case.image), replace(settings, learning_rate=1e-5))
    advance = cuda_graph.checked_replay(step) if graph else step
    start = {name: tensor.clone() for name, tensor in step.state().items()}
    numbers = itertools.count()

    def run() -> None:
        step.prepare(next(numbers))
        advance()

    def outcome() -> dict[str, Tensor]:
        """The ELBO, and Adam's first moments, which after one step are the gradients."""
        for name, tensor in step.state().items():
            tensor.copy_(start[name])
        step.prepare(0)
        advance()
        found = {"elbo": step.elbo_sum.clone()}
        found["scalars"] = torch.stack(
            [t for t in step.optimiser.first.values() if t.ndim == 0]
        )  # some are 0
        for name, t in step.optimiser.first.items():
            if t.ndim:
                found[name] = linalg.split_factor(t)[1] if t.ndim == 3 else t.clone()
        return found

    return Contender(run, outcome)


def _training(case: Case, device: torch.device, compiled: bool = True) -> Record:
    def entry(form: str, compiled: bool = False, graph: bool = False) -> Contender:
        classifier = classifier_of(case, case.settings, form, compiled).to(device)
        return stepping(classifier, case, case.settings, graph)

    contenders = {form: entry(form) for form in ("unfold", "conv2d", "fused")}
    if device.type == "cuda":
        try:
            contenders |= {f"{form} graph": entry(form, graph=True) for form in contenders}
        except cuda_graph.NoGraph as reason:
            print(f"No CUDA graphs for {case.name}: {reason}")
    work = sum(flops(problem, 2 if depth == 1 else 3) for depth, problem in case.operators())
    results = race(contenders, device, (lambda form: entry(form, True)) if compiled else None)
    return asdict(case) | {"flops": work, "results": results}


def training(device: torch.device) -> Iterator[Record]:
    return (_training(case, device) for model in MODELS.values() for case in model.variants())


def prediction(device: torch.device) -> Iterator[Record]:
    for model in MODELS.values():
        case = replace(model, draws=10)

        def entry(form: str, compiled: bool = False, case: Case = case) -> Contender:
            classifier = classifier_of(case, case.settings, form, compiled).to(device)
            images = random_data(case.image).images[: case.batch]

            def run() -> dict[str, Tensor]:
                probs = classifier.predict(images, case.draws).probs
                return {"probabilities": probs - 1 / CLASSES}

            return Contender(run, run)

        contenders = {form: entry(form) for form in ("unfold", "conv2d", "fused")}
        yield asdict(case) | {
            "flops": sum(flops(problem, 1) for _, problem in case.operators()),
            "results": race(contenders, device, functools.partial(entry, compiled=True)),
        }


def scaling(device: torch.device) -> Iterator[Record]:
    """mnist2 with up to ten times its images, its pixels or its inducing patches."""
    axes = {"batch": (100, 320), "image": ((1, 50, 50), (1, 89, 89)), "inducing": (400, 1280)}
    for change in [{}, *({axis: value} for axis, values in axes.items() for value in values)]:
        yield _training(replace(MODELS["mnist2"], **change), device, compiled=False)


def recipes(device: torch.device) -> Iterator[Record]:
    """Not the same maths: our default recipe, against the paper's formulation in float64."""
    for case in MODELS["mnist2"], MODELS["cifar2"]:
        paper = case.settings.updated(covariance="full", samples=10, likelihood="robust-max")
        default = Settings(batch_size=case.batch).updated(
            layers=case.layers, inducing=case.inducing
        )
        graph = device.type == "cuda"
        contenders = {
            form: stepping(classifier_of(case, paper, form).to(device, torch.float64), case, paper)
            for form in ("unfold", "conv2d", "fused")
        }
        ours = stepping(classifier_of(case, default, "fused").to(device), case, default, graph)
        # The default has no unfused twin here: its kernels are the ones that `training` checks.
        yield asdict(case) | {"results": race(contenders, device) | race({"default": ours}, device)}


def threads(device: torch.device) -> Iterator[Record]:
    """The fused step on one thread and on two. The matrix product shows what the machine allows."""
    if device.type != "cpu":
        return
    before = torch.get_num_threads()

    def on(count: int, work: Callable) -> Callable:
        return lambda: (torch.set_num_threads(count), work())[1]

    for case in (case for model in MODELS.values() for case in model.variants()[:2]):
        step = stepping(classifier_of(case, case.settings, "fused"), case, case.settings)
        contenders = {str(n): Contender(on(n, step.run), on(n, step.outcome)) for n in (1, 2)}
        yield asdict(case) | {"results": race(contenders, device)}
    yield {
        "name": "matrix product",
        "rates": [on(n, lambda: matmul_rate(device))() for n in (1, 2)],
    }
    torch.set_num_threads(before)
