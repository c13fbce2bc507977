"""The only place where a tensor becomes a pointer.

The functions take an operator's name as `op`, a tensor `like` with the call's dtype and device, and
lists with one entry for each item of the call.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor

from .. import backends, threads
from . import variants
from .operators import OPERATORS, Fields

Tensors = list[dict[str, Tensor]]
Addresses = list[dict[str, int]]

CHUNK_BYTES = 512 << 20  # the most that passes between a CUDA operator's kernels at a time
_IS_DOUBLE = {torch.float32: False, torch.float64: True}
# How much workspace a call took the last time, to give it in one piece. A larger block than this
# would be mapped afresh by malloc at each call.
_MAX_BLOCK, _MAX_REMEMBERED = 16 << 20, 1024
_workspace_bytes: dict[tuple[object, ...], int] = {}
# While a step is being recorded, the function that is handed each launch and runs it.
listener: ContextVar[Callable[[Callable[[], None]], None] | None]
listener = ContextVar("listener", default=None)


def _scratch(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def saved(op: str, sizes: Sequence[Fields], like: Tensor) -> int:
    """Return how many values the current back end saves for an operator's backward pass."""
    return backends.KERNELS[backends.current(like.device)].saved(op, _IS_DOUBLE[like.dtype], sizes)


def check(op: str, like: Tensor, items: Tensors) -> None:
    """Raise a ValueError unless C++ can read every tensor: by dtype, device and layout."""
    dtype, device, declared = like.dtype, like.device, OPERATORS[op].dtypes
    for item in items:
        for name, t in item.items():
            if t.dtype != declared.get(name, dtype) or t.device != device or not t.is_contiguous():
                raise ValueError(
                    f"{name} must be a contiguous {declared.get(name, dtype)} tensor on {device}; "
                    f"found {t.dtype} on {t.device} with strides {t.stride()}"
                )


def addresses(items: Tensors) -> Addresses:
    """Return the addresses of tensors that `check` has passed."""
    return [{name: t.data_ptr() for name, t in item.items()} for item in items]


def run(op: str, like: Tensor, sizes: Sequence[Fields], values: Tensors, grads: Tensors) -> None:
    """Run an operator's forward pass or, if there are gradients, its backward pass."""
    launch(op, like, sizes, addresses(values), addresses(grads))


def launch(
    op: str, like: Tensor, sizes: Sequence[Fields], values: Addresses, grads: Addresses
) -> None:
    """Do what `run` does, on addresses. The caller keeps their tensors alive."""
    if hand_over := listener.get():
        hand_over(partial(_launch, op, like.detach(), sizes, values, grads))
    else:
        _launch(op, like, sizes, values, grads)


def _launch(
    op: str, like: Tensor, sizes: Sequence[Fields], values: Addresses, grads: Addresses
) -> None:
    dtype, device = like.dtype, like.device
    key = op, dtype, device, len(grads), *sizes[0].values()
    block = _workspace_bytes.get(key, 0)
    workspace = [_scratch(block, device)]

    def allocate(size: int) -> int:
        if len(_workspace_bytes) > _MAX_REMEMBERED:
            _workspace_bytes.clear()
        if (total := _workspace_bytes.get(key, 0) + size) <= _MAX_BLOCK:
            _workspace_bytes[key] = total
        workspace.append(_scratch(size, device))
        return workspace[-1].data_ptr()

    on_gpu, backend = device.type == "cuda", backends.current(device)
    if not on_gpu:
        threads.make_way()
    with backends.selected(device):
        backends.KERNELS[backend].run(
            op,
            _IS_DOUBLE[dtype],
            [variants.chosen(backend, op, bool(grads), like, item) for item in sizes],
            values,
            grads,
            workspace[0].data_ptr(),
            block,
            allocate,
            threads.count(),
            device.index if on_gpu else 0,
            torch.cuda.current_stream(device).cuda_stream if on_gpu else 0,
            CHUNK_BYTES,
        )
