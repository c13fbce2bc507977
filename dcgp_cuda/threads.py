"""The CPU's threads: how many the kernels use, and what keeps torch's own out of their way.

Torch runs its operators with OpenMP, where each ends only once every thread has had a core, and
idle threads spin for milliseconds. On a busy machine, a few small operators then take longer than
all of a step's kernels.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

T = TypeVar("T")

_SOFT_PAUSE = 1  # omp_pause_soft: a runtime ends its threads, and keeps its settings


class _Reserved(threading.local):
    """The thread count that `for_kernels` has taken from torch in this thread."""

    count = 1


_reserved = _Reserved()


@functools.cache
def _torch_function(name: str) -> Callable[[int], int] | None:
    """Find a C function in torch's CPU library, or in one that it links."""
    libraries = Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*")
    return next((getattr(ctypes.CDLL(str(path)), name, None) for path in libraries), None)


def count() -> int:
    """Give the number of threads that the kernels use when this thread calls them."""
    of_torch = torch.get_num_threads()
    return of_torch if of_torch > 1 else _reserved.count


def make_way() -> None:
    """Rest torch's idle threads, which would otherwise spin on the cores that a kernel needs."""
    if torch.get_num_threads() > 1 and (pause := _torch_function("omp_pause_resource_all")):
        pause(_SOFT_PAUSE)


@contextmanager
def for_kernels(device: torch.device | str = "cpu") -> Iterator[None]:
    """Within a `with` block, leave the cores to the kernels, and run torch's operators on one.

    Training and prediction do this themselves. It also suits a loop of your own, if the kernels do
    most of its work. Unlike `torch.set_num_threads`, it has no effect on other Python threads.

    Args:
        device: Where the work is. For a GPU, nothing changes.
    """
    applies = torch.device(device).type == "cpu" and not torch.compiler.is_compiling()
    set_openmp = _torch_function("omp_set_num_threads") if applies else None
    if not set_openmp or (before := torch.get_num_threads()) == 1:
        yield
        return
    set_mkl = _torch_function("MKL_Set_Num_Threads_Local") or (lambda count: 0)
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


def side_by_side(work: Callable[[torch.Tensor], T], pieces: Sequence[torch.Tensor]) -> list[T]:
    """Do some work on each piece in a thread of its own, without gradients, and give the results.

    Each thread runs its kernels alone. Unlike `for_kernels`, this shares out torch's small
    operators between the kernels too.
    """

    def alone(piece: torch.Tensor) -> T:
        with torch.no_grad(), for_kernels():
            reserved, _reserved.count = _reserved.count, 1
            try:
                return work(piece)
            finally:
                _reserved.count = reserved

    with ThreadPoolExecutor(len(pieces)) as pool:
        others = pool.map(alone, pieces[1:])
        return [alone(pieces[0]), *others]


def _end_openmp_threads() -> None:
    """GCC's OpenMP would wait for them for ever in a fork's child. They restart when needed."""
    for runtime in ThreadpoolController().select(user_api="openmp").lib_controllers:
        if pause := getattr(runtime.dynlib, "omp_pause_resource_all", None):
            pause(_SOFT_PAUSE)


os.register_at_fork(before=_end_openmp_threads, after_in_child=lambda: vars(_reserved).clear())
