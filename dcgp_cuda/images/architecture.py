"""The shape of a model, as the command line and the model file spell it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ..data.arrays import Shape
from ..errors import InputError
from ..limits import MAX_INDUCING, require_choice, require_range
from ..models.bernoulli import Bernoulli
from ..models.categorical import RobustMax, Softmax
from ..models.heteroscedastic import Heteroscedastic
from ..models.sizes import LayerSize, require_few_parameters
from ..models.task import Task
from .recipe import default_layers

LIKELIHOODS: dict[str, type[Task]] = {
    "softmax": Softmax,
    "robust-max": RobustMax,
    "gaussian": Heteroscedastic,
    "bernoulli": Bernoulli,
}
COVARIANCES = "diagonal", "full"
MEANS = "zero", "linear", "identity"
INDUCING, CHANNELS = 128, 10  # in a layer that the user chose, where nothing says otherwise

Sides = tuple[int, int]  # (rows, columns)

_COUNT = r"[1-9]\d*"
_SIDES = rf"{_COUNT}(?:x{_COUNT})?"
_LAYER = re.compile(
    rf"(?!\d+x\d+$)(?P<size>{_SIDES})(?::(?P<stride>{_SIDES}))?(?P<same>:same)?"
    rf"(?::pool(?P<pool>{_SIDES})|:max(?P<max>{_SIDES}))?(?::m(?P<m>{_COUNT}))?(?::c(?P<c>{_COUNT}))?"
)


def _sides(text: str | None) -> Sides:
    rows, _, columns = (text or "1").partition("x")
    return int(rows), int(columns or rows)


def _times(sides: tuple[int, ...]) -> str:
    return "×".join(map(str, sides))


class LayerPlan(NamedTuple):
    input_shape: Shape
    size: Sides
    stride: Sides
    padding: Sides
    pool: Sides
    max_pool: Sides
    inducing: int
    outputs: int

    @property
    def grid(self) -> Sides:
        axes = zip(self.input_shape[1:], self.padding, self.size, self.stride, strict=True)
        rows, columns = ((side + 2 * pad - size) // step + 1 for side, pad, size, step in axes)
        return rows, columns

    @property
    def blocks(self) -> Sides:
        """The patches that are pooled into one pixel."""
        return max(self.pool, self.max_pool)

    @property
    def output_shape(self) -> Shape:
        rows, columns = (
            math.ceil(n / side) for n, side in zip(self.grid, self.blocks, strict=True)
        )
        return self.outputs, rows, columns

    def read(self, axis: int, used: np.ndarray) -> np.ndarray:
        """Which of the input's rows or columns reach those of the output that are `used`."""
        side, padding = self.input_shape[1 + axis], self.padding[axis]
        starts = np.flatnonzero(used.repeat(self.blocks[axis])[: self.grid[axis]])
        covered = starts[:, None] * self.stride[axis] - padding + np.arange(self.size[axis])
        return np.isin(np.arange(side), covered)


def unread_pixels(plans: list[LayerPlan]) -> int:
    """How many of an image's pixels have no effect on the result."""
    read = []
    for axis in 0, 1:
        used = np.ones(plans[-1].grid[axis], bool)
        for plan in reversed(plans):
            used = plan.read(axis, used)
        read.append(int(used.sum()))
    return math.prod(plans[0].input_shape[1:]) - math.prod(read)


