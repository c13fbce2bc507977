"""A race between contenders for the same work. None is timed until its results have been checked.

A contender's name says what it is: "fused" is ours, and "compiled conv2d in TF32 graph" is a
baseline of the form "conv2d", compiled, in the precision "TF32", and replayed as a CUDA graph.
"""

import os
import platform
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dcgp_cuda import backends
from dcgp_cuda.errors import NotReplayable
from dcgp_cuda.training import cuda_graph

from .baselines import FORMS
from .timing import Times, rounds, seconds_of, turn_of

os.environ.setdefault("KINETO_LOG_LEVEL", "99")  # or the profiler announces each start and stop

TOLERANCE = 0.01  # of a tensor's norm. The baselines' float32 gradients need much of it.
MAX_POOL_TOLERANCE = 0.05  # where rounding decides a maximum, its gradient goes elsewhere
# Mixed precision is not the same maths, so one step of it is held only to these, and roughly.
_MIXED_KEYS, _MIXED_TOLERANCE = ("elbo", "gradient of output.q_mu"), 0.1
_BEHIND, _NEAR_TIE, _LONG_SECONDS = 1.25, 1.15, 0.5
OURS, PEAK, ONNX = "fused", "peak", "ONNX"  # how the names begin that are not a baseline's
Record = dict[str, Any]
T = TypeVar("T")


class Contender(NamedTuple):
    """One way to do a piece of work."""

    run: Callable[[], object]
    outcome: Callable[[], dict[str, Tensor]]  # runs once, from a known state, for the check
    graphed: Callable[[], "Contender"] | None = None  # captures the same work as a CUDA graph
    weighed: Callable[[], object] | None = None  # in place of `run`, if that holds memory already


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


def is_mixed(name: str) -> bool:
    """Tell whether a contender takes some of its products in less than float32."""
    return " in " in name


def _side(names: Iterable[str], ours: bool, mixed: bool) -> list[str]:
    """Pick our contenders or the baselines: those in float32 and, if `mixed`, the others too."""
    names = [name for name in names if mixed or not is_mixed(name)]
    if ours:
        return [name for name in names if name.startswith(OURS)]
    return [name for name in names if not name.startswith((OURS, PEAK, ONNX))]


def fastest(results: dict[str, Record], ours: bool, mixed: bool = False) -> str | None:
    """Name the fastest of ours or of the baselines, in float32 or in any precision."""
    names = _side(results, ours, mixed)
    return min(names, key=lambda name: geometric_mean(results[name]["seconds"]), default=None)


def _beaten(times: Times) -> list[str]:
    """Name the baselines that are a quarter behind one of like precision.

    One round is too little to go by, unless it is a long one.
    """
    best = {name: min(seconds) for name, seconds in times.items()}
    return [
        name
        for name in _side(best, ours=False, mixed=True)
        if (len(times[name]) > 1 or best[name] > _LONG_SECONDS)
        and best[name] > _BEHIND * min(best[rival] for rival in _side(best, False, is_mixed(name)))
    ]


def interleaved(runs: dict[str, Callable[[], object]], device: torch.device) -> dict[str, Record]:
    """Time runs that have been checked. The first is the one that the others are compared with."""
    times = rounds({name: turn_of(run, device) for name, run in runs.items()}, _beaten)
    return {name: {"seconds": seconds} for name, seconds in times.items()}


class _Checked:
    """The contenders that give the same results as the first."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.contenders: dict[str, Contender] = {}
        self.expected: dict[str, Tensor] = {}

    def add(self, name: str, contender: Contender) -> None:
        """A wrong contender stops the run, unless it is a baseline in mixed precision."""
        actual = contender.outcome()
        self.expected = expected = self.expected or actual
        if is_mixed(name):
            expected = {key: expected[key] for key in _MIXED_KEYS}
        try:
            tolerance = _MIXED_TOLERANCE if is_mixed(name) else self.tolerance
            require_agreement(name, actual, expected, tolerance)
        except AssertionError as error:
            if name.startswith(OURS) or not is_mixed(name):
                raise
            print(f"Skipped a baseline: {error}", flush=True)
        else:
            self.contenders[name] = contender


def _to_compile(contenders: dict[str, Contender], device: torch.device) -> list[str]:
    """Name the quickest form in float32 and, if there is any, the quickest in mixed precision.

    A near tie goes to the last of FORMS, so that chance does not make the next run compile anew.
    """

    def rough_seconds(name: str) -> float:
        seconds = [seconds_of(contenders[name].run, device)]
        while len(seconds) < 3 and sum(seconds) < 2 * _LONG_SECONDS:
            seconds.append(seconds_of(contenders[name].run, device))
        return min(seconds) / (_NEAR_TIE if name.startswith(FORMS[-1]) else 1)

    forms = [name for name in contenders if name.startswith((*FORMS, "unfused"))]
    kinds = ([name for name in forms if is_mixed(name) == mixed] for mixed in (False, True))
    return [min(names, key=rough_seconds) for names in kinds if names]


def race(
    contenders: dict[str, Contender],
    device: torch.device,
    compiled: Callable[[str], Contender] | None = None,
    tolerance: float = TOLERANCE,
    beside: dict[str, Callable[[], object]] | None = None,
) -> dict[str, Record]:
    """Check all contenders against the first, time them, and weigh ours and the fastest baselines.

    On a GPU each also runs as a graph, if it can.

    Args:
        contenders: By their names.
        device: Where they work.
        compiled: Makes the compiled form of the named baseline.
        tolerance: How far a result in float32 may be from the first's, as a fraction of its norm.
        beside: Other work to time in the same rounds.

    Returns:
        By name, the `seconds` in each round and, for those that were weighed, the peak `mb`.
    """
    checked, peaks = _Checked(tolerance), {}
    for name, contender in contenders.items():
        checked.add(name, contender)
    for name in _to_compile(checked.contenders, device) if compiled else ():
        checked.add(f"compiled {name}", contender := compiled(name))
        contender.run()  # with noise of its own, which may compile once more
    for name, eager in [*checked.contenders.items()]:
        if device.type != "cuda" or not eager.graphed:
            continue
        try:  # a replay allocates nothing: the capture does
            graphed, peaks[f"{name} graph"] = peak_bytes(eager.graphed, device)
        except NotReplayable as reason:
            print(f"No graph for {name}, because {reason}", flush=True)
        else:
            checked.add(f"{name} graph", graphed)
    runs = {name: each.run for name, each in checked.contenders.items()}
    results = interleaved(runs | (beside or {}), device)
    rivals = {fastest(results, ours=False, mixed=mixed) for mixed in (True, False)}
    for name in {*_side(results, ours=True, mixed=True), *rivals} - {None}:
        weighed = checked.contenders[name].weighed or checked.contenders[name].run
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
