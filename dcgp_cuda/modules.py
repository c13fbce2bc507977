"""What the package's modules share: the operators that they call, and their source of noise."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import nn

from . import ops, reference

M = TypeVar("M", bound=nn.Module)

_generator: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)


class FusedModule(nn.Module):
    """A module that runs on the fused operators or, after `unfuse`, on their reference."""

    fused = True

    @property
    def operators(self) -> Any:
        """The module `dcgp_cuda.ops`, or `dcgp_cuda.reference`."""
        return ops if self.fused else reference


def unfuse(module: M) -> M:
    """Make a model of images, or any part of one, run on plain PyTorch. It is changed in place.

    That is slower, but it can be traced to ONNX, and it has second derivatives.
    """
    for part in module.modules():
        if isinstance(part, FusedModule):
            part.fused = False
    return module


@contextmanager
def noise_from(generator: torch.Generator) -> Iterator[None]:
    """Make this thread's layers, likelihoods and augmentation draw from the given generator.

    The trainer uses it, so that runs in different threads do not disturb each other.
    """
    token = _generator.set(generator)
    try:
        yield
    finally:
        _generator.reset(token)


def noise_on(device: torch.device, generator: torch.Generator | None = None) -> dict[str, Any]:
    """Give the keywords with which `torch.rand` and its like make training noise on a device.

    With a generator, the noise comes from that one, and lies on its device.
    """
    if generator is not None:
        return {"device": generator.device, "generator": generator}
    generator = None if torch.compiler.is_compiling() else _generator.get()
    return {"device": device} if generator is None else {"device": device, "generator": generator}
