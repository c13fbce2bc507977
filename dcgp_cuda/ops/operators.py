"""One record for each fused operator. Tensors and sizes are named as in csrc/params.h."""

from dataclasses import dataclass

Axes = tuple[str, ...]
Shape = tuple[int, ...]
Sizes = dict[str, int]

WINDOW = ("patch_h", "patch_w", "stride_h", "stride_w")
OPERATORS: dict[str, "Operator"] = {}  # by name, which is how a traced graph refers to one


@dataclass(frozen=True, eq=False)
class Operator:
    """The tensors that go in and come out, in order, each with the names of its axes.

    A call may leave out operands at the end.
    """

    name: str
    operands: dict[str, Axes]
    results: dict[str, Axes]
    kept: tuple[str, ...] = ()  # the results that the backward pass reads

    def __post_init__(self) -> None:
        OPERATORS[self.name] = self

    def plan(self, window: Shape, *shapes: Shape) -> tuple[Sizes, list[Shape]]:
        """The sizes that C++ takes, and the results' shapes, for operands of these shapes."""
        sizes = dict(zip(WINDOW, window, strict=False))
        for axes, shape in zip(self.operands.values(), shapes, strict=False):
            sizes.update(zip(axes, shape, strict=True))
        if window:
            sizes["out_h"] = (sizes["height"] - sizes["patch_h"]) // sizes["stride_h"] + 1
            sizes["out_w"] = (sizes["width"] - sizes["patch_w"]) // sizes["stride_w"] + 1
            sizes["blocks_h"] = (sizes["height"] + sizes["patch_h"] - 1) // sizes["patch_h"]
            sizes["blocks_w"] = (sizes["width"] + sizes["patch_w"] - 1) // sizes["patch_w"]
        results = [tuple(sizes[axis] for axis in axes) for axes in self.results.values()]
        return {axis: size for axis, size in sizes.items() if axis not in GRID + BLOCKS}, results


IMAGE, GRID = ("channels", "height", "width"), ("out_h", "out_w")
BLOCKS = "blocks_h", "blocks_w"  # unlike patches, those at the far edges may be partial
X: dict[str, Axes] = {"x": ("n", *IMAGE)}
Z: dict[str, Axes] = {"z": ("m", "channels", "patch_h", "patch_w")}
W: dict[str, Axes] = {"w": GRID}
KERNEL: dict[str, Axes] = {"lengthscale": (), "variance": ()}
S: dict[str, Axes] = {"q_diag": ("r", "m"), "q_lower": ("r", "lower")}

RBF = Operator("rbf", X | Z | KERNEL, {"out": ("n", "m", *GRID)})
SUM = Operator("sum", X | Z | W | KERNEL, {"out": ("n", "m")})
DIAG = Operator("diag", X | W | KERNEL, {"out": ("n",)})
GRAM = Operator("gram", X | {"x2": ("m", *IMAGE)} | W | KERNEL, {"out": ("n", "m")})
CONDITIONAL = Operator(
    "conditional",
    X | Z | KERNEL | {"whitener": ("m", "m"), "q_mu": ("r", "m")} | S,
    {"out": ("n", "r", *GRID), "var": ("n", "r", *GRID)},
    kept=("var",),
)
WHITENER = Operator("whitener", Z | KERNEL | {"jitter": ()}, {"out": ("m", "m")})
SPREAD = Operator("spread", {"a": ("n", "m")} | S, {"out": ("n", "r")})

PLANES = "r", "height", "width"
MOMENTS: dict[str, Axes] = {"mean": ("copies", "n", *PLANES), "var": ("copies", "n", *PLANES)}
DRAW = Operator(
    "draw",
    MOMENTS | {"noise": ("draws", "noises", *PLANES)},
    {"out": ("draws", "n", "r", *BLOCKS)},
)
