"""Turns a function of one tensor into an ONNX model that maps it over a batch of any size.

It is traced on one real tensor, so its Python may use any size as a number. The loop also bounds
the memory that unfused operators take.
"""

import functools
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.polynomial.chebyshev import Chebyshev, cheb2poly
from onnx import helper
from scipy.special import erfcx
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.utils.weak import WeakTensorKeyDictionary

from ..errors import InputError
from ..torch_internals import TorchDispatchMode, tree_leaves

_OPSET = 18
Function = Callable[[Tensor], Sequence[Tensor]]


def _cholesky(matrix: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    columns = []
    for i in range(matrix.shape[-1]):
        column = matrix[..., i : i + 1] / matrix[..., i : i + 1, i : i + 1].sqrt()
        matrix = matrix - column * column.mT
        columns.append(column)
    return torch.cat(columns, -1), torch.zeros(matrix.shape[:-2], dtype=torch.int32)


def _log_ndtr(x: Tensor) -> Tensor:
    """From erfc z = t·exp(P(t) − z²), with t = 2/(2 + z) and a polynomial P that is fitted here."""
    fitted = Chebyshev.interpolate(lambda t: np.log(erfcx(2 / t - 2) / t), 12, [0, 1])
    z = x.abs() / math.sqrt(2)
    t, total = 2 / (2 + z), torch.zeros_like(x)
    for coefficient in cheb2poly(fitted.coef)[::-1].tolist():
        total = total * (2 * t - 1) + coefficient
    tail = (t / 2).log() + total - z * z
    return tail.where(x < 0, (1 - tail.exp()).log())


def _joined(join: Any, parts: list[Tensor], axis: int = 0) -> Tensor:
    """The exporter would leave the parts in their own types."""
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
    return join([part.to(dtype) for part in parts], axis)


def _pooled(x: Tensor, block: list[int], *options: Any) -> Tensor:
    """Sums over blocks, the only use of avg_pool2d here. The exporter ignores its divisor."""
    assert options == ([], [0, 0], True, True, 1)
    x = torch.nn.functional.pad(x, (0, -x.shape[3] % block[1], 0, -x.shape[2] % block[0]))
    return x.unflatten(3, (-1, block[1])).unflatten(2, (-1, block[0])).sum((3, 5))


_REWRITTEN: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.linalg_cholesky_ex.default: _cholesky,  # ONNX has none
    torch.ops.aten.erf.default: lambda x: x.float().erf().to(x.dtype),  # nor this, in float64
    torch.ops.aten.special_log_ndtr.default: _log_ndtr,
    torch.ops.aten.avg_pool2d.default: _pooled,
    torch.ops.aten.cat.default: functools.partial(_joined, torch.cat),
    torch.ops.aten.stack.default: functools.partial(_joined, torch.stack),
    # The exporter would round the bound to float32, and a tiny one to zero.
    torch.ops.aten.clamp_min.default: lambda x, least: x.maximum(x.new_tensor(least)),
    # onnxruntime 1.32 fuses a transpose into a product with a vector wrongly.
    torch.ops.aten.mv.default: lambda matrix, vector: matrix.mm(vector[:, None])[:, 0],
}


class _Folding(TorchDispatchMode):
    """Hides from the trace all that does not depend on x, so that it enters as a constant."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.varying = WeakTensorKeyDictionary({x: True})

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(isinstance(a, Tensor) and a in self.varying for a in tree_leaves(args)):
            with disable_proxy_modes_tracing():
                return op(*args, **kwargs or {})
        result = _REWRITTEN.get(op, op)(*args, **kwargs or {})
        self.varying.update((t, True) for t in tree_leaves(result) if isinstance(t, Tensor))
        return result


@torch.no_grad()
def _graph_of(function: Function, example: Tensor) -> onnx.ModelProto:
    def folded(x: Tensor) -> Sequence[Tensor]:
        with _Folding(x):
            return function(x)

    traced = make_fx(folded)(example).eval()
    traced.graph.eliminate_dead_code()
    traced.recompile()
    if (size := sum(buffer.nbytes for buffer in traced.buffers())) > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError(
            f"this model takes {size:,} bytes, and one ONNX file holds 2 GB. "
            "Train one with fewer inducing patches."
        )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it misses torchvision
    with warnings.catch_warnings(action="ignore"):  # about torch's own deprecations
        program = torch.onnx.export(traced, (example,), opset_version=_OPSET, verbose=False)
    assert program
    return program.model_proto


def batched_onnx(
    function: Function, example: Tensor, name: str, outputs: Sequence[str]
) -> onnx.ModelProto:
    """Convert a function to ONNX, in a loop over the first axis of its input.

    Args:
        function: It takes one tensor without a batch axis, and returns a sequence of tensors.
        example: An input to trace it on, whose shape and type the model keeps.
        name: The name of the model's input.
        outputs: A name for each of the function's results.

    Returns:
        A model whose input and outputs have a first axis of any length.
    """
    model = _graph_of(function, example)
    one = onnx.compose.add_prefix_graph(model.graph, "one/")
    for part in *one.node, *one.value_info, *one.input, *one.output:
        part.ClearField("metadata_props")  # tracebacks, with this machine's paths

    def batch_of(name: str, each: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
        kind = each.type.tensor_type
        shape = ["N", *(axis.dim_value for axis in kind.shape.dim)]
        return helper.make_tensor_value_info(name, kind.elem_type, shape)

    # Scan would be shorter, but onnxruntime's fails on an empty batch.
    x, results = batch_of(name, one.input[0]), list(map(batch_of, outputs, one.output))
    body = onnx.parser.parse_graph(f"""one (int64 i, bool go) => (bool goes) {{
        goes = Identity(go)
        "{one.input[0].name}" = Gather({name}, i)
    }}""")
    one.ClearField("input")
    body.MergeFrom(one)
    loop = onnx.parser.parse_graph(f"""batch () => () {{
        shape = Shape<end = 1>({name})
        count = Squeeze(shape)
    }}""").node
    loop.append(helper.make_node("Loop", ["count", ""], outputs, body=body))
    model.graph.CopyFrom(helper.make_graph(loop, "batch", [x], results))
    return model
