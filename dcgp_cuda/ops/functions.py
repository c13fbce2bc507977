"""The fused operators as torch sees them: two private torch operators, and their autograd.

Each takes the operands and the options of one call after another's, and makes one native call.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from . import native
from .operators import OPERATORS, Operator, Plan, Slot

Inputs = Sequence[Tensor | None]

_remembered_plan = lru_cache(maxsize=256)(Operator.plan)


def _plan(op: str, inputs: Inputs, options: Sequence[int]) -> Plan:
    shapes = tuple([None if t is None else t.shape for t in inputs])
    try:
        return _remembered_plan(OPERATORS[op], tuple(options), shapes)
    except TypeError:  # symbolic sizes have no hash
        return OPERATORS[op].plan(options, shapes)


def _real(op: str, plan: Plan, inputs: Inputs) -> Tensor:
    """An operand that has the call's own dtype."""
    declared, pairs = OPERATORS[op].dtypes, zip(plan.operands, inputs, strict=True)
    return next(t for (_, name), t in pairs if t is not None and name not in declared)


def _by_call(plan: Plan, slots: Iterable[Slot], tensors: Inputs) -> list[dict[str, Tensor]]:
    calls: list[dict[str, Tensor]] = [{} for _ in plan.sizes]
    for (call, name), tensor in zip(slots, tensors, strict=True):
        if tensor is not None:
            calls[call][name] = tensor
    return calls


def _contiguous(tensors: Inputs) -> list[Tensor | None]:
    return [t if t is None else t.resolve_neg().contiguous() for t in tensors]


def _empty_results(op: str, plan: Plan, like: Tensor, save: bool) -> list[Tensor]:
    """The results, and last what is saved for the backward pass."""
    dtypes = OPERATORS[op].dtypes
    results = [like.new_empty(s, dtype=dtypes.get(name)) for (_, name), s in plan.results.items()]
    return [*results, like.new_empty(native.saved(op, plan.sizes, like) if save else 0)]


def _forward(op: str, inputs: Inputs, options: list[int], save: bool) -> list[Tensor]:
    plan = _plan(op, inputs, options)
    like = _real(op, plan, inputs)
    results = _empty_results(op, plan, like, save)
    if not results[0].numel():
        return [result.zero_() for result in results]
    slots = *plan.operands, *plan.results, (0, "saved")
    native.run(op, like, plan.sizes, _by_call(plan, slots, [*_contiguous(inputs), *results]), [])
    return results


def _fake_forward(op: str, inputs: Inputs, options: list[int], save: bool) -> list[Tensor]:
    plan = _plan(op, inputs, options)
    return _empty_results(op, plan, _real(op, plan, inputs), save)


def _new_gradients(
    op: str,
    inputs: Sequence[Any],
    options: list[int],
    saved: Tensor,
    upstream: list[Tensor],
    wanted: list[bool],
) -> list[Tensor]:
    new = Tensor.new_empty if OPERATORS[op].writes and upstream[0].numel() else Tensor.new_zeros
    return [new(t, t.shape) for t in compress(inputs, wanted)]


def _backward(
    op: str,
    inputs: Inputs,
    options: list[int],
    saved: Tensor,
    upstream: list[Tensor],
    wanted: list[bool],
) -> list[Tensor]:
    """`upstream` has the gradient of each result that has one, then the results that were kept."""
    gradients = _new_gradients(op, inputs, options, saved, upstream, wanted)
    if upstream[0].numel():
        plan = _plan(op, inputs, options)
        if not saved.numel() and native.saved(op, plan.sizes, saved):  # see `_apply`
            saved = _forward(op, inputs, options, True)[-1]
        given, count = _contiguous(upstream), len(plan.differentiable)
        slots = *plan.operands, *plan.kept, (0, "saved")
        values = _by_call(plan, slots, [*_contiguous(inputs), *given[count:], saved])
        slots = *plan.differentiable, *compress(plan.operands, wanted)
        grads = _by_call(plan, slots, [*given[:count], *gradients])
        native.run(op, saved, plan.sizes, values, grads)
    return gradients


