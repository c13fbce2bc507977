"""The processes that train one model together, as `torchrun` starts them. Often there is one."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from .. import backends
from ..errors import DcgpError

T = TypeVar("T")


def is_leader() -> bool:
    """Whether this process is the one that writes and reports."""
    return os.environ.get("RANK", "0") == "0" or not _under_torchrun()


def _under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    def from_leader(self, work: Callable[[], T]) -> T:
        """The first process does the work, and all get its result or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (DcgpError, OSError) as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def mean(self, value: Tensor) -> float:
        if self.size > 1:
            distributed.all_reduce(value := value.clone())
        return float(value) / self.size

    def greatest(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX)
        return shared.tolist()


@contextmanager
def joined(name: str | torch.device | None, alone: bool = False) -> Iterator[Team]:
    """Under torchrun, `cuda` stands for this process's own GPU."""
    device = backends.choose_device(name)
    if alone or not _under_torchrun():
        yield Team(device)
        return
    if device.type == "cuda":
        if str(name or "cuda") == "cuda":
            device = backends.choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    ours = not distributed.is_initialized()
    if ours:
        # Imported later, as DistributedDataParallel would, this holds the group in its default
        # arguments. The group's threads then outlive it, and can abort the process as it exits.
        importlib.import_module("torch.distributed.nn")
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Team(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        if ours:
            distributed.destroy_process_group()
