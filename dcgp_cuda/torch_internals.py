"""All that needs private names of PyTorch, which a new release of it may change.

Only training and the ONNX export import this module, and only once they need it. Training goes on
without it if the import fails.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only

from .errors import NotReplayable
from .ops import native

Work = Callable[[], None]

_HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
# A replay lets these write straight into their results. They scale the inputs of a layer with ARD.
_WITH_OUT: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.mul.Tensor: torch.mul,
    torch.ops.aten.neg.default: torch.neg,
    torch.ops.aten.exp.default: torch.exp,
    torch.ops.aten.sum.dim_IntList: torch.sum,
}


def has_hooks(model: nn.Module) -> bool:
    """Tell whether a hook watches the model, one of its parts or parameters, or every module."""
    return (
        any(getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS)
        or any(getattr(module, f"_{kind}") for module in model.modules() for kind in _HOOKS)
        or any(parameter._backward_hooks for parameter in model.parameters())
    )


def add_all(totals: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    """Add each part to its total in place. On a GPU, all of them share one launch.

    Args:
        totals: The tensors that change.
        parts: One for each total, in its shape.
    """
    torch._foreach_add_(list(totals), list(parts))


def run_opened(mode: TorchDispatchMode, op: Any, args: Sequence[Any]) -> Any:
    """Run one of our torch operators so that a dispatch mode sees what torch does inside it.

    Args:
        mode: The mode, from within its `__torch_dispatch__`.
        op: An operator in the namespace `dcgp_cuda`.
        args: Its arguments.

    Returns:
        The operator's results.
    """
    with mode:
        return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)


def _refill(results: list[Tensor | None], call: Callable[[], Any]) -> None:
    """Make a call again, and copy what it returns into those results that are not None."""
    for result, fresh in zip(results, tree_leaves(call()), strict=True):
        if result is not None:
            result.copy_(fresh)


def _share_memory(views: Any, source: Tensor) -> bool:
    """Tell whether these really are views: `contiguous` and its like may copy."""
    return all(view.untyped_storage() is source.untyped_storage() for view in tree_leaves(views))


class _Tape(TorchDispatchMode):
    """Records torch's operators and our kernels' launches, to run them again on the same memory.

    Every tensor that the work makes stays alive here, so the kernels' addresses stay valid.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []
        self.memory: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would take most of a second to import its compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "dcgp_cuda":
            return run_opened(self, op, args)
        if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
            raise NotReplayable(f"{op} depends on a tensor's values")
        result = op(*args, **kwargs)
        operands, results = tree_leaves((args, kwargs)), tree_leaves(result)
        if any(isinstance(t, Tensor) and t.layout != torch.strided for t in operands + results):
            raise NotReplayable(f"{op} uses a tensor that is not dense")
        if op is torch.ops.aten.lift_fresh.default and result.untyped_storage().resizable():
            # This is a new `torch.tensor(…)`, which the work may go on to change in place. Memory
            # that is not resizable is a NumPy array's, and is left alone.
            self.calls.append(partial(result.detach().copy_, result.detach().clone()))
            return result
        if torch.Tag.inplace_view in op.tags or (op.is_view and _share_memory(result, args[0])):
            return result
        # Aliases, as the tensors themselves have autograd's graph, and may yet change their shapes.
        given = {id(operand) for operand in operands}
        new = [
            t.detach() if isinstance(t, Tensor) and id(t) not in given else None for t in results
        ]
        self.memory.append(new)
        if "empty" not in op.__name__:
            args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
            call = partial(op, *args, **kwargs)
            in_place = all(t is None for t in new)
            if op in _WITH_OUT:
                call, in_place = partial(_WITH_OUT[op], *args, **kwargs, out=new[0]), True
            self.calls.append(call if in_place else partial(_refill, new, call))
        return result

    def launch(self, call: Work) -> None:
        """Record a launch of our kernels, and make it."""
        self.calls.append(call)
        with _disable_current_modes():  # a workspace need not stay
            call()

    def replay(self) -> None:
        """Do the recorded work again."""
        for call in self.calls:
            call()


class _NoEscape(TorchFunctionMode):
    """Refuses the ways to read real numbers out of a tensor that a dispatch mode cannot see.

    Integers pass, because a likelihood reads its labels to check them.
    """

    _READERS = Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._READERS and args[0].is_floating_point():
            raise NotReplayable(f"Tensor.{func.__name__} takes a tensor's values out of torch")
        return func(*args, **kwargs or {})


def record(work: Work) -> Work:
    """Do some work on CPU tensors, and record it so that it can be done again without its Python.

    A replay reads and writes the same tensors. Random operators draw afresh, from the generator
    that they were given. Python's own values, such as numbers and branches, stay as recorded.
    That includes what `tolist` or `numpy` gave for an integer tensor, which is not refused.

    Args:
        work: A function that changes tensors in place.

    Returns:
        The function that replays it.

    Raises:
        NotReplayable: The work reads a tensor's values into Python, or has a shape that depends on
            them. It has then been done only up to that point.
    """
    tape = _Tape()
    before = native.listener.set(tape.launch)
    try:
        with _NoEscape(), tape:
            work()
    finally:
        native.listener.reset(before)
    return tape.replay
