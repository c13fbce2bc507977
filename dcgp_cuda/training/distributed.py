"""The processes that train one model together, as `torchrun` starts them. Often there is one."""

import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from .. import backends, selfcheck
from ..errors import DcgpError

T = TypeVar("T")


def is_rank_zero() -> bool:
    """Tell whether this process is the one that writes and reports."""
    return os.environ.get("RANK", "0") == "0" or not _under_torchrun()


def _under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@dataclass(frozen=True)
class ProcessGroup:
    """This process's device and rank, among `size` processes that train together."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def from_rank_zero(self, work: Callable[[], T]) -> T:
        """Do the work in rank 0 alone, and give every process its result or its error."""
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

    def average(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Average each tensor over the processes, in one exchange."""
        if self.size == 1:
            return tensors
        distributed.all_reduce(flat := torch.cat([tensor.flatten() for tensor in tensors]))
        parts = (flat / self.size).split([tensor.numel() for tensor in tensors])
        return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]

    def greatest(self, *values: float) -> list[float]:
        """Give the greatest of each value over the processes."""
        if self.size == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX)
        return shared.tolist()


@contextmanager
def _process_group(device: torch.device) -> Iterator[ProcessGroup]:
    ours = not distributed.is_initialized()
    if ours:
        # If anything imports this later, it holds the group in its default
        # arguments. The group's threads then outlive it, and can abort the process as it exits.
        importlib.import_module("torch.distributed.nn")
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        if ours:
            distributed.destroy_process_group()


@contextmanager
def joined(name: str | torch.device | None, alone: bool = False) -> Iterator[ProcessGroup]:
    """Check the named device and, under torchrun, join the other processes unless `alone`.

    There, `cuda` stands for this process's own GPU.
    """
    together = _under_torchrun() and not alone
    if together and str(name or "cuda") == "cuda" and torch.cuda.device_count():
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    device = backends.choose_device(name)
    with backends.selected(device):
        selfcheck.guard(device)
        with _process_group(device) if together else nullcontext(ProcessGroup(device)) as group:
            yield group
