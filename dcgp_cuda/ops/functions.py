"""The route from a public operator to its kernel.

    fused → Fused (autograd) → the torch operator `_forward` → native.run
            Fused.backward → the torch operator `_backward` → native.run

The two torch operators serve every fused operator, which their first argument names. They let
`torch.compile`, `torch.export` and dispatch modes see a call. One call may hold several items of
the same operator, such as the whiteners of all layers: their operands and options follow one
another in flat lists.
"""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.forward_ad import unpack_dual
from torch.func import debug_unwrap

from . import native
from .operators import OPERATORS, Operator, Plan, Slot

Inputs = Sequence[Tensor | None]
Item = tuple[Inputs, Mapping[str, float]]  # checked operands, and options by name

_library = torch.library.Library("dcgp_cuda", "DEF")
_library.define(
    "_forward(str op, int[] options, float[] reals, Tensor?[] inputs, bool save) -> Tensor[]"
)
_library.define(
    "_backward(str op, int[] options, float[] reals, Tensor?[] inputs, Tensor saved, "
    "Tensor[] upstream, bool[] wanted) -> Tensor[]"
)
FORWARD, BACKWARD = torch.ops.dcgp_cuda._forward.default, torch.ops.dcgp_cuda._backward.default


def fused(operator: Operator, *inputs: Tensor | None, **options: float) -> list[Tensor]:
    """Run a fused operator, with gradients.

    Args:
        operator: Its record.
        *inputs: Its operands, already checked, in the record's order. Those at the end may be
            left out.
        **options: Its options. The others are zero.

    Returns:
        Its results in the record's order, without those that an option turns off.
    """
    return fused_together(operator, [(inputs, options)])


def fused_together(operator: Operator, items: Sequence[Item]) -> list[Tensor]:
    """Run several items in one call of an operator whose kernels follow `Call::next`.

    Args:
        operator: Its record.
        items: The operands and the options of each, as for `fused`.

    Returns:
        One item's results after another's.
    """
    inputs: list[Tensor | None] = []
    options: list[Any] = []
    reals: list[float] = []
    for operands, named in items:
        inputs += [*operands, *[None] * (len(operator.operands) - len(operands))]
        options += [named.get(name, 0) for name in operator.options]
        reals += [float(named.get(name, 0)) for name in operator.reals]
    # A traced graph can hold only torch operators. Its `_forward` enters `Fused` as it runs.
    enter = FORWARD if torch.compiler.is_compiling() or _is_plain(inputs) else _with_gradients
    return enter(operator.name, options, reals, inputs, False)[:-1]


def _is_plain(inputs: Inputs) -> bool:
    """Whether a call is outside autograd and `torch.func`, so that `Fused` has nothing to add."""
    return not torch.is_grad_enabled() and all(t is None or debug_unwrap(t) is t for t in inputs)


class _Call(NamedTuple):
    """The arguments of a call that are not tensors."""

    op: str
    options: list[int]
    reals: list[float]
    save: bool  # whether the kernels keep values for their backward pass
    grad_enabled: bool


def _with_gradients(
    op: str, options: list[int], reals: list[float], inputs: Inputs, save: bool
) -> list[Tensor]:
    """Run `_forward` through `Fused`.

    A back end says how much it saves only for real sizes. So with symbolic ones nothing is saved,
    and the backward pass runs the forward pass again.
    """
    grad_enabled = torch.is_grad_enabled()
    if grad_enabled and not save:
        given = [t for t in inputs if t is not None]
        if any(t.requires_grad for t in given):
            save = not given[0].is_meta and type(sum(map(Tensor.numel, given))) is int
    return list(Fused.apply(_Call(op, options, reals, save, grad_enabled), *inputs))


def _refuse(ctx: Any, *_: Any) -> NoReturn:
    raise RuntimeError(
        "the fused operators have no second derivative and no forward mode; "
        "the functions in dcgp_cuda.reference have both"
    )


