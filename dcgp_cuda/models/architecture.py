"""The shape of a model of images, as the command line and the model file spell it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np

from ..errors import InputError
from ..kernels import KERNELS
from ..likelihoods import Bernoulli, Heteroscedastic, Likelihood, RobustMax, Softmax
from ..limits import MAX_INDUCING, require_range
from ..options import Options, documented, option
from .sizes import LayerSize, require_few_parameters

INDUCING, CHANNELS = 128, 10  # in a layer that the user spelt out, where nothing says otherwise
MANY_IMAGES = 10_000

Shape = tuple[int, int, int]  # (C, H, W)
Size = tuple[int, int]  # (rows, columns)

# The default layers: each hidden one's inducing patches and channels, then the last one's patches.
_NARROW = ((16, 16), (48, 32), (64, 48), (96, 64)), 128
_WIDE = ((32, 32), (96, 64), (128, 64), (128, 96)), 256
# On the plain ELBO every function costs its KL, so there are fewer channels, and one layer less.
_PLAIN_NARROW = ((16, 8), (48, 16), (96, 16)), 128
_PLAIN_WIDE = ((32, 12), (96, 16), (128, 16)), 256
_SMALL_SIDE, _LAST_SIDE = 8, 4

_COUNT = r"[1-9]\d*"
_SIZE = rf"{_COUNT}(?:x{_COUNT})?"
_LAYER = re.compile(
    rf"(?!\d+x\d+$)(?P<size>{_SIZE})(?::(?P<stride>{_SIZE}))?(?P<same>:same)?"
    rf"(?::pool(?P<pool>{_SIZE})|:max(?P<max>{_SIZE}))?(?::m(?P<m>{_COUNT}))?(?::c(?P<c>{_COUNT}))?"
)


def _parse_size(text: str | None) -> Size:
    rows, _, columns = (text or "1").partition("x")
    return int(rows), int(columns or rows)


def _spell_size(size: list[int]) -> str:
    return str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"


class LayerPlan(NamedTuple):
    """The sizes of one layer, worked out before it takes any memory."""

    input_shape: Shape
    size: Size
    stride: Size
    padding: Size
    pool: Size
    max_pool: Size
    inducing: int
    outputs: int

    @property
    def grid(self) -> Size:
        """The rows and columns of patches in the input."""
        axes = zip(self.input_shape[1:], self.padding, self.size, self.stride, strict=True)
        rows, columns = ((side + 2 * pad - size) // step + 1 for side, pad, size, step in axes)
        return rows, columns

    @property
    def blocks(self) -> Size:
        """The rows and columns of patches that are pooled into one pixel."""
        return max(self.pool, self.max_pool)

    @property
    def output_shape(self) -> Shape:
        """The shape of the image that a hidden layer passes on."""
        rows, columns = (
            math.ceil(n / side) for n, side in zip(self.grid, self.blocks, strict=True)
        )
        return self.outputs, rows, columns

    def read(self, axis: int, used: np.ndarray) -> np.ndarray:
        """Tell which of the input's rows or columns reach those of the output that are `used`."""
        side, padding = self.input_shape[1 + axis], self.padding[axis]
        starts = np.flatnonzero(used.repeat(self.blocks[axis])[: self.grid[axis]])
        covered = starts[:, None] * self.stride[axis] - padding + np.arange(self.size[axis])
        return np.isin(np.arange(side), covered)


def unread_pixels(plans: list[LayerPlan]) -> int:
    """Count the pixels of an image that have no effect on the result of these layers."""
    read = []
    for axis in 0, 1:
        used = np.ones(plans[-1].grid[axis], bool)
        for plan in reversed(plans):
            used = plan.read(axis, used)
        read.append(int(used.sum()))
    return math.prod(plans[0].input_shape[1:]) - math.prod(read)


