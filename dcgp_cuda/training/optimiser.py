"""The state of Adam and Muon, under the names that a checkpoint gives it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..ops.update import ParameterGroup as ParameterGroup
from ..ops.update import ParameterState


class Optimiser:
    def __init__(
        self, parameters: dict[str, nn.Parameter], pace: Callable[[str], ParameterGroup]
    ) -> None:
        self.first = {name: torch.zeros_like(p) for name, p in parameters.items()}
        adams = {name: p for name, p in parameters.items() if not pace(name).muon}
        self.second = {name: torch.zeros_like(p) for name, p in adams.items()}
        self.ages = {name: p.new_zeros((), dtype=torch.float32) for name, p in adams.items()}
        self.moved = [
            ParameterState(
                pace(name), p, self.first[name], self.second.get(name), self.ages.get(name)
            )
            for name, p in parameters.items()
        ]

    def state(self) -> dict[str, Tensor]:
        """The live tensors."""
        kinds = {"first": self.first, "second": self.second, "age": self.ages}
        return {
            f"adam.{kind}.{name}" if name in self.ages else f"muon.{name}": tensor
            for kind, tensors in kinds.items()
            for name, tensor in tensors.items()
        }