def _each_sample(function: Any, count: int, dims: Sequence[Any], arguments: Sequence[Any]) -> Any:
    """Follow vmap's rule by a loop over the samples."""
    if not count:
        raise ValueError("vmap over a fused operator needs at least one sample; found none")
    columns = [
        argument.unbind(dim) if isinstance(dim, int) else [argument] * count
        for argument, dim in zip(arguments, dims, strict=True)
    ]
    samples = [function(*sample) for sample in zip(*columns, strict=True)]
    return tuple(torch.stack(results) for results in zip(*samples, strict=True)), 0


def _signed(function: Any) -> Any:
    """Store a function's signature, which `Function.apply` would work out at every call."""
    function.__signature__ = inspect.signature(function)
    return function


class Fused(Function):
    """The autograd function of every fused operator. It takes a `_Call` and then the operands."""

    @staticmethod
    @_signed
    def forward(*arguments: Any) -> Any:
        """Compute the results and, last, what the kernels save."""
        call, *inputs = arguments
        return tuple(FORWARD(call.op, call.options, call.reals, inputs, call.save))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Keep the operands, what the kernels saved, and the results that they will read."""
        call, *operands = inputs
        if not call.grad_enabled:
            return
        ctx.call, ctx.plan = call, _plan(call.op, call.options, call.reals, operands)
        results = dict(zip(ctx.plan.results, output, strict=False))
        ctx.save_for_backward(output[-1], *operands, *[results[slot] for slot in ctx.plan.kept])
        constants = [t for slot, t in results.items() if slot not in ctx.plan.differentiable]
        ctx.mark_non_differentiable(output[-1], *constants)
        ctx.set_materialize_grads(False)  # it would fill a gradient as large as what is saved

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        """Compute the operands' gradients from those of the results."""
        plan, needs = ctx.plan, ctx.needs_input_grad[1:]
        wanted = [need and variable for need, variable in zip(needs, plan.variable, strict=True)]
        saved, *tensors = ctx.saved_tensors
        inputs, kept = tensors[: len(wanted)], tensors[len(wanted) :]
        upstream = [
            saved.new_zeros(shape) if gradient is None else gradient
            for (slot, shape), gradient in zip(plan.results.items(), given, strict=False)
            if slot in plan.differentiable
        ]
        gradients = iter(_Gradients.apply(ctx.call, wanted, saved, *inputs, *upstream, *kept))
        return None, *[next(gradients) if want else None for want in wanted]

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        """Make one call for each sample."""

        def one(call: _Call, *inputs: Tensor | None) -> Any:
            return _with_gradients(call.op, call.options, call.reals, inputs, call.save)

        return _each_sample(one, info.batch_size, in_dims, arguments)

    jvp = staticmethod(_refuse)


