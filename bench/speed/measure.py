"""Checking, timing and weighing. Nothing is timed until its results have been checked."""

import math
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dcgp_cuda import backends
from dcgp_cuda.errors import NotReplayable
from dcgp_cuda.training import cuda_graph

from .baselines import FORMS

os.environ.setdefault("KINETO_LOG_LEVEL", "99")  # or the profiler announces each start and stop

TOLERANCE = 0.01  # of a tensor's norm. The baselines' float32 gradients need much of it.
MAX_POOL_TOLERANCE = 0.05  # where rounding decides a maximum, its gradient goes elsewhere
ROUNDS = 3, 15  # the least and the most
_SECONDS, _SAMPLE_SECONDS = 2.0, 0.05
_BEHIND = 1.25  # times the fastest baseline
ROUNDED = "fused bfloat16"  # not the same maths, so it is held only to these, and roughly
_ROUNDED_KEYS, _ROUNDED_TOLERANCE = ("elbo", "gradient of output.q_mu"), 0.1
OURS = "fused", "1", "2"  # how the names of our contenders begin
Record = dict[str, Any]
T = TypeVar("T")


class Contender(NamedTuple):
    run: Callable[[], object]
    outcome: Callable[[], dict[str, Tensor]]  # runs once, from a known state, for the check
    graphed: Callable[[], "Contender"] | None = None  # captures the same work as a CUDA graph
    weighed: Callable[[], object] | None = None  # in place of `run`, if that holds memory already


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


def require_agreement(
    name: str, actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float = TOLERANCE
) -> None:
    for key, truth in expected.items():
        error = (actual[key].to(truth) - truth).norm() / truth.norm().clamp_min(1e-30)
        if not error <= tolerance:
            raise AssertionError(f"{name} is wrong: its {key} is off by {error:.2g} of the norm")


def baselines_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith(OURS)]


def interleaved(runs: dict[str, Callable[[], object]], device: torch.device) -> dict[str, Record]:
    """Each run's median time, with the least and the most, over rounds that take them in turn.

    To save time, a slow baseline drops out once it is well behind another.
    """
    samples: dict[str, list[float]] = {name: [] for name in runs}
    repeats, began = dict.fromkeys(runs, 1), time.perf_counter()
    for finished in range(ROUNDS[1]):
        if finished >= ROUNDS[0] and time.perf_counter() - began > _SECONDS:
            break
        for name, run in runs.items():
            samples[name].append(seconds_of(run, device, repeats[name]))
            repeats[name] = max(1, int(_SAMPLE_SECONDS / samples[name][-1]))
        best = {name: min(samples[name]) for name in baselines_among(runs)}
        # One round is too little to go by, unless it is a long one.
        limit = max(0 if finished else 0.5, _BEHIND * min(best.values(), default=0))
        runs = {name: run for name, run in runs.items() if best.get(name, 0) <= limit}
    summaries = {"ms": statistics.median, "least_ms": min, "most_ms": max}
    return {
        name: {key: round(1e3 * summary(times), 4) for key, summary in summaries.items()}
        for name, times in samples.items()
    }


def fastest_baseline(results: dict[str, Record]) -> str | None:
    return min(baselines_among(results), key=lambda name: results[name]["ms"], default=None)


def race(
    contenders: dict[str, Contender],
    device: torch.device,
    compiled: Callable[[str], Contender] | None = None,
    tolerance: float = TOLERANCE,
) -> dict[str, Record]:
    """Check all against the first, time them, and weigh ours and the fastest baseline.

    `compiled(form)` joins for the quickest form. On a GPU each also runs as a graph, if it can.
    """
    expected: dict[str, Tensor] = {}
    peaks, first_seconds = {}, {}

    def check(name: str) -> None:
        began, actual = time.perf_counter(), contenders[name].outcome()
        first_seconds[name] = time.perf_counter() - began
        expected.update(expected or actual)
        if name.startswith(ROUNDED):
            require_agreement(
                name, actual, {key: expected[key] for key in _ROUNDED_KEYS}, _ROUNDED_TOLERANCE
            )
        else:
            require_agreement(name, actual, expected, tolerance)

    def rough_seconds(name: str) -> float:
        if first_seconds[name] > 1 and device.type == "cpu":
            return first_seconds[name]
        return min(seconds_of(contenders[name].run, device) for _ in range(2))

    for name in contenders:
        check(name)
    if compiled:
        form = min(contenders.keys() & FORMS, key=rough_seconds)
        contenders = contenders | {"compiled": compiled(form)}
        check("compiled")
        contenders["compiled"].run()
    for name, eager in contenders.items():
        if device.type != "cuda" or not eager.graphed:
            continue
        try:  # a replay allocates nothing: the capture does
            graphed, peaks[f"{name} graph"] = peak_bytes(eager.graphed, device)
        except NotReplayable as reason:
            print(f"No graph for {name}, because {reason}", flush=True)
            continue
        contenders = contenders | {f"{name} graph": graphed}
        check(f"{name} graph")
    first = {name: first_seconds[name] for name in contenders.keys() & FORMS}
    limit = max(2, 1.5 * min(first.values(), default=0)) if device.type == "cpu" else math.inf
    runs = {name: each.run for name, each in contenders.items() if first.get(name, 0) <= limit}
    results = interleaved(runs, device)
    for name in results.keys() & {"fused", "fused graph", fastest_baseline(results)}:
        weighed = contenders[name].weighed or contenders[name].run
        peak = peaks[name] if name in peaks else peak_bytes(weighed, device)[1]
        results[name]["mb"] = round(peak / 1e6, 4)
    return results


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
