"""The fused operators as torch sees them: two private torch operators, and their autograd."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from . import native
from .operators import OPERATORS, Operator, Shape, Sizes


def _named(names: Iterable[str], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {name: t.contiguous() for name, t in zip(names, tensors, strict=False)}


_remembered_plan = lru_cache(maxsize=256)(
    Operator.plan
)  # not for symbolic sizes, which have no hash


def _empty_results(
    op: str, sizes: Sizes, shapes: list[Shape], like: Tensor, save: bool
) -> list[Tensor]:
    """The results, and last what is saved for the backward pass."""
    saved = native.saved(op, sizes, like) if save else 0
    return [like.new_empty(shape) for shape in (*shapes, (saved,))]


def _forward(op: str, inputs: list[Tensor], window: list[int], save: bool) -> list[Tensor]:
    operator = OPERATORS[op]
    sizes, shapes = _remembered_plan(operator, tuple(window), *[t.shape for t in inputs])
    results = _empty_results(op, sizes, shapes, inputs[0], save)
    if results[0].numel():
        values = _named(operator.operands, inputs)
        values.update(zip((*operator.results, "saved"), results, strict=True))
        native.run(op, sizes, values, {})
    return results


def _fake_forward(op: str, inputs: list[Tensor], window: list[int], save: bool) -> list[Tensor]:
    sizes, shapes = OPERATORS[op].plan(tuple(window), *[t.shape for t in inputs])
    return _empty_results(op, sizes, shapes, inputs[0], save)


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
    """`upstream` has the gradient of each result, and then the results that were kept."""
    gradients = _zero_gradients(op, inputs, window, saved, upstream, wanted)
    if upstream[0].numel():
        operator = OPERATORS[op]
        sizes, _ = _remembered_plan(operator, tuple(window), *[t.shape for t in inputs])
        values = _named(operator.operands, inputs)
        if not saved.numel() and native.saved(op, sizes, saved):  # see `_apply`
            saved = _forward(op, inputs, window, True)[-1]
        grads = _named(operator.results, upstream)
        grads.update(zip(compress(values, wanted), gradients, strict=True))
        kept = _named(operator.kept, upstream[len(operator.results) :])
        native.run(op, sizes, values | kept | {"saved": saved}, grads)
    return gradients


def applier(function: Any) -> Callable[..., Any]:
    """`function.apply`, for a Function with the `setup_context` that torch.func demands.

    Such a Function binds its arguments to a signature on every call, which costs as much as a small
    operator. So outside torch.func, a twin without `setup_context` stands in.
    """

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = function.forward(*inputs)
        function.setup_context(ctx, inputs, output)
        return output

    methods = {"forward": forward, "backward": function.backward, "jvp": function.jvp}
    twin: Any = type(
        function.__name__, (Function,), {k: staticmethod(v) for k, v in methods.items()}
    )

    def apply(*inputs: Any) -> Any:
        return (function if torch._C._are_functorch_transforms_active() else twin).apply(*inputs)

    return apply


class _Call(NamedTuple):
    """What a call has besides its tensors."""

    op: str
    window: list[int]
    save: bool


def _refuse(ctx: Any, *_: Any) -> NoReturn:
    raise RuntimeError(
        "the fused operators have no second derivative and no forward mode; "
        "the functions in dcgp_cuda.reference have both"
    )


def _each_sample(function: Any, count: int, dims: Sequence[Any], arguments: Sequence[Any]) -> Any:
    """The rule for vmap: a loop."""
    if not count:
        raise ValueError("vmap over a fused operator needs at least one sample; found none")
    columns = [
        argument.unbind(dim) if isinstance(dim, int) else [argument] * count
        for argument, dim in zip(arguments, dims, strict=True)
    ]
    samples = [function(*sample) for sample in zip(*columns, strict=True)]
    return tuple(torch.stack(results) for results in zip(*samples, strict=True)), 0


class Fused(Function):
    """A native forward pass, and its hand-written backward pass."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        (op, window, save), *inputs = arguments
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(torch.ops.dcgp_cuda._forward.default(op, inputs, window, save))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.shapes = [result.shape for result in output[:-1]]
        operator = OPERATORS[ctx.call.op]
        results = dict(zip(operator.results, output, strict=False))
        ctx.save_for_backward(output[-1], *tensors, *[results[name] for name in operator.kept])
        ctx.mark_non_differentiable(output[-1])
        ctx.set_materialize_grads(False)  # it would fill a gradient as large as what is saved

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        wanted = ctx.needs_input_grad[1:]
        saved, *tensors = ctx.saved_tensors
        inputs, kept = tensors[: len(wanted)], tensors[len(wanted) :]
        upstream = [
            inputs[0].new_zeros(shape) if gradient is None else gradient
            for shape, gradient in zip(ctx.shapes, given, strict=False)
        ]
        watched = torch.is_grad_enabled() or torch._C._are_functorch_transforms_active()
        backward = _Gradients.apply if watched else _Gradients.forward
        found = iter(backward(ctx.call, wanted, saved, *inputs, *upstream, *kept))
        return None, *[next(found) if want else None for want in wanted]

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        def one(call: _Call, *inputs: Tensor) -> Any:
            return _apply(call.op, inputs, call.window, call.save)

        return _each_sample(one, info.batch_size, in_dims, arguments)

    jvp = staticmethod(_refuse)


