"""The fused operators as torch sees them: two private torch operators, and their autograd.

Each takes the operands and the options of one call after another's, and makes one native call.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress
from operator import and_
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from . import native, shared
from .operators import OPERATORS, Operator, Plan, Slot

Inputs = Sequence[Tensor | None]
Wanted = list[bool]  # for each operand, whether its gradient is

_ORDINARY = Tensor, torch.nn.Parameter
_remembered_plan = lru_cache(maxsize=256)(Operator.plan)


def _plan(op: str, inputs: Inputs, options: Sequence[int]) -> Plan:
    shapes = tuple([None if t is None else t.shape for t in inputs])
    try:
        return _remembered_plan(OPERATORS[op], tuple(options), shapes)
    except TypeError:  # symbolic sizes have no hash
        return OPERATORS[op].plan(options, shapes)


def _by_call(plan: Plan, slots: Iterable[Slot], tensors: Inputs) -> native.Calls:
    """Each call's tensors by name, laid out as C++ reads them."""
    calls: native.Calls = [{} for _ in plan.sizes]
    for (call, name), t in zip(slots, tensors, strict=True):
        if t is not None:
            ready = t.is_contiguous() and not t.is_neg()
            calls[call][name] = t if ready else t.resolve_neg().contiguous()
    return calls


def _empty_results(op: str, plan: Plan, inputs: Sequence[Any], save: bool) -> list[Tensor]:
    """The results, and last what is saved for the backward pass."""
    like = inputs[plan.real]
    results = [like.new_empty(shape) for shape in plan.results.values()]
    return [*results, like.new_empty(native.saved(op, plan.sizes, like) if save else 0)]


def _empty_gradients(wanted: Iterable[Any], upstream: Sequence[Tensor]) -> list[Tensor]:
    """The kernels write every value, but are not run on an empty batch."""
    new = torch.empty_like if upstream[0].numel() else torch.zeros_like
    return [new(t, memory_format=torch.contiguous_format) for t in wanted]


def _run_forward(op: str, plan: Plan, inputs: Inputs, save: bool) -> list[Tensor]:
    results = _empty_results(op, plan, inputs, save)
    if not results[0].numel():
        return [result.zero_() for result in results]
    values = _by_call(plan, (*plan.operands, *plan.results, (0, "saved")), (*inputs, *results))
    native.run(op, results[-1], plan.sizes, values, [])
    return results


def _run_backward(
    op: str, plan: Plan, inputs: Inputs, saved: Tensor, upstream: Sequence[Tensor], wanted: Wanted
) -> list[Tensor]:
    """`upstream` has the gradient of each result that has one, then the results that were kept."""
    gradients = _empty_gradients(compress(inputs, wanted), upstream)
    if upstream[0].numel():
        count = len(plan.differentiable)
        slots = *plan.operands, *plan.kept, (0, "saved")
        values = _by_call(plan, slots, (*inputs, *upstream[count:], saved))
        slots = *plan.differentiable, *compress(plan.operands, wanted)
        grads = _by_call(plan, slots, (*upstream[:count], *gradients))
        native.run(op, saved, plan.sizes, values, grads)
    return gradients


def _forward(op: str, inputs: Sequence[Any], options: list[int], save: bool) -> list[Tensor]:
    """An exported graph comes here with whatever it was given, so the operands are checked."""
    plan = _plan(op, inputs, options)
    native.check(op, inputs[plan.real], _by_call(plan, plan.operands, inputs))
    return _run_forward(op, plan, inputs, save)


def _fake_forward(op: str, inputs: Inputs, options: list[int], save: bool) -> list[Tensor]:
    return _empty_results(op, _plan(op, inputs, options), inputs, save)


def _backward(
    op: str,
    inputs: Inputs,
    options: list[int],
    saved: Tensor,
    upstream: list[Tensor],
    wanted: Wanted,
) -> list[Tensor]:
    plan = _plan(op, inputs, options)
    if upstream[0].numel() and not saved.numel() and native.saved(op, plan.sizes, saved):
        saved = _run_forward(op, plan, inputs, True)[-1]  # see `_apply`
    return _run_backward(op, plan, inputs, saved, upstream, wanted)


def _fake_backward(
    op: str,
    inputs: Inputs,
    options: list[int],
    saved: Tensor,
    upstream: list[Tensor],
    wanted: Wanted,
) -> list[Tensor]:
    return _empty_gradients(compress(inputs, wanted), upstream)


