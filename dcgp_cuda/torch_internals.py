"""All that needs private names of PyTorch, which a new release of it may change.

Only training and the ONNX export import this module, and only once they need it. Training goes on
without it if the import fails.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .errors import NotReplayable
from .ops import functions, native

Work = Callable[[], None]

_HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"


def has_hooks(model: nn.Module) -> bool:
    """Tell whether a hook watches the model, one of its parts or parameters, or every module."""
    return (
        any(getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS)
        or any(getattr(module, f"_{kind}") for module in model.modules() for kind in _HOOKS)
        or any(parameter._backward_hooks for parameter in model.parameters())
    )


def add_all(totals: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    """Add each part to its total in place. On a GPU, all of them share one launch."""
    torch._foreach_add_(list(totals), list(parts))


def _into(results: list[Tensor], call: Callable[[], Any]) -> None:
    for result, fresh in zip(results, tree_leaves(call()), strict=True):
        if result is not None:
            result.copy_(fresh)


def _shows(views: Any, source: Tensor) -> bool:
    """`contiguous` and its like are called views even where they copy."""
    return all(view.untyped_storage() is source.untyped_storage() for view in tree_leaves(views))


class _Tape(TorchDispatchMode):
    """Every tensor that the work makes stays alive here, so the kernels' addresses stay valid."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []
        self.memory: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would take most of a second to import its compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "dcgp_cuda":
            return functions.opened(self, op, args)
        if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
            raise NotReplayable(f"{op} depends on a tensor's values")
        result = op(*args, **kwargs or {})
        if torch.Tag.inplace_view in op.tags or (op.is_view and _shows(result, args[0])):
            return result
        # Aliases, as the tensors themselves have autograd's graph, and may yet change their shapes.
        args, kwargs, kept = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))
        self.memory.append(kept)
        if "empty" not in op.__name__:
            call, results = partial(op, *args, **kwargs), tree_leaves(kept)
            self.calls.append(call if op._schema.is_mutable else partial(_into, results, call))
        return result

    def launch(self, call: Work) -> None:
        self.calls.append(call)
        with _disable_current_modes():  # a workspace need not stay
            call()

    def replay(self) -> None:
        for call in self.calls:
            call()


def record(work: Work) -> Work:
    """Do the work, and return what does it again. It must not branch on its tensors' values."""
    before = native.listener.set((tape := _Tape()).launch)
    try:
        with tape:
            work()
    finally:
        native.listener.reset(before)
    return tape.replay
