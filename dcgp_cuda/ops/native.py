"""The only place where a tensor becomes a pointer."""

import torch
from torch import Tensor

from .. import backends
from .operators import Sizes

CHUNK_BYTES = 16 << 20  # CUDA's workspace for a chunk of patches; it fits a large card's L2 cache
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


def saved(op: str, sizes: Sizes, like: Tensor) -> int:
    """How many values the current back end passes from an operator's forward to its backward."""
    return backends.KERNELS[backends.current(like.device)].saved(op, _IS_DOUBLE[like.dtype], sizes)


def run(op: str, sizes: Sizes, values: dict[str, Tensor], grads: dict[str, Tensor]) -> None:
    """Run an operator's forward pass or, given gradients, its backward pass."""
    first = next(iter(values.values()))
    dtype, device = first.dtype, first.device
    workspace: list[Tensor] = []

    def allocate(size: int) -> int:
        workspace.append(_scratch(size, device))
        return _address("workspace", workspace[-1], torch.uint8, device)

    on_gpu = device.type == "cuda"
    with backends.selected(device):
        backends.KERNELS[backends.current(device)].run(
            op,
            bool(grads),
            _IS_DOUBLE[dtype],
            sizes,
            {name: _address(name, tensor, dtype, device) for name, tensor in values.items()},
            {name: _address(name, tensor, dtype, device) for name, tensor in grads.items()},
            allocate,
            torch.get_num_threads(),
            device.index if on_gpu else 0,
            torch.cuda.current_stream(device).cuda_stream if on_gpu else 0,
            CHUNK_BYTES,
        )
