"""What a CUDA graph is to a GPU, for the CPU."""

from collections.abc import Callable

import torch

from ..torch_internals import Work, record
from .step import Step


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
