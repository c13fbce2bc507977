"""The benchmark's models, their operators' shapes, and the arithmetic that those need."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dcgp_cuda import Settings

from .problems import Problem

CLASSES = 10
GRAM_IMAGES = 8  # on each side: unfused, a batch of 32 would need gigabytes
# Our recipe, in full, so that the package's defaults can change while these models do not.
RECIPE = Settings().updated(
    channels=10,
    covariance="diagonal",
    mean="zero",
    positions=True,
    normalise=False,
    optimiser="adam",
    likelihood="softmax",
    smoothing=0.0,
    samples=1,
    kl_weight=0.1,
    learning_rate=1e-5,  # the model stays where it was checked
    whiten=False,
    flip=False,
    shift=0,
    balance=False,
    validation=0.0,
    seed=0,
)


@dataclass(frozen=True)
class Case:
    name: str
    image: tuple[int, int, int]
    layers: str
    inducing: int
    covariance: str = "diagonal"
    draws: int = 1
    batch: int = 32

    @property
    def recipe(self) -> Settings:
        return RECIPE.updated(layers=self.layers, inducing=self.inducing, batch_size=self.batch)

    @property
    def settings(self) -> Settings:
        """What the baselines can compute too."""
        return self.recipe.updated(
            covariance=self.covariance, samples=self.draws, kl_weight=1.0, positions=False
        )

    def variants(self) -> list["Case"]:
        """A model of one layer draws nothing, and has no hidden covariance."""
        if "," not in self.layers:
            return [self]
        return [replace(self, covariance=c, draws=d) for c in ("diagonal", "full") for d in (1, 10)]

    def operators(self, extra: bool = False) -> Iterator[tuple[int, Problem]]:
        """What each layer calls. With `extra`, also the two operators that no layer calls."""
        plans = self.settings.architecture.plan(self.image, CLASSES)
        for depth, plan in enumerate(plans, 1):
            images = self.batch * (1 if depth == 1 else self.draws), *plan.input_shape
            problem = Problem("rbf", images, plan.size, plan.stride, (0, 0), plan.inducing, CLASSES)
            if depth < len(plans):
                names = ["conditional-full" if self.covariance == "full" else "conditional"]
                yield from (
                    (depth, replace(problem, operator=name)) for name in names + ["rbf"] * extra
                )
                continue
            yield from ((depth, replace(problem, operator=name)) for name in ("sum", "diag"))
            if extra:
                few = GRAM_IMAGES, *plan.input_shape
                yield depth, replace(problem, operator="gram", images=few, inducing=GRAM_IMAGES)


MODELS = {
    case.name: case
    for case in (
        Case("mnist1", (1, 28, 28), "5:1", 384),
        Case("mnist2", (1, 28, 28), "5:2,5:1", 128),
        Case("cifar2", (3, 32, 32), "5:3,5:1", 384),
        Case("cifar3", (3, 32, 32), "4:2,5:1,5:1", 384),
    )
}


@dataclass(frozen=True)
class Suite:
    """What each section measures."""

    training: list[Case]
    prediction: list[Case]
    scaling: list[Case]
    recipes: list[Case]
    workspace: Problem
    matrix_sides: dict[str, tuple[int, ...]]  # by device type
    compiles: bool


# mnist2 with up to ten times its images, its pixels or its inducing patches
_GROWTH = {"batch": (100, 320), "image": ((1, 50, 50), (1, 89, 89)), "inducing": (400, 1280)}
_CHANGES = [{}, *({axis: value} for axis, values in _GROWTH.items() for value in values)]
FULL = Suite(
    training=[case for model in MODELS.values() for case in model.variants()],
    prediction=[replace(model, draws=10) for model in MODELS.values()],
    scaling=[replace(MODELS["mnist2"], **change) for change in _CHANGES],
    recipes=[MODELS["mnist2"], MODELS["cifar2"]],
    workspace=Problem("sum", (256, 10, 24, 24), (5, 5), inducing=384, outputs=10),
    matrix_sides={"cpu": (384, 1024), "cuda": (4096, 8192)},
    compiles=True,
)
_TINY = Case("tiny", (2, 7, 7), "3:2,2:1", 6, batch=4)
MINIATURE = Suite(
    training=[replace(_TINY, covariance="full", draws=2)],
    prediction=[replace(_TINY, draws=2)],
    scaling=[_TINY],
    recipes=[_TINY],
    workspace=Problem("sum"),
    matrix_sides={"cpu": (32,), "cuda": (32,)},
    compiles=False,
)


def flops(problem: Problem, passes: int) -> float:
    """The least arithmetic for 1 pass (forward), 2 (and backward) or 3 (and the input's gradient).

    A triangular product counts half.
    """
    m, r, positions = problem.inducing, problem.outputs, math.prod(problem.grid)
    patches = problem.images[0] * positions
    if problem.operator in ("diag", "gram"):  # a box filter and an exp for each pair of patches
        pairs = patches * positions * (m if problem.operator == "gram" else 0.5)
        return pairs * (3 * problem.images[1] + sum(problem.patch) + 20) * passes
    kernel = 2 * m * problem.depth
    if not problem.operator.startswith("conditional"):
        return patches * kernel * passes
    full = r * m**2 if problem.operator == "conditional-full" else 0
    each = kernel * passes + (m**2 + 4 * r * m + full) * (1 if passes == 1 else 3)
    return patches * each