class _Call(NamedTuple):
    """What a call has besides its tensors."""

    op: str
    options: list[int]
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
        (op, options, save), *inputs = arguments
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(torch.ops.dcgp_cuda._forward.default(op, inputs, options, save))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.plan = plan = _plan(ctx.call.op, tensors, ctx.call.options)
        results = dict(zip(plan.results, output, strict=False))
        ctx.save_for_backward(output[-1], *tensors, *[results[slot] for slot in plan.kept])
        fixed = [result for slot, result in results.items() if slot not in plan.differentiable]
        ctx.mark_non_differentiable(output[-1], *fixed)
        ctx.set_materialize_grads(False)  # it would fill a gradient as large as what is saved

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        constants, needs = OPERATORS[ctx.call.op].constants, ctx.needs_input_grad[1:]
        slots = zip(ctx.plan.operands, needs, strict=True)
        wanted = [need and name not in constants for (_, name), need in slots]
        saved, *tensors = ctx.saved_tensors
        inputs, kept = tensors[: len(wanted)], tensors[len(wanted) :]
        upstream = [
            saved.new_zeros(shape) if gradient is None else gradient
            for (slot, shape), gradient in zip(ctx.plan.results.items(), given, strict=False)
            if slot in ctx.plan.differentiable
        ]
        watched = torch.is_grad_enabled() or torch._C._are_functorch_transforms_active()
        backward = _Gradients.apply if watched else _Gradients.forward
        found = iter(backward(ctx.call, wanted, saved, *inputs, *upstream, *kept))
        return None, *[next(found) if want else None for want in wanted]

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        def one(call: _Call, *inputs: Tensor | None) -> Any:
            return _apply(call.op, inputs, call.options, call.save)

        return _each_sample(one, info.batch_size, in_dims, arguments)

    jvp = staticmethod(_refuse)


class _Gradients(Function):
    """The backward pass, as a node that refuses to be differentiated.

    `once_differentiable` would drop our term of a second derivative silently, and torch.func sets
    create_graph=True even for a first one.
    """

    @staticmethod
    def forward(*arguments: Any) -> Any:
        (op, options, _), wanted, saved, *tensors = arguments
        inputs, upstream = tensors[: len(wanted)], tensors[len(wanted) :]
        backward = torch.ops.dcgp_cuda._backward.default
        return tuple(backward(op, inputs, options, saved, upstream, wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """It keeps nothing."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        return _each_sample(_Gradients.apply, info.batch_size, in_dims, arguments)

    backward = jvp = staticmethod(_refuse)


class _Eager(Function):
    """`Fused` outside torch.func. A Function with `setup_context` binds its arguments to a
    signature on every call, which costs as much as a small operator."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        output = Fused.forward(*arguments)
        Fused.setup_context(ctx, arguments, output)
        return output

    backward, jvp = staticmethod(Fused.backward), staticmethod(_refuse)


def _apply(op: str, inputs: Inputs, options: list[int], save: bool) -> list[Tensor]:
    """`_forward` with gradients.

    A back end says how much it saves only for real sizes. So with symbolic ones nothing is saved,
    and the backward pass runs the forward pass again.
    """
    if not save and torch.is_grad_enabled():
        given = [t for t in inputs if t is not None]
        if any(t.requires_grad for t in given):
            save = not given[0].is_meta and type(sum(map(Tensor.numel, given))) is int
    function: Any = Fused if torch._C._are_functorch_transforms_active() else _Eager
    return list(function.apply(_Call(op, options, save), *inputs))


_library = torch.library.Library("dcgp_cuda", "DEF")
_library.define("_forward(str op, Tensor?[] inputs, int[] options, bool save) -> Tensor[]")
_library.define(
    "_backward(str op, Tensor?[] inputs, int[] options, Tensor saved, Tensor[] upstream, "
    "bool[] wanted) -> Tensor[]"
)
_library.impl("_forward", _forward, "CompositeExplicitAutograd")
_library.impl("_forward", _apply, "Autograd")
_library.impl("_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("dcgp_cuda::_forward", _fake_forward, lib=_library)
torch.library.register_fake("dcgp_cuda::_backward", _new_gradients, lib=_library)

Calls = Sequence[tuple[Inputs, dict[str, int]]]  # the checked operands of each, and its options


def _joined(operator: Operator, calls: Calls) -> tuple[list[Tensor | None], list[int]]:
    inputs: list[Tensor | None] = []
    options: list[int] = []
    for operands, named in calls:
        inputs += [*operands, *[None] * (len(operator.operands) - len(operands))]
        options += [named.get(name, 0) for name in operator.options]
    return inputs, options


def together(operator: Operator, calls: Calls) -> list[Tensor]:
    """The results of several calls, from an operator whose kernels follow `Call::next`."""
    # An exported graph keeps the gradients of torch operators alone; torch.func needs a Function.
    apply = torch.ops.dcgp_cuda._forward.default if torch.compiler.is_compiling() else _apply
    return apply(operator.name, *_joined(operator, calls), False)[:-1]


def fused(operator: Operator, *inputs: Tensor | None, **options: int) -> list[Tensor]:
    """The results that there are. Operands at the end may be left out."""
    return together(operator, [(inputs, options)])