def _unwatched(tensors: Inputs) -> bool:
    """Whether these are ordinary tensors, and nothing traces or transforms torch's operators."""
    for t in tensors:
        if t is not None and (type(t) not in _ORDINARY or t.is_meta or t._is_zerotensor()):
            return False
    state = torch._C
    return not (
        state._are_functorch_transforms_active()
        or state._len_torch_dispatch_stack()
        or state._is_torch_function_mode_enabled()
    )


class _Call(NamedTuple):
    """What a call has besides its tensors."""

    op: str
    options: list[int]
    save: bool


def _keep(ctx: Any, call: _Call, plan: Plan, inputs: Inputs, output: Sequence[Tensor]) -> None:
    ctx.call, ctx.plan = call, plan
    ctx.aside = shared.aside.get() if OPERATORS[call.op].shares else None
    results = dict(zip(plan.results, output, strict=False))
    ctx.save_for_backward(output[-1], *inputs, *[results[slot] for slot in plan.kept])
    fixed = [result for slot, result in results.items() if slot not in plan.differentiable]
    ctx.mark_non_differentiable(output[-1], *fixed)
    ctx.set_materialize_grads(False)  # it would fill a gradient as large as what is saved


def _differentiate(ctx: Any, given: Inputs, direct: bool) -> tuple[Tensor | None, ...]:
    plan, needs = ctx.plan, ctx.needs_input_grad[1:]
    wanted = [*map(and_, needs, plan.variable)]
    saved, *tensors = ctx.saved_tensors
    inputs, kept = tensors[: len(wanted)], tensors[len(wanted) :]
    upstream = [
        saved.new_zeros(shape) if gradient is None else gradient
        for (slot, shape), gradient in zip(plan.results.items(), given, strict=False)
        if slot in plan.differentiable
    ]
    if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        found = _Gradients.apply(ctx.call, wanted, saved, *inputs, *upstream, *kept)
    elif direct:
        found = _run_backward(ctx.call.op, plan, inputs, saved, upstream + kept, wanted)
    else:
        found = _Gradients.forward(ctx.call, wanted, saved, *inputs, *upstream, *kept)
    each = iter(found) if ctx.aside is None else ctx.aside.take(compress(inputs, wanted), found)
    return None, *[next(each) if want else None for want in wanted]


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
        call, *tensors = inputs
        _keep(ctx, call, _plan(call.op, tensors, call.options), tensors, output)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        return _differentiate(ctx, given, direct=False)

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


class _Direct(Function):
    """`Fused` where nothing watches. It spares the trip through torch's dispatcher, and the binding
    of arguments that `setup_context` brings. Each costs as much as a small operator."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor | None) -> Any:
        plan = _plan(call.op, inputs, call.options)
        output = _run_forward(call.op, plan, inputs, call.save)
        if call.save:
            _keep(ctx, call, plan, inputs, output)
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        return _differentiate(ctx, given, direct=_unwatched(given))

    jvp = staticmethod(_refuse)


def _needs_gradients(inputs: Inputs) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def _apply(op: str, inputs: Inputs, options: list[int], save: bool) -> list[Tensor]:
    """`_forward` with gradients.

    A back end says how much it saves only for real sizes. So with symbolic ones nothing is saved,
    and the backward pass runs the forward pass again.
    """
    if not save and _needs_gradients(inputs):
        given = [t for t in inputs if t is not None]
        save = not given[0].is_meta and type(sum(map(Tensor.numel, given))) is int
    return list(Fused.apply(_Call(op, options, save), *inputs))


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
torch.library.register_fake("dcgp_cuda::_backward", _fake_backward, lib=_library)


def opened(mode: Any, op: Any, args: Sequence[Any]) -> Any:
    """Runs one of these two for a dispatch mode, which then sees what torch does inside it."""
    with mode:
        return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)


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
    inputs, options = _joined(operator, calls)
    # An exported graph keeps the gradients of torch operators alone; torch.func needs a Function.
    if torch.compiler.is_compiling():
        return torch.ops.dcgp_cuda._forward.default(operator.name, inputs, options, False)[:-1]
    if not _unwatched(inputs):
        return _apply(operator.name, inputs, options, False)[:-1]
    return [*_Direct.apply(_Call(operator.name, options, _needs_gradients(inputs)), *inputs)[:-1]]


def fused(operator: Operator, *inputs: Tensor | None, **options: int) -> list[Tensor]:
    """The results that there are. Operands at the end may be left out."""
    return together(operator, [(inputs, options)])
