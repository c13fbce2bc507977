"""Spares small predictions the Cholesky factorisations, which cost more than an image does."""

from typing import Any

import torch
from torch import Tensor

from .convolutional import DeepModel


def _same(kept: Any, present: Any) -> bool:
    if not (isinstance(kept, Tensor) and isinstance(present, Tensor)):
        return type(kept) is type(present) and kept == present
    return (kept.device, kept.dtype) == (present.device, present.dtype) and kept.equal(present)


class KeptWhiteners:
    """A model's whiteners, with a copy of all that they depend on.

    The values are compared at each use, as nothing else shows every change of a parameter.
    """

    def __init__(self) -> None:
        self._kept: tuple[list[Any], list[Tensor]] = [], []  # one attribute, for threads' sake

    @torch.no_grad()
    def of(self, model: DeepModel) -> list[Tensor]:
        """Give what `model.whiteners()` does, without gradients."""
        present = [part for layer in model.named_layers().values() for part in layer.prior()]
        kept, whiteners = self._kept
        if len(kept) != len(present) or not all(map(_same, kept, present)):
            whiteners = model.whiteners()
            copies = [part.clone() if isinstance(part, Tensor) else part for part in present]
            self._kept = copies, whiteners
        return whiteners
