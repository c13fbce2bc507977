"""Which rows each step takes, and how they reach the device."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .distributed import ProcessGroup

_ENOUGH = 200  # images of a class, however large the others are
_ORDER, NOISE, _AUGMENTATION = range(3)  # the purposes that a run's seed is split for


class Stream(NamedTuple):
    """Inputs that are too many to hold, and are read a batch at a time."""

    first: Tensor  # the first input, as a batch of one
    # Yields a batch for each key: its rows, and a seed for a source that augments at random.
    read: Callable[[Iterable[tuple[np.ndarray, int]]], Generator[Tensor, None, None]]


def balanced_rows(labels: np.ndarray) -> np.ndarray:
    """List every row, and those of a rare class again and again, so that training meets them.

    A class is repeated until it has a fifth of the mean class's rows, or 200 if that is less.
    """
    _, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    enough = min(int(counts.mean() / 5), _ENOUGH)
    return np.arange(len(labels)).repeat(np.maximum(enough // counts, 1)[inverse])


class Batches:
    """The batches of a run. `load(k)` puts this process's part of step k's into `x` and `y`.

    Those two tensors keep their memory, so a step can be replayed. The rows follow from the seed
    and k alone.

    Args:
        inputs: A tensor with a row for each datum, which goes to the device whole, or a `Stream`.
        targets: A tensor with a row for each datum.
        size: The rows in a batch, for each process.
        seed: The run's.
        group: The processes that share the data.
    """

    def __init__(
        self, inputs: Tensor | Stream, targets: Tensor, size: int, seed: int, group: ProcessGroup
    ) -> None:
        self.seed, self.group = seed, group
        self.size = max(1, min(size, len(targets) // group.size))
        self.per_epoch = max(1, len(targets) // (self.size * group.size))
        self.targets = targets.detach().to(group.device)
        self.inputs = inputs if isinstance(inputs, Stream) else inputs.detach().to(group.device)
        first = (inputs.first if isinstance(inputs, Stream) else inputs[:1]).to(group.device)
        self.x, self.y = (
            rows.detach().expand(self.size, *rows.shape[1:]).contiguous().clone()
            for rows in (first, self.targets[:1])
        )
        self.epoch = self.next_step = -1
        self.reader: Generator[Tensor, None, None] | None = None

    def _order(self, epoch: int) -> np.ndarray:
        """(steps in an epoch, batch size)"""
        rows = np.random.default_rng([self.seed, _ORDER, epoch]).permutation(len(self.targets))
        return np.resize(rows, (self.per_epoch, self.group.size, self.size))[:, self.group.rank]

    def _keys_from(self, step: int) -> Iterator[tuple[np.ndarray, int]]:
        for epoch in itertools.count(step // self.per_epoch):
            for rows in self._order(epoch)[step % self.per_epoch :]:
                yield rows, self.seed_of(step, _AUGMENTATION)
                step += 1

    def seed_of(self, step: int, purpose: int) -> int:
        """Derive a seed that is this step's, this purpose's and this process's alone."""
        entropy = [self.seed, purpose, step, self.group.rank]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def load(self, step: int) -> None:
        """Put the given step's batch into `x` and `y`."""
        epoch, place = divmod(step, self.per_epoch)
        if epoch != self.epoch:
            self.epoch, self.order = epoch, torch.tensor(self._order(epoch), device=self.y.device)
        rows = self.order[place]
        torch.index_select(self.targets, 0, rows, out=self.y)
        if not isinstance(self.inputs, Stream):
            torch.index_select(self.inputs, 0, rows, out=self.x)
            return
        if self.reader is None or step != self.next_step:
            self.reader = self.inputs.read(self._keys_from(step))
        self.x.copy_(next(self.reader))
        self.next_step = step + 1

    def close(self) -> None:
        """End a stream's workers."""
        if self.reader:
            self.reader.close()
