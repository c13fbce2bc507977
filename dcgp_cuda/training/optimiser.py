"""Adam and Muon, with a schedule that lives on the device, so that a GPU can replay them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

DECAY_SHARE = 0.8  # the learning rate falls linearly to zero over this last part of a run
_MUON_MOMENTUM = 0.8
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 4  # Keller Jordan's coefficients


class Pace(NamedTuple):
    """How a parameter is moved."""

    scale: float = 1.0  # of the learning rate
    held: float = 0.0  # the share of the run for which it keeps its first value
    warm_up: float = 0.0  # the share of the run over which its rate rises
    muon: bool = False  # in place of Adam
    beta2: float = 0.999


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values all moved to about one, by Newton–Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-20)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimiser:
    def __init__(
        self, parameters: dict[str, nn.Parameter], pace: Callable[[str], Pace], rate: float
    ) -> None:
        self.parameters, self.rate = parameters, rate
        self.groups: dict[Pace, list[str]] = {}
        for name in parameters:
            self.groups.setdefault(pace(name), []).append(name)
        self.first = {name: torch.zeros_like(p) for name, p in parameters.items()}
        adams = {name: p for name, p in parameters.items() if not pace(name).muon}
        self.second = {name: torch.zeros_like(p) for name, p in adams.items()}
        self.ages = {name: torch.zeros((), device=p.device) for name, p in adams.items()}

    def state(self) -> dict[str, Tensor]:
        """The live tensors, as a checkpoint names them."""
        kinds = {"first": self.first, "second": self.second, "age": self.ages}
        return {
            f"adam.{kind}.{name}" if name in self.ages else f"muon.{name}": tensor
            for kind, tensors in kinds.items()
            for name, tensor in tensors.items()
        }

    def update(self, gradients: dict[str, Tensor], left: Tensor, sound: Tensor) -> None:
        """`left` is the share of the run that is left. Unless `sound`, nothing changes."""
        falling = (left / DECAY_SHARE).clamp(0, 1)
        for pace, names in self.groups.items():
            share = falling
            if pace.warm_up:
                share = share * ((1 - left) / pace.warm_up).clamp(0.1, 1)
            if pace.held:
                share = share * (left <= 1 - pace.held)
            rate = share.float() * (self.rate * pace.scale)
            (self._muon if pace.muon else self._adam)(names, gradients, pace, rate, sound)

    def _adam(
        self,
        names: list[str],
        gradients: dict[str, Tensor],
        pace: Pace,
        rate: Tensor,
        sound: Tensor,
    ) -> None:
        adam(
            [self.parameters[name] for name in names],
            [gradients[name].contiguous() for name in names],
            [self.first[name] for name in names],
            [self.second[name] for name in names],
            [],
            [self.ages[name] for name in names],
            fused=True,
            capturable=rate.is_cuda,
            found_inf=sound.logical_not().float(),
            lr=rate,
            beta1=0.9,
            beta2=pace.beta2,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )

    def _muon(
        self,
        names: list[str],
        gradients: dict[str, Tensor],
        pace: Pace,
        rate: Tensor,
        sound: Tensor,
    ) -> None:
        """Each entry moves by about the rate, as under Adam.

        torch's Muon reads its rate on the host, and works in bfloat16, which most CPUs emulate.
        """
        for name in names:
            parameter, momentum = self.parameters[name], self.first[name]
            gradient = gradients[name].where(sound, momentum)
            momentum.lerp_(gradient, 1 - _MUON_MOMENTUM)
            direction = orthogonalised(gradient.lerp(momentum, _MUON_MOMENTUM).flatten(1))
            length = max(direction.shape) ** 0.5
            parameter.addcmul_(direction.reshape(parameter.shape), rate * sound, value=-length)
