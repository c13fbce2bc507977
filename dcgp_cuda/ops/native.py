"""The only place where a tensor becomes a pointer."""

import torch
from torch import Tensor

from .. import backends
from . import variants
from .operators import OPERATORS, Sizes

Calls = list[dict[str, Tensor]]
Addresses = list[dict[str, int]]

CHUNK_BYTES = 512 << 20  # the most that passes between a CUDA operator's kernels at a time
_IS_DOUBLE = {torch.float32: False, torch.float64: True}


def _address(name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device) -> int:
    if tensor.dtype != dtype or tensor.device != device or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous {dtype} tensor on {device}; "
            f"found {tensor.dtype} on {tensor.device} with strides {tensor.stride()}"
        )
    return tensor.data_ptr()


def _scratch(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def saved(op: str, sizes: list[Sizes], like: Tensor) -> int:
    """How many values the current back end passes from an operator's forward to its backward."""
    return backends.KERNELS[backends.current(like.device)].saved(op, _IS_DOUBLE[like.dtype], sizes)


def addresses(op: str, like: Tensor, calls: Calls) -> Addresses:
    dtype, device, declared = like.dtype, like.device, OPERATORS[op].dtypes
    return [
        {name: _address(name, t, declared.get(name, dtype), device) for name, t in call.items()}
        for call in calls
    ]


def run(op: str, like: Tensor, sizes: list[Sizes], values: Calls, grads: Calls) -> None:
    """Run calls of an operator: the forward pass or, given gradients, the backward pass."""
    launch(op, like, sizes, addresses(op, like, values), addresses(op, like, grads))


def launch(op: str, like: Tensor, sizes: list[Sizes], values: Addresses, grads: Addresses) -> None:
    dtype, device = like.dtype, like.device
    workspace: list[Tensor] = []

    def allocate(size: int) -> int:
        workspace.append(_scratch(size, device))
        return _address("workspace", workspace[-1], torch.uint8, device)

    on_gpu, backend = device.type == "cuda", backends.current(device)
    with backends.selected(device):
        backends.KERNELS[backend].run(
            op,
            _IS_DOUBLE[dtype],
            [variants.chosen(backend, op, bool(grads), like, call) for call in sizes],
            values,
            grads,
            allocate,
            torch.get_num_threads(),
            device.index if on_gpu else 0,
            torch.cuda.current_stream(device).cuda_stream if on_gpu else 0,
            CHUNK_BYTES,
        )
