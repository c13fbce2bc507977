"""What the benchmark runs, and the shapes of the operators in it."""

import copy
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dcgp_cuda import Classifier, Settings
from dcgp_cuda.data import Images
from dcgp_cuda.images import recipe
from dcgp_cuda.images.presets import preset

from .problems import Problem

Image = tuple[int, int, int]
CLASSES = 10
MNIST, CIFAR = (1, 28, 28), (3, 32, 32)
THREE = "three layers"
GRAM_IMAGES = 8  # on each side: unfused, a batch of 32 would need gigabytes


@functools.cache
def random_data(image: Image, count: int) -> Images:
    """Speed does not depend on the pixels."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, *image), np.uint8)
    return Images(pixels, labels=np.arange(count) % CLASSES)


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

    recipes: list[Case]
    batches: tuple[int, ...]
    paper: list[Case]
    three_layers: Case
    operators: list[Case]
    scaling: list[Case]
    workspace: Problem
    predicted: int  # images
    compiles: str = "some"  # "none", "some" or "all" of the cases have torch.compile as a baseline

    def compiling(self, among_some: bool) -> bool:
        return self.compiles == "all" or (self.compiles == "some" and among_some)


def default() -> Case:
    return Case.of("default on MNIST", MNIST, 60_000, Settings())


def full() -> Suite:
    recipes = distinct(
        [
            default(),
            named("mnist"),
            Case.of("default on 2,000 colour images", CIFAR, 2000, Settings()),
            Case.of("default on CIFAR-10", CIFAR, 50_000, Settings()),
            named("cifar"),
        ]
    )
    *paper, last = (named(f"paper-{name}") for name in ("mnist-1", "mnist-2", "cifar-2", "cifar-3"))
    small = {"layers": "5:2,5:1", "batch_size": 32}
    growth = {"batch_size": (32, 100, 320), "inducing": (400, 1280)}
    sizes = [(28, name, value) for name in growth for value in growth[name]]
    sizes += [(side, "batch_size", 32) for side in (50, 89)]
    return Suite(
        recipes=recipes,
        batches=(64, 512),
        paper=[*paper, last],
        three_layers=Case.of(THREE, MNIST, 60_000, Settings(), layers="4:2,5:1,5:1", inducing=128),
        operators=[paper[0], last.changed(covariance="diagonal", samples=1)],
        scaling=[
            Case.of(
                f"{n}×{n}, {key} {value}", (1, n, n), 60_000, Settings(), **small | {key: value}
            )
            for n, key, value in sizes
        ],
        workspace=Problem("sum", (256, 10, 24, 24), (5, 5), inducing=384, outputs=10),
        predicted=256,
    )


def miniature() -> Suite:
    sizes = {"inducing": 6, "channels": 3, "batch_size": 4, "layers": "3:1:same:max2,2:1"}
    tiny = Case.of("tiny", (2, 7, 7), 50_000, preset("cifar"), **sizes)
    paper = Case.of("tiny paper", (2, 7, 7), 50_000, preset("paper-cifar-2"), **sizes, samples=2)
    three = replace(tiny.changed(layers="3:1,2:1,2:1"), name=THREE)
    return Suite([tiny], (4,), [paper], three, [tiny], [tiny], Problem("sum"), 4, "none")
