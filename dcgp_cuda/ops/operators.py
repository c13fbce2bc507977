"""One record for each fused operator. Tensors and sizes are named as in csrc/params.h."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

import torch

Axes = tuple[str | int, ...]
Shape = tuple[int, ...]
Sizes = dict[str, int]
Slot = tuple[int, str]  # which of the calls that go together, and which of its tensors

FLAT = ("...",)  # any shape; `n` is the number of elements
OPERATORS: dict[str, "Operator"] = {}  # by name, which is how a traced graph refers to one


class Plan(NamedTuple):
    """All that follows from the options and the operands' shapes, for calls that go together."""

    sizes: list[Sizes]  # each call's, as C++ takes them
    real: int  # the first operand that has the call's own dtype
    operands: list[Slot]  # with those that are None
    variable: list[bool]  # for each, whether it can have a gradient
    results: dict[Slot, Shape]
    differentiable: list[Slot]  # among the results
    kept: list[Slot]


@dataclass(frozen=True, eq=False)
class Operator:
    """The tensors that go in and come out, in order, each with the names of its axes.

    An operand may be None. Options are integers, zero by default, and go to C++ with the sizes.
    But one that has a result's name only says whether there is that result.
    """

    name: str
    operands: dict[str, Axes]
    results: dict[str, Axes]
    options: tuple[str, ...] = ()
    derive: Callable[[Sizes], Sizes] = lambda sizes: {}  # axes that C++ works out for itself
    constants: tuple[str, ...] = ()  # the operands and results that have no gradient
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # an operand's, if not the call's
    # The results that the backward pass reads: always, or only with the option named.
    kept: dict[str, str | None] = field(default_factory=dict)
    shares: bool = False  # whether a layer's own operator reads the same parameters

    def __post_init__(self) -> None:
        OPERATORS[self.name] = self

    def plan(self, options: Sequence[int], shapes: Sequence[Shape | None]) -> Plan:
        """Both arguments hold one call's values after another's."""
        every = zip(cycle(self.operands), shapes, strict=False)
        real = [shape is not None and name not in self.dtypes for name, shape in every].index(True)
        plan = Plan([], real, [], [], {}, [], [])
        next_option, next_shape = iter(options), iter(shapes)
        for call in range(len(shapes) // len(self.operands)):
            sizes = dict(zip(self.options, next_option, strict=False))
            names = [name for name in self.results if sizes.pop(name, True)]
            for (name, axes), shape in zip(self.operands.items(), next_shape, strict=False):
                plan.operands.append((call, name))
                plan.variable.append(name not in self.constants)
                if shape is not None and axes == FLAT:
                    sizes["n"] = math.prod(shape)
                elif shape is not None:
                    sizes |= {a: n for a, n in zip(axes, shape, strict=True) if isinstance(a, str)}
            derived = self.derive(sizes)
            plan.sizes.append({axis: n for axis, n in sizes.items() if axis not in derived})
            sizes |= derived
            for name in names:
                axes, slot = self.results[name], (call, name)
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
    found = _grid(s)
    for a in "hw":
        found[f"cells_{a}"] = _blocks(found[f"out_{a}"], s[f"pool_{a}"])
        found[f"blocks_{a}"] = _blocks(found[f"cells_{a}"], s[f"max_{a}"])
    return found | {"drawn": s["draws"] * s["n"]}


WINDOW = "patch_h", "patch_w", "stride_h", "stride_w"
PADDED = *WINDOW, "pad_h", "pad_w"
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

RBF = Operator("rbf", X | Z | KERNEL, {"out": ("n", "m", *GRID)}, PADDED, _grid)
SUM = Operator("sum", X | Z | W | KERNEL, {"out": ("n", "m")}, PADDED, _grid)
DIAG = Operator("diag", X | W | KERNEL, {"out": ("n",)}, WINDOW, _grid)
GRAM = Operator("gram", X | {"x2": ("m", *IMAGE)} | W | KERNEL, {"out": ("n", "m")}, WINDOW, _grid)
CONDITIONAL = Operator(
    "conditional",
    X | Z | KERNEL | MEAN | S,
    {"out": ("n", "r", *GRID), "var": ("n", "r", *GRID)},
    PADDED,
    _grid,
    kept={"var": None},
)

PLACES: dict[str, Axes] = {"locations": ("m", "axes"), "log_reach": ()}
WHITENER = Operator(
    "whitener",
    Z | {"jitter": ()} | STORED_KERNEL | PLACES | KERNEL,
    {"out": ("m", "m")},
    ("rounded",),
    dtypes={"jitter": torch.float64},
    shares=True,
)
KL = Operator("kl", {"q_mu": ("r", "m")} | STORED_S, {"out": ()}, ("out",), shares=True)
HEAD = Operator(
    "head",
    X | Z | MEAN | STORED_S | STORED_KERNEL | {"raw_w": GRID} | PLACES,
    {"out": ("n", "r"), "var": ("n", "r")},
    WINDOW,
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
    {"out": ("drawn", "r", *BLOCKS), "statistics": (2, "r"), "level": ("n", *CELLS)},
    (*PADDED, *_POOLS, "draws", "by_batch", "rounded", "statistics", "level"),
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
        ("share",),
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
