"""One record for each fused operator. Tensors and sizes are named as in csrc/params.h."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

import torch

Axes = tuple[str | int, ...]
Shape = tuple[int, ...]
Sizes = dict[str, int]
Fields = Mapping[str, float]  # of the struct Shape in C++: sizes and options
Slot = tuple[int, str]  # an item of a call, and the name of one of its tensors

OPERATORS: dict[str, "Operator"] = {}  # by name, which is how a traced graph refers to one


class Plan(NamedTuple):
    """All that follows from a call's options and the shapes of its operands.

    Attributes:
        sizes: Each item's sizes and options, as C++ takes them.
        first_real: The index of the first operand that has the call's own dtype.
        operands: Every operand, with those that are None.
        variable: For each operand, whether it can have a gradient.
        results: The shape of each result.
        differentiable: The results that have a gradient.
        kept: The results that the backward pass reads.
    """

    sizes: list[Fields]
    first_real: int
    operands: list[Slot]
    variable: list[bool]
    results: dict[Slot, Shape]
    differentiable: list[Slot]
    kept: list[Slot]


@dataclass(frozen=True, eq=False)
class Operator:
    """The record of a fused operator: what goes in and what comes out.

    Attributes:
        name: Its name in the back ends' tables.
        operands: The tensors that go in, in order, with the names of their axes. Any may be None.
        results: The tensors that come out, in the same form.
        options: Its integer options, which go to C++ with the sizes. One that has a result's name
            only says whether that result is wanted.
        derive: A function from the sizes to those further ones that C++ works out for itself.
        reals: Its options that are real numbers.
        constants: The operands and results that have no gradient.
        dtypes: The dtypes of the operands that do not have the call's own.
        kept: The results that the backward pass reads: always (None), or with the option named.
    """

    name: str
    operands: dict[str, Axes]
    results: dict[str, Axes]
    options: tuple[str, ...] = ()
    derive: Callable[[Sizes], Sizes] = lambda sizes: {}
    reals: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    kept: dict[str, str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        OPERATORS[self.name] = self

    def plan(
        self, options: Sequence[int], reals: Sequence[float], shapes: Sequence[Shape | None]
    ) -> Plan:
        """Work out a call's sizes and results. Each argument has one item's values after another's.

        Args:
            options: The integer options.
            reals: The real options.
            shapes: The operands' shapes, with None for an operand that is left out.

        Returns:
            The call's plan.
        """
        every = zip(cycle(self.operands), shapes, strict=False)
        is_real = [shape is not None and name not in self.dtypes for name, shape in every]
        plan = Plan([], is_real.index(True), [], [], {}, [], [])
        next_option, next_real, next_shape = iter(options), iter(reals), iter(shapes)
        for item in range(len(shapes) // len(self.operands)):
            sizes = dict(zip(self.options, next_option, strict=False))
            names = [name for name in self.results if sizes.pop(name, True)]
            for (name, axes), shape in zip(self.operands.items(), next_shape, strict=False):
                plan.operands.append((item, name))
                plan.variable.append(name not in self.constants)
                if shape is not None:
                    sizes |= {a: n for a, n in zip(axes, shape, strict=True) if isinstance(a, str)}
            derived = self.derive(sizes)
            given = {axis: n for axis, n in sizes.items() if axis not in derived}
            plan.sizes.append(given | dict(zip(self.reals, next_real, strict=False)))
            sizes |= derived
            for name in names:
                axes, slot = self.results[name], (item, name)
                plan.results[slot] = tuple(sizes[a] if isinstance(a, str) else a for a in axes)
                if name not in self.constants:
                    plan.differentiable.append(slot)
                if name in self.kept and ((option := self.kept[name]) is None or sizes[option]):
                    plan.kept.append(slot)
        return plan


def _grid(s: Sizes) -> Sizes:
    return {
        f"out_{a}": (s[side] + 2 * s.get(f"pad_{a}", 0) - s[f"patch_{a}"]) // s[f"stride_{a}"] + 1
        for a, side in (("h", "height"), ("w", "width"))
    }


def _blocks(count: int, side: int) -> int:
    """Unlike patches, those at the far edges may be partial."""
    return (count + side - 1) // side


def _pooling(s: Sizes) -> Sizes:
    sizes = _grid(s)
    for a in "hw":
        sizes[f"cells_{a}"] = _blocks(sizes[f"out_{a}"], s[f"pool_{a}"])
        sizes[f"blocks_{a}"] = _blocks(sizes[f"cells_{a}"], s[f"max_{a}"])
    return sizes | {"samples": s["draws"] * s["n"]}


PATCH_OPTIONS = "patch_h", "patch_w", "stride_h", "stride_w", "kernel"
PADDED_OPTIONS = *PATCH_OPTIONS, "pad_h", "pad_w"
IMAGE, GRID = ("channels", "height", "width"), ("out_h", "out_w")
CELLS, BLOCKS = ("cells_h", "cells_w"), ("blocks_h", "blocks_w")
X: dict[str, Axes] = {"x": ("n", *IMAGE)}
Z: dict[str, Axes] = {"z": ("m", "channels", "patch_h", "patch_w")}
W: dict[str, Axes] = {"w": GRID}
KERNEL: dict[str, Axes] = {"lengthscale": (), "variance": ()}
MEAN: dict[str, Axes] = {"whitener": ("m", "m"), "q_mu": ("r", "m")}
S: dict[str, Axes] = {"q_diag": ("r", "m"), "q_lower": ("r", "lower")}
# The same, as a layer stores them.
STORED_KERNEL: dict[str, Axes] = {"log_lengthscale": (), "log_variance": ()}
STORED_S: dict[str, Axes] = {"log_q_diag": ("r", "m"), "raw_q_lower": ("r", "lower")}

RBF = Operator("rbf", X | Z | KERNEL, {"out": ("n", "m", *GRID)}, PADDED_OPTIONS, _grid)
SUM = Operator("sum", X | Z | W | KERNEL, {"out": ("n", "m")}, PADDED_OPTIONS, _grid)
DIAG = Operator("diag", X | W | KERNEL, {"out": ("n",)}, PATCH_OPTIONS, _grid)
GRAM = Operator(
    "gram", X | {"x2": ("m", *IMAGE)} | W | KERNEL, {"out": ("n", "m")}, PATCH_OPTIONS, _grid
)
CONDITIONAL = Operator(
    "conditional",
    X | Z | KERNEL | MEAN | S,
    {"out": ("n", "r", *GRID), "var": ("n", "r", *GRID)},
    PADDED_OPTIONS,
    _grid,
    kept={"var": None},
)

POSITIONS: dict[str, Axes] = {"locations": ("m", "axes"), "log_position_lengthscale": ()}
WHITENER = Operator(
    "whitener",
    Z | {"jitter": ()} | STORED_KERNEL | POSITIONS | KERNEL,
    {"out": ("m", "m")},
    ("rounded", "kernel"),
    dtypes={"jitter": torch.float64},
)
KL = Operator("kl", {"q_mu": ("r", "m")} | STORED_S, {"out": ()}, ("out",))
HEAD = Operator(
    "head",
    X | Z | MEAN | STORED_S | STORED_KERNEL | {"raw_w": GRID} | POSITIONS,
    {"out": ("n", "r"), "var": ("n", "r")},
    PATCH_OPTIONS,
    _grid,
)

_FIXED: dict[str, Axes] = {
    "filter": ("r", "channels", "patch_h", "patch_w"),
    "noise": ("noises", "r", *CELLS),
    "key": (2,),
    "running_mean": ("r",),
    "running_var": ("r",),
}
_POOLS = "pool_h", "pool_w", "max_h", "max_w"
LAYER = Operator(
    "layer",
    X | Z | MEAN | STORED_S | STORED_KERNEL | _FIXED,
    {"out": ("samples", "r", *BLOCKS), "statistics": (2, "r"), "level": ("n", *CELLS)},
    (*PADDED_OPTIONS, *_POOLS, "draws", "by_batch", "rounded", "statistics", "level", "means"),
    _pooling,
    constants=(*_FIXED, "statistics", "level"),
    kept={"out": "by_batch"},
)

_PREPARATION: dict[str, Axes] = {
    "bytes": ("n", *IMAGE),  # in place of x
    "mean": ("channels", 1, 1),
    "deviation": ("channels", 1, 1),
    "filter": ("channels", "channels", 5, 5),
    "moves": (2, "n", 1),
    "flips": ("n", 1),
    "cuts": (2, "n"),
}
BATCH = Operator(
    "batch",
    X | _PREPARATION,
    {"out": ("n", *IMAGE)},
    ("cutout",),
    constants=(*_PREPARATION,),
    dtypes={"bytes": torch.uint8, "moves": torch.int64},
)


ROWS = "draws", "n", "r"


def _likelihood(name: str, points: dict[str, Axes]) -> Operator:
    return Operator(
        name,
        {"mean": ROWS, "var": ROWS, "labels": ("n",)} | points,
        {"out": ("draws", "n")},
        reals=("smoothing",),
        constants=("labels", *points),
        dtypes={"labels": torch.int64},
    )


SOFTMAX = _likelihood("softmax", {"noise": ("points", *ROWS)})
ROBUST_MAX = _likelihood("robust_max", {"quadrature": (2, "points")})
SOFTMAX_MOMENTS = Operator(
    "softmax_moments",
    {"mean": ROWS, "var": ROWS, "noise": ("draws", "r", "points")},
    {"out": ROWS, "entropy": ("draws", "n")},
    constants=("noise",),
)

# It has a backward pass alone, which takes the gradient of x and, as that of `out`, the ELBO.
_CLOCK = {"steps": torch.int64, "left": torch.float64, "elbo_sum": torch.float64}
UPDATE = Operator("update", {}, {}, dtypes=_CLOCK | {"age": torch.float32})
