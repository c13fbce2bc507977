"""What our step is made of: torch's operators, our kernels, and the time in those."""

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from dcgp_cuda import backends
from dcgp_cuda.torch_internals import TorchDispatchMode, run_opened

from .cases import Suite
from .measure import Record
from .steps import our_step, stepping
from .timing import seconds_of

_STEPS = 15


class Counted(TorchDispatchMode):
    """Torch's operators by name, views aside. Those that only allocate are counted apart."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[str] = Counter()
        self.allocations = 0

    def allocated(self, tensor: torch.Tensor) -> None:
        self.allocations += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "dcgp_cuda":  # what torch does inside our operators counts too
            return run_opened(self, func, args)
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if "empty" in name:
            self.allocated(result)
        elif func.namespace == "aten" and not func.is_view and name != "_unsafe_view":
            self.operators[name] += 1
        return result


@contextlib.contextmanager
def around_kernels(backend: str, wrapper: Callable[..., None]) -> Iterator[None]:
    """Each native call becomes `wrapper(run, operator, is_double, sizes, values, grads, …)`."""
    real = backends.KERNELS[backend]

    class Wrapped:
        def __getattr__(self, name: str) -> object:
            return getattr(real, name)

        def run(self, *arguments: object) -> None:
            wrapper(real.run, *arguments)

    with mock.patch.dict(backends.KERNELS, {backend: Wrapped()}):
        yield


def anatomy(suite: Suite, device: torch.device) -> Iterator[Record]:
    """On a CPU only. For a GPU, `bench.launches` counts the nodes of a step's graph."""
    inside: list[float] = []

    def clocked(run: Callable[..., None], *arguments: object) -> None:
        began = time.perf_counter()
        run(*arguments)
        inside.append(time.perf_counter() - began)

    for case in suite.main_recipes * (device.type == "cpu"):
        case, fractions = case.changed(batch_size=suite.batches[0]), []
        with around_kernels(backends.current(device), clocked):
            run = stepping(step := our_step(case, case.classifier())).run
            for _ in range(_STEPS):
                inside.clear()
                whole = seconds_of(run, device)
                fractions.append(sum(inside) / whole)
        calls = len(inside)
        with Counted() as counted:
            step.prepare(0)
            step()
        yield case.record() | {
            "torch_operators": counted.operators.total(),
            "allocations": counted.allocations,
            "native_calls": calls,
            "native_share": round(statistics.median(fractions), 4),
        }