def _default_geometry(sides: list[int], plain: bool) -> Iterator[str]:
    """Spell each default layer's patches and pooling, for images of this height and width.

    Padding, and pooling that rounds up, leave no pixel unread.
    """
    strides = [1 if side <= 40 else 2 if side <= 80 else 4 for side in sides]
    along = 3 if min(sides) > 1 else 5  # a signal's patches have one axis to see with
    late_layers = 0
    while late_layers < 2:
        late_layers += (max(sides) <= _SMALL_SIDE) * (2 if plain else 1)
        sizes = [
            2 * s if s > 1 else along if n > 1 else 1 for n, s in zip(sides, strides, strict=True)
        ]
        padded = max(strides) > 1 or any(1 < side <= _SMALL_SIDE for side in sides) or late_layers
        axes = zip(sides, sizes, strides, strict=True)
        sides = [(n + 2 * (size // 2) * bool(padded) - size) // s + 1 for n, size, s in axes]
        blocks = [2 if side > _LAST_SIDE and late_layers != 1 else 1 for side in sides]
        pooling = f":max{_spell_size(blocks)}" * (max(blocks) > 1)
        yield f"{_spell_size(sizes)}:{_spell_size(strides)}{':same' * bool(padded)}{pooling}"
        sides = [math.ceil(side / block) for side, block in zip(sides, blocks, strict=True)]
        strides = [1, 1]
    yield f"{_spell_size([min(3, side) for side in sides])}:1"


@documented
@dataclass(frozen=True)
class Architecture(Options):
    """The shape of a deep convolutional GP. What is left open is suited to the images.

    `layers` has SIZE:STRIDE for each layer, the last included. A layer may add, in this order:
    `:same` for padding, `:pool2` for mean pooling or `:max2` for max pooling, `:m512` for its own
    number of inducing patches, and `:c32` for its own channels. A size, stride or pool may be
    ROWSxCOLUMNS.
    """

    layers: str = option("", "Each layer's patch size and stride, as in 5:2,5:1.")
    inducing: int | None = option(
        None, "The inducing patches in each layer.", minimum=1, maximum=MAX_INDUCING
    )
    channels: int | None = option(None, "The outputs of each hidden layer.", minimum=1)
    covariance: str = option(
        "diagonal", "The hidden layers' posterior covariance.", choices=("diagonal", "full")
    )
    mean: str = option(
        "zero",
        "The hidden layers' fixed mean function: linear is the leading principal components of a "
        "patch, and identity its centre pixel.",
        choices=("zero", "linear", "identity"),
    )
    positions: bool | None = option(
        None, "Whether the last layer knows where a patch lies.", otherwise="on"
    )
    likelihood: str | None = option(
        None,
        "The likelihood: the first two are for classes, gaussian is for continuous targets, and "
        "bernoulli for several labels.",
        choices=("softmax", "robust-max", "gaussian", "bernoulli"),
        otherwise="suited to the labels",
    )
    normalise: bool | None = option(
        None,
        "Whether the hidden layers' samples go through batch normalisation.",
        otherwise="on, but off for layers that you spell out in an Architecture",
    )
    smoothing: float | None = option(
        None,
        "Label smoothing: the fraction of each training label that is spread over all classes.",
        minimum=0,
        maximum=0.9,
    )
    kernel: str = option("rbf", "The covariance function of every layer.", choices=tuple(KERNELS))
    ard: bool = option(
        False,
        "Whether every layer has a lengthscale for each of its input channels, which is known as "
        "automatic relevance determination.",
    )
    symmetric: bool = option(
        False,
        "Whether the prior is invariant to mirroring left and right. Both views of an image then "
        "go through the hidden layers.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.smoothing and self.likelihood in ("robust-max", "gaussian"):
            raise InputError(f"smoothing is for softmax or bernoulli; found {self.likelihood}")

    @property
    def architecture(self) -> "Architecture":
        """The options that shape the model, without any others that a subclass adds."""
        return Architecture(
            **{each.name: getattr(self, each.name) for each in fields(Architecture)}
        )

    def make_likelihood(self, outputs: int) -> Likelihood:
        """Make the named likelihood, for so many classes, labels or targets."""
        match self.likelihood:
            case "robust-max":
                return RobustMax()
            case "gaussian":
                return Heteroscedastic()
            case "bernoulli":
                return Bernoulli(outputs, self.smoothing or 0.0)
            case _:
                return Softmax(smoothing=self.smoothing or 0.0)

    def suited_to(self, image_shape: Shape, count: int, plain: bool = False) -> Self:
        """Make a copy with the model's shape filled in.

        Args:
            image_shape: The images' (C, H, W).
            count: The number of training images.
            plain: Whether the layers are to suit the plain ELBO, and not a tempered objective.
        """
        return self.filled_from(
            {
                "layers": self.layers or self._default_layers(image_shape, count, plain),
                "inducing": INDUCING,
                "channels": CHANNELS,
                "positions": True,
                "likelihood": "softmax",
                "normalise": not self.layers,
            }
        )

    def _default_layers(self, shape: Shape, count: int, plain: bool = False) -> str:
        """A number of inducing patches or channels that was given holds for every layer."""
        narrow, wide = (_PLAIN_NARROW, _PLAIN_WIDE) if plain else (_NARROW, _WIDE)
        widths, last = wide if count >= MANY_IMAGES and shape[0] > 1 else narrow
        *hidden, output = _default_geometry(list(shape[1:]), plain)
        # The late layers are the widest, and those before them grow towards that.
        late = widths[2:]
        early = [widths[min(depth, 2)] for depth in range(len(hidden) - len(late))]
        sizes = [*early, *late] if early else widths[1 : 1 + len(late)]
        layers = [
            text + f":m{m}" * (not self.inducing) + f":c{c}" * (not self.channels)
            for text, (m, c) in zip(hidden, sizes, strict=True)
        ]
        return ",".join([*layers, output + f":m{last}" * (not self.inducing)])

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
        size, stride, pool, max_pool = (
            _parse_size(match[key]) for key in ("size", "stride", "pool", "max")
        )
        padding = (size[0] // 2, size[1] // 2) if match["same"] else (0, 0)
        inducing = int(match["m"] or self.inducing or INDUCING)
        require_range("inducing", inducing, 1, MAX_INDUCING)
        outputs = int(match["c"] or self.channels or CHANNELS)
        if classes:  # a continuous target has an output for its mean, and one for its noise
            outputs = 2 * classes if self.likelihood == "gaussian" else classes
        return LayerPlan(shape, size, stride, padding, pool, max_pool, inducing, outputs)

    def plan(self, image_shape: Shape, classes: int) -> list[LayerPlan]:
        """Work out each layer's sizes. A model that cannot be built is an `InputError`."""
        plans: list[LayerPlan] = []
        texts = (self.layers or self._default_layers(image_shape, MANY_IMAGES)).split(",")
        if self.symmetric and len(texts) == 1:
            raise InputError("a symmetric model needs a hidden layer; these layers have none")
        for depth, text in enumerate(texts, 1):
            shape = plans[-1].output_shape if plans else image_shape
            plans.append(plan := self._layer(text, shape, classes if depth == len(texts) else None))
            if min(plan.grid) < 1:
                sizes = "; ".join(
                    "layer {} takes {}×{} patches from {}×{}".format(i, *p.size, *p.input_shape[1:])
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
        """Count what each planned layer holds in a training step with so many samples."""
        sizes = []
        for depth, p in enumerate(plans):
            last = depth == len(plans) - 1
            full = last or self.covariance == "full"
            # Its input and that gradient; a hidden layer's moments and sample, and a = L⁻¹k.
            results = 0 if last else math.prod(p.grid) * (3 * p.outputs + p.inducing * (not full))
            values = (samples if depth else 1) * (2 * math.prod(p.input_shape) + results)
            values *= 2 if self.symmetric and not last else 1
            patch = p.input_shape[0] * math.prod(p.size)
            sizes.append(LayerSize(p.inducing, patch, p.outputs, full, values))
        return sizes