class _Gradients(Function):
    """The backward pass, as a node that refuses to be differentiated.

    `once_differentiable` would drop our term of a second derivative silently, and torch.func sets
    create_graph=True even for a first one.
    """

    @staticmethod
    @_signed
    def forward(*arguments: Any) -> Any:
        call, wanted, saved, *tensors = arguments
        inputs, upstream = tensors[: len(wanted)], tensors[len(wanted) :]
        return tuple(BACKWARD(call.op, call.options, call.reals, inputs, saved, upstream, wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Keep nothing."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        return _each_sample(_Gradients.apply, info.batch_size, in_dims, arguments)

    backward = jvp = staticmethod(_refuse)


def _forward_under_autograd(
    keys: Any, op: str, options: list[int], reals: list[float], inputs: Inputs, save: bool
) -> list[Tensor]:
    """Send a traced graph's call through `Fused`, which comes back with both modes of autograd off.

    `keys` are the dispatcher's remaining stages, of which autograd is the first.
    """
    has_tangents = any(t is not None and unpack_dual(t).tangent is not None for t in inputs)
    if has_tangents or torch.is_grad_enabled():
        return _with_gradients(op, options, reals, inputs, save)
    later = keys.remove(keys.highestPriorityTypeId())
    return FORWARD.redispatch(later, op, options, reals, inputs, save)


_cached_plan = lru_cache(maxsize=256)(Operator.plan)


def _plan(op: str, options: Sequence[int], reals: Sequence[float], inputs: Inputs) -> Plan:
    shapes = tuple([None if t is None else t.shape for t in inputs])
    try:
        return _cached_plan(OPERATORS[op], tuple(options), tuple(reals), shapes)
    except TypeError:  # symbolic sizes have no hash
        return OPERATORS[op].plan(options, reals, shapes)


def _by_item(plan: Plan, slots: Iterable[Slot], tensors: Inputs) -> native.Tensors:
    """Sort tensors by item and name, and lay them out as C++ reads them."""
    items: native.Tensors = [{} for _ in plan.sizes]
    for (item, name), t in zip(slots, tensors, strict=True):
        if t is not None:
            ready = t.is_contiguous() and not t.is_neg()
            items[item][name] = t if ready else t.resolve_neg().contiguous()
    return items


def _empty_results(op: str, plan: Plan, like: Tensor, save: bool) -> list[Tensor]:
    """Allocate the results and, last, what is saved for the backward pass."""
    results = [like.new_empty(shape) for shape in plan.results.values()]
    return [*results, like.new_empty(native.saved(op, plan.sizes, like) if save else 0)]


def _empty_gradients(wanted: Iterable[Any], upstream: Sequence[Tensor]) -> list[Tensor]:
    """Allocate gradients. The kernels write every value, but are not run on an empty batch."""
    new = torch.empty_like if upstream[0].numel() else torch.zeros_like
    return [new(t, memory_format=torch.contiguous_format) for t in wanted]


def _forward(
    op: str, options: list[int], reals: list[float], inputs: Sequence[Any], save: bool
) -> list[Tensor]:
    plan = _plan(op, options, reals, inputs)
    like, values = inputs[plan.first_real], _by_item(plan, plan.operands, inputs)
    native.check(op, like, values)  # an exported graph comes here with whatever it was given
    results = _empty_results(op, plan, like, save)
    if not results[0].numel():
        return [result.zero_() for result in results]
    for (item, name), result in zip((*plan.results, (0, "saved")), results, strict=True):
        values[item][name] = result
    native.run(op, results[-1], plan.sizes, values, [])
    return results


def _fake_forward(
    op: str, options: list[int], reals: list[float], inputs: Sequence[Any], save: bool
) -> list[Tensor]:
    plan = _plan(op, options, reals, inputs)
    return _empty_results(op, plan, inputs[plan.first_real], save)


def _backward(
    op: str,
    options: list[int],
    reals: list[float],
    inputs: Inputs,
    saved: Tensor,
    upstream: list[Tensor],
    wanted: list[bool],
) -> list[Tensor]:
    """`upstream` has the gradient of each result that has one, then the results that were kept."""
    plan = _plan(op, options, reals, inputs)
    gradients = _empty_gradients(compress(inputs, wanted), upstream)
    if not upstream[0].numel():
        return gradients
    if not saved.numel() and native.saved(op, plan.sizes, saved):  # see `_with_gradients`
        saved = _forward(op, options, reals, inputs, True)[-1]
    count = len(plan.differentiable)
    slots = *plan.operands, *plan.kept, (0, "saved")
    values = _by_item(plan, slots, (*inputs, *upstream[count:], saved))
    slots = *plan.differentiable, *compress(plan.operands, wanted)
    grads = _by_item(plan, slots, (*upstream[:count], *gradients))
    native.run(op, saved, plan.sizes, values, grads)
    return gradients


def _fake_backward(
    op: str,
    options: list[int],
    reals: list[float],
    inputs: Inputs,
    saved: Tensor,
    upstream: list[Tensor],
    wanted: list[bool],
) -> list[Tensor]:
    return _empty_gradients(compress(inputs, wanted), upstream)


_library.impl("_forward", _forward_under_autograd, "Autograd", with_keyset=True)
_library.impl("_forward", _forward, "CompositeExplicitAutograd")
_library.impl("_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("dcgp_cuda::_forward", _fake_forward, lib=_library)
torch.library.register_fake("dcgp_cuda::_backward", _fake_backward, lib=_library)