@dataclass(frozen=True)
class Architecture:
    """`layers` has SIZE:STRIDE for each layer, the last included; "" suits them to the images.

    A layer may add, in this order: `:same` for padding, `:pool2` for mean pooling or `:max2` for
    max pooling, `:m512` for its own number of inducing patches and `:c32` for its own channels.
    A size, stride or pool may be ROWSxCOLUMNS. None leaves a setting to `suited_to`.
    """

    layers: str = ""
    inducing: int | None = None
    channels: int | None = None
    covariance: str = "diagonal"  # of q in the hidden layers
    mean: str = "zero"  # of the hidden layers
    positions: bool = True  # whether the last layer knows where a patch lies
    likelihood: str | None = None  # the softmax, unless the labels ask for another
    normalise: bool | None = None  # what each hidden layer passes on
    smoothing: float | None = None  # of the labels

    def __post_init__(self) -> None:
        if self.inducing is not None:
            require_range("inducing", self.inducing, 1, MAX_INDUCING)
        if self.channels is not None:
            require_range("channels", self.channels, 1)
        require_choice("covariance", self.covariance, COVARIANCES)
        require_choice("mean", self.mean, MEANS)
        require_choice("likelihood", self.likelihood or "softmax", tuple(LIKELIHOODS))
        require_range("smoothing", self.smoothing or 0, 0, 0.9)
        if self.smoothing and self.likelihood in ("robust-max", "gaussian"):
            raise InputError(f"smoothing is for softmax or bernoulli; found {self.likelihood}")

    @property
    def task(self) -> type[Task]:
        return LIKELIHOODS[self.likelihood or "softmax"]

    def likelihood_for(self, names: Sequence[Any]) -> Task:
        options: dict[str, Any] = {"smoothing": self.smoothing} if self.smoothing else {}
        return self.task(names=names, **options)

    def suited_to(self, image_shape: Shape, count: int) -> Self:
        """With every default filled in, for so many training images."""
        layers = self.layers or default_layers(image_shape, count, self.inducing, self.channels)
        return replace(
            self,
            layers=layers,
            likelihood=self.likelihood or "softmax",
            inducing=self.inducing or INDUCING,
            channels=self.channels or CHANNELS,
            normalise=not self.layers if self.normalise is None else self.normalise,
        )

    def _layer(self, text: str, shape: Shape, classes: int | None) -> LayerPlan:
        """The last layer is given the number of classes, labels or targets."""
        if not (match := _LAYER.fullmatch(text.strip().lower())):
            raise InputError(
                f"cannot read the layer {text!r}: expected SIZE:STRIDE with positive numbers, as "
                "in 5:2,5:1 or 1x5:1x2, then optionally :same, :pool2 or :max2, :m512 and :c32 "
                "in that order"
            )
        if classes and (match["pool"] or match["max"] or match["c"]):
            raise InputError(
                "the last layer sums over its patches, for each class, so it cannot take :pool, "
                ":max or :c"
            )
        size, stride, pool, max_pool = (_sides(match[k]) for k in ("size", "stride", "pool", "max"))
        padding = (size[0] // 2, size[1] // 2) if match["same"] else (0, 0)
        inducing = int(match["m"] or self.inducing or INDUCING)
        require_range("inducing", inducing, 1, MAX_INDUCING)
        channels = int(match["c"] or self.channels or CHANNELS)
        outputs = classes * self.task.latents if classes else channels
        return LayerPlan(shape, size, stride, padding, pool, max_pool, inducing, outputs)

    def plan(self, image_shape: Shape, classes: int) -> list[LayerPlan]:
        """Each layer's geometry. Refuses a model that cannot be built for these images."""
        plans: list[LayerPlan] = []
        texts = (self.layers or self.suited_to(image_shape, 10**6).layers).split(",")
        for depth, text in enumerate(texts, 1):
            shape = plans[-1].output_shape if plans else image_shape
            plans.append(plan := self._layer(text, shape, classes if depth == len(texts) else None))
            if min(plan.grid) < 1:
                sizes = "; ".join(
                    f"layer {i} takes {_times(p.size)} patches from {_times(p.input_shape[1:])}"
                    for i, p in enumerate(plans, 1)
                )
                raise InputError(
                    f"the layers shrink the image to nothing: {sizes}. "
                    "Use fewer layers, or smaller patches or strides."
                )
            require_range("pool", max(plan.blocks), 1, max(2, *plan.grid))
        require_few_parameters(self.sizes(plans))
        return plans

    def sizes(self, plans: list[LayerPlan], samples: int = 1) -> list[LayerSize]:
        sizes = []
        for depth, p in enumerate(plans):
            last = depth == len(plans) - 1
            full = last or self.covariance == "full"
            # Its input and that gradient; a hidden layer's moments and draw, and a = L⁻¹k.
            results = 0 if last else math.prod(p.grid) * (3 * p.outputs + p.inducing * (not full))
            values = (samples if depth else 1) * (2 * math.prod(p.input_shape) + results)
            patch = p.input_shape[0] * math.prod(p.size)
            sizes.append(LayerSize(p.inducing, patch, p.outputs, full, values))
        return sizes
