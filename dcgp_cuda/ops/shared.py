"""One sum for the gradients of all parameters that two operators share.

A layer's operator and its whitener both read Z, and it and the KL both read q. Autograd would add
each such pair by itself, which on a GPU makes a fifth of a step's launches.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor


class Aside:
    """The gradients that operators keep from autograd, at most one for a parameter."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.places = {parameter: place for place, parameter in enumerate(parameters)}
        self.found: dict[int, Tensor] = {}

    def take(self, inputs: Iterable[Tensor], found: Iterable[Tensor]) -> Iterator[Tensor | None]:
        """Yields the gradients that are left to autograd."""
        for tensor, gradient in zip(inputs, found, strict=True):
            place = self.places.get(tensor)
            if place is None or place in self.found:
                yield gradient
            else:
                self.found[place] = gradient
                yield None


aside: ContextVar[Aside | None] = ContextVar("aside", default=None)


def value_and_gradients(
    function: Callable[[], Tensor], parameters: Sequence[Tensor], upstream: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    """The function's value, and what `torch.autograd.grad` gives for it."""
    before = aside.set(kept := Aside(parameters))
    try:
        value = function()
    finally:
        aside.reset(before)
    gradients = torch.autograd.grad(value, parameters, upstream, materialize_grads=True)
    if kept.found:
        torch._foreach_add_([*kept.found.values()], [gradients[place] for place in kept.found])
    return value, [kept.found.get(place, each) for place, each in enumerate(gradients)]