class _Gradients(Function):
    """The backward pass, as a node that refuses to be differentiated.

    `once_differentiable` would drop our term of a second derivative silently, and torch.func sets
    create_graph=True even for a first one.
    """

    @staticmethod
    def forward(*arguments: Any) -> Any:
        (op, window, _), wanted, saved, *tensors = arguments
        inputs, upstream = tensors[: len(wanted)], tensors[len(wanted) :]
        backward = torch.ops.dcgp_cuda._backward.default
        return tuple(backward(op, inputs, window, saved, upstream, wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """It keeps nothing."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        return _each_sample(_Gradients.apply, info.batch_size, in_dims, arguments)

    backward = jvp = staticmethod(_refuse)


_apply_fused = applier(Fused)


def _apply(op: str, inputs: Sequence[Tensor], window: list[int], save: bool) -> list[Tensor]:
    """`_forward` with gradients.

    A back end says how much it saves only for real sizes. So with symbolic ones nothing is saved,
    and the backward pass runs the forward pass again.
    """
    if not save and torch.is_grad_enabled() and any(t.requires_grad for t in inputs):
        save = not inputs[0].is_meta and type(sum(map(Tensor.numel, inputs))) is int
    return list(_apply_fused(_Call(op, window, save), *inputs))


_library = torch.library.Library("dcgp_cuda", "DEF")
_library.define("_forward(str op, Tensor[] inputs, int[] window, bool save) -> Tensor[]")
_library.define(
    "_backward(str op, Tensor[] inputs, int[] window, Tensor saved, Tensor[] upstream, "
    "bool[] wanted) -> Tensor[]"
)
_library.impl("_forward", _forward, "CompositeExplicitAutograd")
_library.impl("_forward", _apply, "Autograd")
_library.impl("_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("dcgp_cuda::_forward", _fake_forward, lib=_library)
torch.library.register_fake("dcgp_cuda::_backward", _zero_gradients, lib=_library)


def fused(operator: Operator, *inputs: Tensor, window: Sequence[int] = ()) -> list[Tensor]:
    """Apply an operator to checked operands. `window` is the patch size, then the stride."""
    # An exported graph keeps the gradients of torch operators alone; torch.func needs a Function.
    apply = torch.ops.dcgp_cuda._forward.default if torch.compiler.is_compiling() else _apply
    return apply(operator.name, inputs, list(window), False)[:-1]
