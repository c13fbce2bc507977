"""The autograd Function behind every fused operator, and the private torch operators it calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels import SAVED_ALIGN
from . import native

_KERNEL = ("lengthscale", "variance")
# The operands of each operator, in order. The conditional may leave out its last.
_OPERANDS = {
    "rbf": ("x", "z", *_KERNEL),
    "sum": ("x", "z", "w", *_KERNEL),
    "diag": ("x", "w", *_KERNEL),
    "gram": ("x", "x2", "w", *_KERNEL),
    "conditional": ("x", "z", *_KERNEL, "whitener", "q_mu", "q_diag", "q_lower"),
    "whitener": ("x", *_KERNEL, "jitter"),
    "spread": ("x", "q_diag", "q_lower"),
}
_RESULTS = ("out", "excess")

# The CPU keeps its dot products for the backward pass where they cost more to redo than to read.
_WORTH_SAVING_DEPTH = 64
# Past this it keeps neither those of a sum, nor a full conditional's a, which is 2% of its work.
_MOST_SAVED_BYTES = 24 << 20


def _plan(
    op: str, operands: dict[str, Tensor], window: Sequence[int]
) -> tuple[list[int], list[tuple[int, ...]], int]:
    """The sizes that the kernels take, the results' shapes, and how many values to save."""
    x = operands["x"]
    r = operands["q_diag"].shape[0] if "q_diag" in operands else 1
    if x.ndim == 2:
        n, m = x.shape
        if op == "spread":
            return [n, *[1] * 7, m, r], [(n, r)], 0
        side = (n + SAVED_ALIGN - 1) // SAVED_ALIGN * SAVED_ALIGN
        return [n, *[1] * 7, m, r], [(n, n)], side * (2 * side + SAVED_ALIGN)

    n, channels, height, width = x.shape
    m = operands.get("z", operands.get("x2", x)).shape[0]
    grid = (height - window[0]) // window[2] + 1, (width - window[1]) // window[3] + 1
    shapes: dict[str, list[tuple[int, ...]]] = {
        "rbf": [(n, m, *grid)],
        "sum": [(n, m)],
        "diag": [(n,)],
        "gram": [(n, m)],
        "conditional": [(n, r, *grid)] * 2,
    }
    rows, columns = ((size + SAVED_ALIGN - 1) // SAVED_ALIGN for size in (n * grid[0] * grid[1], m))
    saved = rows * columns * SAVED_ALIGN**2
    modest = saved * x.element_size() <= _MOST_SAVED_BYTES
    if x.device.type != "cpu":
        saves = op == "conditional"
    elif op == "conditional":
        saves = modest or "q_lower" not in operands
    else:
        deep = channels * window[0] * window[1] >= _WORTH_SAVING_DEPTH
        saves = deep and (op == "rbf" or (op == "sum" and modest))
    return [*x.shape, *window, m, r], shapes[op], saved if saves else 0


def _named(names: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {name: t.resolve_neg().contiguous() for name, t in zip(names, tensors, strict=False)}


def _empty_results(op: str, inputs: list[Tensor], window: list[int], save: bool) -> list[Tensor]:
    """The results, and last what is saved for the backward pass."""
    _, shapes, saved = _plan(op, dict(zip(_OPERANDS[op], inputs, strict=False)), window)
    return [inputs[0].new_empty(shape) for shape in (*shapes, (saved if save else 0,))]


def _forward(op: str, inputs: list[Tensor], window: list[int], save: bool) -> list[Tensor]:
    *results, saved = _empty_results(op, inputs, window, save)
    if results[0].numel():
        values = _named(_OPERANDS[op], inputs)
        sizes = _plan(op, values, window)[0]
        native.run(op, sizes, values | _named(_RESULTS, results) | {"saved": saved}, {})
    return [*results, saved]


def _zero_gradients(
    op: str,
    inputs: list[Tensor],
    window: list[int],
    saved: Tensor,
    upstream: list[Tensor],
    wanted: list[bool],
) -> list[Tensor]:
    return [t.new_zeros(t.shape) for t, want in zip(inputs, wanted, strict=True) if want]


def _backward(
    op: str,
    inputs: list[Tensor],
    window: list[int],
    saved: Tensor,
    upstream: list[Tensor],
    wanted: list[bool],
) -> list[Tensor]:
    gradients = _zero_gradients(op, inputs, window, saved, upstream, wanted)
    if upstream[0].numel():
        values = _named(_OPERANDS[op], inputs)
        sizes = _plan(op, values, window)[0]
        names = [name for name, want in zip(values, wanted, strict=True) if want]
        grads = _named(names, gradients) | _named(_RESULTS, upstream)
        native.run(op, sizes, values | {"saved": saved}, grads)
    return gradients


_library = torch.library.Library("dcgp_cuda", "DEF")
_library.define("_forward(str op, Tensor[] inputs, int[] window, bool save) -> Tensor[]")
_library.define(
    "_backward(str op, Tensor[] inputs, int[] window, Tensor saved, Tensor[] upstream, "
    "bool[] wanted) -> Tensor[]"
)
_library.impl("_forward", _forward, "CompositeExplicitAutograd")
_library.impl("_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("dcgp_cuda::_forward", _empty_results, lib=_library)
torch.library.register_fake("dcgp_cuda::_backward", _zero_gradients, lib=_library)


def refuse_second_derivative() -> None:
    # `once_differentiable` would let create_graph=True through, and drop our term silently.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused operators have no second derivative (create_graph=True); "
            "the functions in dcgp_cuda.reference do"
        )


class Fused(torch.autograd.Function):
    """Runs a native forward pass, and its hand-written backward pass."""

    @staticmethod
    def forward(ctx: Any, op: str, window: list[int], save: bool, *inputs: Tensor) -> Any:
        *results, saved = torch.ops.dcgp_cuda._forward.default(op, inputs, window, save)
        ctx.op, ctx.window = op, window
        ctx.save_for_backward(saved, *inputs)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        refuse_second_derivative()
        saved, *inputs = ctx.saved_tensors
        wanted = ctx.needs_input_grad[3:]
        backward = torch.ops.dcgp_cuda._backward.default
        found = iter(backward(ctx.op, inputs, ctx.window, saved, upstream, wanted))
        return None, None, None, *[next(found) if want else None for want in wanted]


def fused(op: str, *inputs: Tensor, window: Sequence[int] = ()) -> tuple[Tensor, ...]:
    """Apply an operator to checked operands. `window` is the patch size, then the stride."""
    save = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    return Fused.apply(op, list(window), save, *inputs)
