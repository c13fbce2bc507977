"""What a CUDA graph is to a GPU, for the CPU: a step's calls again, without the Python around them.

That Python and autograd take a quarter of a small step, while all other threads wait.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ops import functions, native
from .step import Step

Work = Callable[[], None]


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
            raise RuntimeError(f"{op} depends on a tensor's values, so it cannot be replayed")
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


class Replayed:
    """What to call in place of `step()`. The first call sees that a replay gives the same bits."""

    def __init__(self, step: Step, note: Callable[[str], None]) -> None:
        self.step, self.note = step, note
        self.advance: Work = self._first

    def __call__(self) -> None:
        self.advance()

    def _first(self) -> None:
        step, generator = self.step, torch.get_rng_state()
        live = step.state() | {"x": step.batches.x, "y": step.batches.y}
        before = {name: tensor.clone() for name, tensor in live.items()}
        step()
        expected = {name: tensor.clone() for name, tensor in live.items()}
        for name in "x", "y":  # so that all that a recording could wrongly keep is different
            live[name].copy_(live[name].roll(1, 0))
        self.advance = record(step)
        torch._foreach_copy_([*live.values()], [*before.values()])
        torch.set_rng_state(generator)
        self.advance()
        for name, tensor in live.items():
            if not torch.allclose(tensor, expected[name], 0, 0, equal_nan=True):
                self.note(f"Going on without replays, which is slower, as one differs in {name}")
                torch._foreach_copy_([*live.values()], [*expected.values()])
                self.advance = step
                return
