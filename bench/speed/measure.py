"""Checking, timing and weighing. Nothing is timed until its results have been checked."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from dcgp_cuda import backends
from dcgp_cuda.training import cuda_graph

from .cases import Suite

os.environ.setdefault("KINETO_LOG_LEVEL", "99")  # or the profiler announces each start and stop

TOLERANCE = 0.01  # of a tensor's norm. The baselines' float32 gradients need much of it.
ROUNDS = 3, 15  # the least and the most
_SECONDS, _SAMPLE_SECONDS = 0.6, 0.02
BASELINES = "reference", "unfold", "conv2d", "compiled"
Record = dict[str, Any]
T = TypeVar("T")


class Contender(NamedTuple):
    run: Callable[[], object]
    outcome: Callable[[], dict[str, Tensor]]  # runs once, from a known state, for the check
    graphed: Callable[[], "Contender"] | None = None  # captures the same work as a CUDA graph


def seconds_of(run: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    wait(device)
    began = time.perf_counter()
    for _ in range(repeats):
        run()
    wait(device)
    return (time.perf_counter() - began) / repeats


def peak_bytes(run: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """What `run` returns, and the most that it held from torch's allocator, as all scratch does."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before, result = torch.cuda.memory_allocated(device), run()
        return result, torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([0, *(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))])
    return result, int(held.cumsum(0).max())


def captured(work: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """`work` as a CUDA graph. Each replay writes its result into the same tensors."""
    latest: list[T] = []

    def keep() -> None:
        latest.clear()  # first, or two results would count as held at once
        latest.append(work())

    replay = cuda_graph.record(keep, device)
    return lambda: (replay(), latest[0])[1]


def require_agreement(name: str, found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for key, truth in expected.items():
        error = (found[key].to(truth) - truth).norm() / truth.norm().clamp_min(1e-30)
        if not error <= TOLERANCE:
            raise AssertionError(f"{name} is wrong: its {key} is off by {error:.2g} of the norm")


def interleaved(runs: dict[str, Callable[[], object]], device: torch.device) -> dict[str, Record]:
    """Each run's median time, with the least and the most, over rounds that take them in turn.

    To save time, a baseline that takes over half a second drops out once it is well behind another.
    """
    samples: dict[str, list[float]] = {name: [] for name in runs}
    repeats, began = dict.fromkeys(runs, 1), time.perf_counter()
    for finished in range(ROUNDS[1]):
        if finished >= ROUNDS[0] and time.perf_counter() - began > _SECONDS:
            break
        for name, run in runs.items():
            samples[name].append(seconds_of(run, device, repeats[name]))
            repeats[name] = max(1, int(_SAMPLE_SECONDS / samples[name][-1]))
        best = {name: min(samples[name]) for name in BASELINES if name in runs}
        limit = max(0.5, 1.15 * min(best.values(), default=0))
        runs = {name: run for name, run in runs.items() if best.get(name, 0) <= limit}
    summaries = {"ms": statistics.median, "least_ms": min, "most_ms": max}
    return {
        name: {key: round(1e3 * summary(times), 4) for key, summary in summaries.items()}
        for name, times in samples.items()
    }


def race(
    contenders: dict[str, Contender],
    device: torch.device,
    compiled: Callable[[str], Contender] | None = None,
) -> dict[str, Record]:
    """Check all against the first, then time them. `compiled(form)` joins for the faster form.

    On a GPU each also runs as a graph, if it can be captured.
    """
    expected: dict[str, Tensor] = {}
    peaks, first_seconds = {}, {}

    def check(name: str) -> None:
        began = time.perf_counter()
        found, peaks[name] = peak_bytes(contenders[name].outcome, device)
        first_seconds[name] = time.perf_counter() - began
        expected.update(expected or found)
        require_agreement(name, found, expected)

    def rough_seconds(name: str) -> float:
        if first_seconds[name] > 0.5 and device.type == "cpu":
            return first_seconds[name]
        return min(seconds_of(contenders[name].run, device) for _ in range(2))

    for name in contenders:
        check(name)
    if compiled:
        better = min({"unfold", "conv2d"} & contenders.keys(), key=rough_seconds)
        contenders = contenders | {"compiled": compiled(better)}
        contenders["compiled"].outcome()  # compiling takes memory of its own
        check("compiled")
    for name, eager in contenders.items():
        if device.type != "cuda" or not eager.graphed:
            continue
        try:
            graphed, held = peak_bytes(eager.graphed, device)
        except cuda_graph.NoGraph as reason:
            print(f"No graph for {name}, because {reason}", flush=True)
            continue
        contenders = contenders | {f"{name} graph": graphed}
        check(f"{name} graph")
        peaks[f"{name} graph"] = held  # a replay allocates nothing: the capture did
    times = interleaved({name: each.run for name, each in contenders.items()}, device)
    return {name: times[name] | {"mb": round(peaks[name] / 1e6, 4)} for name in times}


def matmul_rate(suite: Suite, device: torch.device) -> float:
    """The best float32 GFLOP/s of `mm` and of a 1×1 conv2d, which some CPUs run faster."""
    rates = []
    for side in suite.matrix_sides[device.type]:
        a, b = torch.randn(2 * side, side, device=device), torch.randn(side, side, device=device)
        image, filters = a.view(2, side // 32, 32, side).permute(0, 3, 1, 2), b[..., None, None]
        torch.testing.assert_close(
            functional.conv2d(image, filters).permute(0, 2, 3, 1).flatten(0, 2),
            a @ b.T,
            rtol=0,
            atol=0.01,
        )
        runs = {
            "mm": lambda a=a, b=b: a @ b.T,
            "conv2d": lambda x=image, w=filters: functional.conv2d(x, w),
        }
        rates += [
            4 * side**3 / found["least_ms"] / 1e6 for found in interleaved(runs, device).values()
        ]
    return max(rates)


def machine(device: torch.device) -> Record:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "device": backends.describe(device),
        "cpu": name[1] if name else platform.machine(),
        "cores": os.cpu_count(),
        "backend": backends.current(device),
        "torch": torch.__version__,
    }
