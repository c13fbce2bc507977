"""What the benchmark runs, and the shapes of the operators in it."""

import copy
import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.nn import functional

from dcgp_cuda import Classifier, RegressionSettings, Settings, train
from dcgp_cuda.data import Images
from dcgp_cuda.images import recipe
from dcgp_cuda.images.presets import preset

from .problems import Problem

Image = tuple[int, int, int]
CLASSES = 10
MNIST, CIFAR = (1, 28, 28), (3, 32, 32)
_TRAINING_STEPS = 30
GRAM_IMAGES = 8  # on each side: unfused, a batch of 32 would need gigabytes


@functools.cache
def random_data(image: Image, count: int) -> Images:
    """Speed does not depend on the pixels."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, *image), np.uint8)
    return Images(pixels, labels=np.arange(count) % CLASSES)


@functools.cache
def digits(image: Image, count: int, seed: int = 0) -> Images:
    """Give something to learn: scikit-learn's digits at this shape, repeated under new noise."""
    source, random = load_digits(), np.random.default_rng(seed)
    rows = random.permutation(max(count, len(source.target)))[:count] % len(source.target)
    small = torch.from_numpy(source.images[rows, None]).float()
    pixels = 13 * functional.interpolate(small, image[1:], mode="bilinear").numpy()
    pixels = pixels + random.integers(0, 48, (count, *image), np.uint8)
    return Images(pixels.astype(np.uint8), labels=source.target[rows])


@functools.cache
def _start(image: Image, settings: Settings) -> Classifier:
    """The usual start, moved a little so that no gradient is zero."""
    classifier = Classifier.from_data(random_data(image, 32), settings)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for layer in classifier.model.layers:
            layer.q_mu += 0.1 * torch.randn(layer.q_mu.shape, generator=generator)
    return classifier


@dataclass(frozen=True)
class Case:
    name: str
    image: Image
    settings: Settings  # with none left open

    @classmethod
    def of(cls, name: str, image: Image, count: int, settings: Settings, **changes: Any) -> "Case":
        """What `dcgp train` makes of the settings, for so many images of that shape, in float32."""
        blank = np.broadcast_to(np.uint8(0), (count, *image))
        data = Images(blank, labels=np.arange(count) % CLASSES)
        return cls(
            name, image, recipe.resolve(settings.updated(precision="float32", **changes), data)
        )

    def changed(self, **changes: Any) -> "Case":
        return replace(self, settings=self.settings.updated(**changes))

    def classifier(self) -> Classifier:
        return copy.deepcopy(
            _start(self.image, self.settings.updated(batch_size=1, precision="float32"))
        )

    def data(self) -> Images:
        return random_data(self.image, 4 * self.settings.batch_size)

    def products(self) -> float:
        """Count the multiply-adds that a step needs for its patches, as direct products.

        That is the least without Winograd's algorithm: no padding, no zeros of a triangle, and
        nothing twice. The M×M algebra and the last layer's variance are left out.
        """
        settings, total = self.settings, 0.0
        plans = settings.plan(self.image, CLASSES)
        for depth, plan in enumerate(plans):
            m, r = plan.inducing, plan.outputs
            # Forward, and a gradient for each factor. The first layer's input takes none.
            each = m * plan.input_shape[0] * math.prod(plan.size) * (3 if depth else 2)
            if depth < len(plans) - 1:
                spread = r * m * (m / 2 if settings.covariance == "full" else 1)
                each += 3 * (m * m / 2 + r * m + spread)
            total += each * math.prod(plan.grid) * (settings.samples if depth else 1)
        return total * settings.batch_size

    def record(self) -> dict[str, Any]:
        layers, batch = self.settings.layers, self.settings.batch_size
        return {"name": self.name, "batch": batch, "image": self.image, "layers": layers}

    def operators(self) -> Iterator[tuple[int, Problem]]:
        """The public operators, at the shapes of each layer."""
        settings, full = self.settings, self.settings.covariance == "full"
        plans = settings.plan(self.image, CLASSES)
        for depth, p in enumerate(plans, 1):
            images = settings.batch_size * (1 if depth == 1 else settings.samples), *p.input_shape
            problem = Problem("rbf", images, p.size, p.stride, p.padding, p.inducing, p.outputs)
            hidden = "conditional" + "-full" * full, "rbf"
            for name in hidden if depth < len(plans) else ("sum", "diag"):
                yield depth, replace(problem, operator=name)
        few = GRAM_IMAGES, *p.input_shape
        yield depth, replace(problem, operator="gram", images=few, inducing=GRAM_IMAGES)


