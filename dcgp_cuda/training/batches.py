"""Which rows each step takes, and how they reach the device."""

import itertools
from collections.abc import Generator, Iterator

import numpy as np
import torch
from torch import Tensor

from ..data import Images, Table
from .distributed import Team
from .settings import RunSettings
from .trainable import Learner

Data = Images | Table


class Batches:
    """`load(k)` puts this process's share of step k's batch into `x` and `y`.

    The rows follow from the seed and k alone. Arrays stay on the device, and a `Streamed` is read
    as the steps go.
    """

    def __init__(self, learner: Learner, data: Data, settings: RunSettings, team: Team) -> None:
        self.data, self.seed, self.team = data, settings.seed, team
        self.size = max(1, min(settings.batch_size, len(data) // team.size))
        self.per_epoch = max(1, len(data) // (self.size * team.size))
        self.targets = learner.encode(data).to(team.device)
        self.y = self.targets[: self.size].clone()
        if isinstance(data, Images) and not data.in_memory:
            first = data[:1].images
            self.x = torch.tensor(first, device=team.device).repeat(self.size, 1, 1, 1)
        else:
            inputs = data.x if isinstance(data, Table) else data.images
            self.inputs = torch.from_numpy(inputs).to(team.device)
            self.x = self.inputs[: self.size].clone()
        self.epoch = self.next_step = -1
        self.stream: Generator[Tensor, None, None] | None = None

    def _order(self, epoch: int) -> np.ndarray:
        """(steps in an epoch, batch size)"""
        rows = np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.data))
        return np.resize(rows, (self.per_epoch, self.team.size, self.size))[:, self.team.rank]

    def _rows_from(self, step: int) -> Iterator[tuple[np.ndarray, int]]:
        """Each later batch's rows, and a seed for a dataset that augments at random."""
        for epoch in itertools.count(step // self.per_epoch):
            for rows in self._order(epoch)[step % self.per_epoch :]:
                yield rows, self.seed_of(step, purpose=2)
                step += 1

    def seed_of(self, step: int, purpose: int) -> int:
        entropy = [self.seed, purpose, step, self.team.rank]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def load(self, step: int) -> None:
        epoch, place = divmod(step, self.per_epoch)
        if epoch != self.epoch:
            self.epoch, self.order = epoch, torch.tensor(self._order(epoch), device=self.y.device)
        rows = self.order[place]
        torch.index_select(self.targets, 0, rows, out=self.y)
        if isinstance(self.data, Table) or self.data.in_memory:
            torch.index_select(self.inputs, 0, rows, out=self.x)
            return
        if self.stream is None or step != self.next_step:
            self.stream = self.data.read(self._rows_from(step))
        self.x.copy_(next(self.stream))
        self.next_step = step + 1

    def close(self) -> None:
        """End the stream's workers."""
        if self.stream:
            self.stream.close()
