"""The CPU's threads: how many the kernels use, and what keeps torch's own out of their way.

Torch runs its operators with OpenMP, where each ends only once every thread has had a core, and
idle threads spin for milliseconds. On a busy machine, a few small operators then take longer than
all of a step's kernels.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# Compiled modules that link an OpenMP runtime. Each may have its own copy.
_TORCH, _SKLEARN = "torch._C", "sklearn.utils._openmp_helpers"
_SOFT_PAUSE = 1  # omp_pause_soft: a runtime ends its threads, and keeps its settings


class _Reserved(threading.local):
    """The thread count that `for_kernels` has taken from torch in this thread."""

    count = 1


_reserved = _Reserved()


@functools.cache
def _function_in(path: str, name: str) -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(path), name, None)


def _linked_function(module: str, name: str) -> Callable[[int], int] | None:
    """Find a C function in a compiled module that has been imported, or in a library it links."""
    path = getattr(sys.modules.get(module), "__file__", None)
    return _function_in(path, name) if path else None


def count() -> int:
    """Give the number of threads that the kernels use when this thread calls them."""
    of_torch = torch.get_num_threads()
    return of_torch if of_torch > 1 else _reserved.count


@contextmanager
def for_kernels(device: torch.device | str = "cpu") -> Iterator[None]:
    """Within a `with` block, leave the cores to the kernels, and run torch's operators on one.

    Training and prediction do this themselves. It also suits a loop of your own, if the kernels do
    most of its work. Unlike `torch.set_num_threads`, it has no effect on other Python threads.

    Args:
        device: Where the work is. For a GPU, nothing changes.
    """
    applies = torch.device(device).type == "cpu" and not torch.compiler.is_compiling()
    set_openmp = _linked_function(_TORCH, "omp_set_num_threads") if applies else None
    if not set_openmp or (before := torch.get_num_threads()) == 1:
        yield
        return
    set_mkl = _linked_function(_TORCH, "MKL_Set_Num_Threads_Local") or (lambda count: 0)
    reserved, of_mkl = _reserved.count, set_mkl(1)
    try:
        _reserved.count = before
        set_openmp(1)
        yield
    finally:
        _reserved.count = reserved
        if torch.get_num_threads() == 1:  # or else the block has chosen another count
            set_openmp(before)
            set_mkl(of_mkl)


def _end_openmp_threads() -> None:
    """GCC's OpenMP would wait for them for ever in a fork's child. They restart when needed."""
    for module in _TORCH, _SKLEARN:
        if pause := _linked_function(module, "omp_pause_resource_all"):
            pause(_SOFT_PAUSE)


os.register_at_fork(before=_end_openmp_threads, after_in_child=lambda: vars(_reserved).clear())