@functools.cache
def trained(case: Case) -> Classifier:
    """Train a case's model on the digits for a moment, on the CPU, to predict without samples."""
    settings = case.settings.updated(steps=_TRAINING_STEPS, batch_size=32, validation=0.1)
    classifier = train(data := digits(case.image, 400), settings=settings, device="cpu")
    if classifier.samples:  # by chance, after so few steps. The baselines predict without.
        classifier.task_of_means = copy.deepcopy(classifier.task)
        classifier.model.fit_novelty(classifier.inputs(data, 64), samples=0)
    new = digits(case.image, 200, seed=1)
    right = classifier.predict(new.images).probs.argmax(1).numpy() == new.labels
    if not right.mean() > 2 / CLASSES:
        raise AssertionError(f"{case.name} has not learnt: its accuracy is {right.mean():.0%}")
    return classifier


def named(name: str) -> Case:
    """A preset, on the data set that it is for."""
    image, count = (MNIST, 60_000) if "mnist" in name else (CIFAR, 50_000)
    return Case.of(name, image, count, preset(name))


def distinct(cases: Iterable[Case]) -> list[Case]:
    """Cases whose steps do the same work become one, with both names."""
    by_work: dict[object, Case] = {}
    for case in cases:
        s = case.settings
        work = case.image, s.architecture, s.whiten, s.flip, s.shift > 0, s.cutout > 0
        work += s.optimiser, s.samples
        same = by_work.get(work)
        by_work[work] = replace(same, name=f"{same.name} = {case.name}") if same else case
    return list(by_work.values())


@dataclass(frozen=True)
class Suite:
    """What each section measures."""

    recipes: list[Case]  # the default models and the presets, with the main ones first
    batches: tuple[int, ...]
    paper: list[Case]  # with the main one first
    three_layers: Case
    operators: list[Case]
    scaling: list[Case]
    workspace: Problem
    joint: list[tuple[Case, int]]  # each with the number of images in its covariance
    table: RegressionSettings  # of the model whose predictions are timed
    predicted: int  # images or rows, in bulk
    trial_steps: int  # in which a mixed precision must learn as well as float32
    compiles: str = "main"  # "none", the "main" or "all" cases have torch.compile as a baseline
    mixed: bool | None = None  # whether mixed precision is timed. None: if the device gains by it

    @property
    def main_recipes(self) -> list[Case]:
        return self.recipes[:2]

    def compiling(self, main: bool) -> bool:
        return self.compiles == "all" or (self.compiles == "main" and main)


def default() -> Case:
    return Case.of("default on MNIST", MNIST, 60_000, Settings())


def _spelt(layers: str) -> Case:
    return Case.of(f"`--layers {layers}`", MNIST, 60_000, default().settings, layers=layers)


def full() -> Suite:
    recipes = distinct(
        [
            default(),
            named("mnist"),
            named("cifar"),
            Case.of("default on 2,000 colour images", CIFAR, 2000, Settings()),
            Case.of("default on CIFAR-10", CIFAR, 50_000, Settings()),
        ]
    )
    paper = [named(f"paper-{name}") for name in ("mnist-2", "mnist-1", "cifar-2", "cifar-3")]
    small = {"layers": "5:2,5:1", "batch_size": 32}
    growth = {"batch_size": (32, 100, 320), "inducing": (400, 1280)}
    sizes = [(28, name, value) for name in growth for value in growth[name]]
    sizes += [(side, "batch_size", 32) for side in (50, 89)]
    return Suite(
        recipes=recipes,
        batches=(64, 512),
        paper=paper,
        three_layers=Case.of(
            "three layers", MNIST, 60_000, Settings(), layers="4:2,5:1,5:1", inducing=128
        ),
        operators=[paper[1], paper[-1].changed(covariance="diagonal", samples=1)],
        scaling=[
            Case.of(
                f"{n}×{n}, {key} {value}", (1, n, n), 60_000, Settings(), **small | {key: value}
            )
            for n, key, value in sizes
        ],
        workspace=Problem("sum", (256, 10, 24, 24), (5, 5), inducing=384, outputs=10),
        joint=[(default(), 1000), (_spelt("5:2:same,5:1"), 128), (_spelt("5:1"), 32)],
        table=RegressionSettings(steps=_TRAINING_STEPS),
        predicted=512,
        trial_steps=100,
    )


def miniature() -> Suite:
    """Give every section a case that takes a moment."""
    sizes = {"inducing": 6, "channels": 3, "batch_size": 4, "layers": "3:1:same:max2,2:1"}
    tiny = Case.of("tiny", (2, 7, 7), 50_000, preset("cifar"), **sizes, learning_rate=0.15)
    paper = Case.of("tiny paper", (2, 7, 7), 50_000, preset("paper-cifar-2"), **sizes, samples=2)
    return Suite(
        recipes=[tiny],
        batches=(4,),
        paper=[paper, replace(paper.changed(layers="3:2"), name="tiny paper of one layer")],
        three_layers=replace(tiny.changed(layers="3:1,2:1,2:1"), name="three layers"),
        operators=[tiny],
        scaling=[tiny],
        workspace=Problem("sum"),
        joint=[(tiny, 20)],
        table=RegressionSettings(steps=1, inducing=3, width=2),
        predicted=4,
        trial_steps=20,
        compiles="none",
        mixed=False,
    )
