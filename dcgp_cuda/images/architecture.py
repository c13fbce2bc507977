"""The shape of a model, as the command line and the model file spell it."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import InputError
from ..limits import MOST_INDUCING, MOST_PARAMETERS, require_choice, require_range
from ..models.likelihoods import LIKELIHOODS

COVARIANCES = "diagonal", "full"
MEANS = "zero", "linear", "identity"

_LAYER = re.compile(r"([1-9]\d*)(?::([1-9]\d*))?(:same)?(?::pool([1-9]\d*))?(?::m([1-9]\d*))?")


class LayerPlan(NamedTuple):
    input_shape: tuple[int, int, int]  # (C, H, W)
    size: int
    stride: int
    padding: int
    pool: int
    inducing: int

    @property
    def grid(self) -> tuple[int, int]:
        rows, columns = (side + 2 * self.padding - self.size for side in self.input_shape[1:])
        return rows // self.stride + 1, columns // self.stride + 1


def default_layers(height: int, width: int) -> str:
    """Shrink the image until it is small, then sum over what is left."""
    side = min(height, width)
    if side < 16:
        return "3:1:same,3:1:same" if side >= 3 else f"{side}:1"
    stride = 2 if side <= 64 else 4
    layers, side = [f"{2 * stride}:{stride}"], side // stride - 1
    while side > 8:
        layers.append("3:2")
        side = (side - 3) // 2 + 1
    return ",".join([*layers, "3:1"])


@dataclass(frozen=True)
class Architecture:
    """`layers` has SIZE:STRIDE for each layer, the last included; "" suits them to the images.

    A layer may add `:same` for padding, `:pool2` for mean pooling, and `:m512` for its own number
    of inducing patches, in that order.
    """

    layers: str = ""
    inducing: int = 128
    channels: int = 10
    covariance: str = "diagonal"  # of q in the hidden layers
    mean: str = "zero"  # of the hidden layers
    positions: bool = True  # whether the last layer knows where a patch lies
    likelihood: str = "softmax"

    def __post_init__(self) -> None:
        require_range("inducing", self.inducing, 1, MOST_INDUCING)
        require_range("channels", self.channels, 1)
        require_choice("covariance", self.covariance, COVARIANCES)
        require_choice("mean", self.mean, MEANS)
        require_choice("likelihood", self.likelihood, tuple(LIKELIHOODS))

    def plan(self, image_shape: tuple[int, int, int], classes: int) -> list[LayerPlan]:
        """Each layer's geometry. Refuses a model that cannot be built for these images."""
        plans: list[LayerPlan] = []
        shape = image_shape
        for text in (self.layers or default_layers(*shape[1:])).split(","):
            if not (match := _LAYER.fullmatch(text.strip().lower())):
                raise InputError(
                    f"cannot read the layer {text!r}: expected SIZE:STRIDE with positive numbers, "
                    "as in 5:2,5:1, then optionally :same, :pool2 and :m512 in that order"
                )
            size, pool = int(match[1]), int(match[4] or 1)
            padding, inducing = size // 2 if match[3] else 0, int(match[5] or self.inducing)
            require_range("inducing", inducing, 1, MOST_INDUCING)
            plans.append(LayerPlan(shape, size, int(match[2] or 1), padding, pool, inducing))
            if min(plans[-1].grid) < 1:
                sizes = "; ".join(
                    f"layer {i} takes {p.size}×{p.size} patches from "
                    f"{p.input_shape[1]}×{p.input_shape[2]}"
                    for i, p in enumerate(plans, 1)
                )
                raise InputError(
                    f"the layers shrink the image to nothing: {sizes}. "
                    "Use fewer layers, or smaller patches or strides."
                )
            require_range("pool", pool, 1, max(2, *plans[-1].grid))
            rows, columns = (math.ceil(side / pool) for side in plans[-1].grid)
            shape = self.channels, rows, columns
        if plans[-1].pool > 1:
            raise InputError("the last layer sums over its patches, so it cannot take :pool")
        if (count := self._parameters(plans, classes)) > MOST_PARAMETERS:
            raise InputError(
                f"a model of {classes} classes would have {count:,} parameters, and the limit is "
                f"{MOST_PARAMETERS:,}. Lower inducing or channels."
            )
        return plans

    def _parameters(self, plans: list[LayerPlan], classes: int) -> int:
        count = classes * plans[-1].inducing ** 2 // 2
        count += sum(p.inducing * p.input_shape[0] * p.size**2 for p in plans)
        for p in plans[:-1]:
            count += (
                self.channels * p.inducing * (p.inducing // 2 if self.covariance == "full" else 2)
            )
        return count

    def memory(
        self, image_shape: tuple[int, int, int], classes: int, batch_size: int, samples: int
    ) -> dict[str, int]:
        """The least bytes that a training step needs, as `limits.require_memory` takes them."""
        plans = self.plan(image_shape, classes)
        values = 0  # for each image: the layers' inputs, their moments, and a = L⁻¹k
        for depth, p in enumerate(plans):
            saved = p.inducing if self.covariance == "diagonal" else 0
            outputs = math.prod(p.grid) * (3 * self.channels + saved) * (p is not plans[-1])
            values += (samples if depth else 1) * (2 * math.prod(p.input_shape) + outputs)
        return {  # a parameter has a gradient and Adam's two moments beside it
            "Lower inducing or channels.": 16 * self._parameters(plans, classes),
            "Lower batch size, samples or image size.": 4 * batch_size * values,
        }
