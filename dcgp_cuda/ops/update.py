"""The update of all parameters in one call, with a schedule that lives on the device.

Each parameter is moved by Adam or by Muon, which is momentum whose step is orthogonalised.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import increment_version

from . import native
from .operators import UPDATE

DECAY_SHARE = 0.8
"""The rate falls linearly to zero over this last fraction of a run, as in csrc/update.h."""


class ParameterGroup(NamedTuple):
    """The optimiser's settings for a parameter.

    Attributes:
        scale: What multiplies the learning rate.
        held: The first fraction of the run, during which the parameter does not move.
        warm_up: The first fraction of the run, during which its rate rises to the full one.
        muon: Whether Muon moves it, in place of Adam.
        beta2: Adam's decay rate for the second moment.
    """

    scale: float = 1.0
    held: float = 0.0
    warm_up: float = 0.0
    muon: bool = False
    beta2: float = 0.999


class ParameterState(NamedTuple):
    """A parameter and the optimiser's state for it. All its tensors are contiguous.

    Attributes:
        group: Its settings.
        value: The parameter.
        first: The running mean of its gradient, in its shape.
        second: The running mean of the gradient's square, in its shape. None under Muon.
        age: The number of steps that Adam has taken, 0-d in float32. None under Muon.
    """

    group: ParameterGroup
    value: Tensor
    first: Tensor
    second: Tensor | None
    age: Tensor | None


class Clock(NamedTuple):
    """A run's progress, on the parameters' device.

    Attributes:
        steps: The number of steps taken, (1,) in int64.
        left: (2,) in float64. The fraction of the run left at step k is left[0] + k · left[1].
        elbo_sum: The sum of the steps' ELBOs, 0-d in float64.
    """

    steps: Tensor
    left: Tensor
    elbo_sum: Tensor


Update = Callable[[Sequence[Tensor], Tensor], None]
"""A function that takes the loss's gradients and the ELBO, and moves the parameters."""


def updater(
    states: Sequence[ParameterState], clock: Clock, rate: float, max_grad_norm: float = 0
) -> Update:
    """Make the function that takes an optimiser's step. It is bound to these tensors' memory.

    Args:
        states: The parameters, with their state.
        clock: The run's progress, which each step advances.
        rate: The learning rate at its peak.
        max_grad_norm: The norm of all gradients together is clipped to this, unless it is zero.

    Returns:
        A function of the loss's gradients, in the order of `states`, and the 0-d ELBO. An ELBO
        that is not finite changes only the clock, so that its cause can still be found.
    """
    # Muon's come first, so that on a GPU they share their launches.
    order = sorted(range(len(states)), key=lambda i: not states[i].group.muon)
    sizes: list[dict[str, float]] = []
    tensors: native.Tensors = []
    for group, value, first, second, age in (states[i] for i in order):
        sizes.append(
            {
                "n": value.numel(),
                "m": len(value) if group.muon and value.numel() else 0,
                "rate": rate * group.scale,
                "held": group.held,
                "warm_up": group.warm_up,
                "beta2": group.beta2,
            }
        )
        named = {"x": value, "first": first, "second": second, "age": age}
        tensors.append({name: t.detach() for name, t in named.items() if t is not None})
    sizes[0]["max_grad_norm"] = max_grad_norm
    tensors[0] |= clock._asdict()
    like, values = tensors[0]["x"], [item["x"] for item in tensors]
    native.check(UPDATE.name, like, tensors)
    bound = native.addresses(tensors)

    def update(gradients: Sequence[Tensor], elbo: Tensor) -> None:
        given = [{"x": gradients[i].contiguous()} for i in order]
        if any(g["x"].shape != item["x"].shape for g, item in zip(given, tensors, strict=True)):
            raise ValueError("each gradient must have the shape of its parameter")
        given[0]["out"] = elbo.to(like.dtype)
        native.check(UPDATE.name, like, given)
        native.launch(UPDATE.name, like, sizes, bound, native.addresses(given))
        increment_version(values)

    return update
