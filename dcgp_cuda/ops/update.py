"""The update of all parameters by Adam and Muon, with a schedule that lives on the device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import increment_version

from . import native
from .arguments import bits
from .operators import UPDATE

DECAY_SHARE = 0.8  # as in csrc/update.h: the rate falls to zero over this last part of a run


class ParameterGroup(NamedTuple):
    """How a parameter is moved."""

    scale: float = 1.0  # of the learning rate
    held: float = 0.0  # the share of the run for which it keeps its first value
    warm_up: float = 0.0  # the share of the run over which its rate rises
    muon: bool = False  # in place of Adam
    beta2: float = 0.999


class ParameterState(NamedTuple):
    """A parameter and its moments, all contiguous. Muon has neither `second` nor `age`."""

    pace: ParameterGroup
    value: Tensor
    first: Tensor
    second: Tensor | None
    age: Tensor | None  # () in float32: the steps that Adam has taken


class Clock(NamedTuple):
    steps: Tensor  # (1,) in int64
    left: Tensor  # (2,) in float64: the share of the run left at step k is left[0] + k · left[1]
    elbo_sum: Tensor  # () in float64


Update = Callable[[Sequence[Tensor], Tensor], None]  # takes the loss's gradients, and the ELBO


def updater(
    moved: Sequence[ParameterState], clock: Clock, rate: float, longest: float = 0
) -> Update:
    """The function that takes a step. It is bound to these tensors' memory.

    Gradients that together are longer than `longest` are shortened to it, unless it is zero. An
    ELBO that is not finite changes only the clock, so that its cause can still be found.
    """
    # Muon's come first, so that on a GPU they share their launches.
    order = sorted(range(len(moved)), key=lambda i: not moved[i].pace.muon)
    sizes, tensors = [], []
    for pace, value, first, second, age in (moved[i] for i in order):
        reals = {"rate": rate * pace.scale, "held": pace.held, "warm_up": pace.warm_up}
        rows = len(value) if pace.muon and value.numel() else 0
        sizes.append({"n": value.numel(), "m": rows} | bits(**reals, beta2=pace.beta2))
        named = {"x": value, "first": first, "second": second, "age": age}
        tensors.append({name: t.detach() for name, t in named.items() if t is not None})
    sizes[0] |= bits(longest=longest)
    tensors[0] |= clock._asdict()
    like, values = tensors[0]["x"], [call["x"] for call in tensors]
    bound = native.addresses(native.check(UPDATE.name, like, tensors))

    def update(gradients: Sequence[Tensor], elbo: Tensor) -> None:
        given = [{"x": gradients[i].contiguous()} for i in order]
        if any(g["x"].shape != call["x"].shape for g, call in zip(given, tensors, strict=True)):
            raise ValueError("each gradient must have the shape of its parameter")
        given[0]["out"] = elbo.to(like.dtype)
        grads = native.addresses(native.check(UPDATE.name, like, given))
        native.launch(UPDATE.name, like, sizes, bound, grads)
        increment_version(values)

    return update
