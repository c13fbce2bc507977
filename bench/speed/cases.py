"""The benchmark's models, their operators' shapes, and the arithmetic that those need."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dcgp_cuda import Settings
from dcgp_cuda.selfcheck import Problem

CLASSES = 10
GRAM_IMAGES = 8  # on each side: unfused, a batch of 32 would need gigabytes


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
    def settings(self) -> Settings:
        return Settings(batch_size=self.batch, samples=self.draws, kl_weight=1.0).updated(
            layers=self.layers,
            inducing=self.inducing,
            covariance=self.covariance,
            channels=10,
            positions=False,
            normalise=False,
            optimiser="adam",
            learning_rate=0.04,
            shift=0,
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


def flops(problem: Problem, passes: int, recomputed: bool = False) -> float:
    """The least arithmetic for 1 pass (forward), 2 (and backward) or 3 (and the input's gradient).

    A triangular product counts half. `recomputed` adds what the fused conditional does twice.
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
    return patches * (each + (kernel + full) * recomputed)
