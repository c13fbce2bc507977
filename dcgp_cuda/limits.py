"""The stated limits, and the checks that refuse a job before it takes memory."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from .errors import InputError

MAX_INDUCING = 4096
MAX_PARAMETERS = 500_000_000
MAX_SIDE = 1024  # of the images that a model takes
MAX_SIGNAL_LENGTH = 16_384  # samples
MAX_BYTES = 16 << 30  # in one array of a file
MAX_PICTURE_BYTES = 1 << 30
MAX_PICTURE_PIXELS = 160_000_000
MAX_EXACT_ROWS = 10_000
MAX_JOINT_ROWS = 5_000  # in one joint sample

_PROCESS, _CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")


def require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    """Raise an `InputError` that names the setting, unless its value is one of the choices."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; found {value!r}")


def require_range(name: str, value: float, least: float, most: float = math.inf) -> None:
    """Raise an `InputError` that names the setting, unless its value is finite and in the range."""
    if not least <= value <= most or value == math.inf:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be {bounds}; found {value}")


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""


def _cgroup_limits() -> Iterator[int]:
    """Of a container or a scheduler's job: this process's group, and those above it, on Linux."""
    for controllers, group in re.findall(r"^\d+:(memory|):(.*)", _text(_PROCESS / "cgroup"), re.M):
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or 2
        inner = Path(group.lstrip("/"))
        for folder in inner, *inner.parents:
            if (limit := _text(_CGROUPS / controllers / folder / name).strip()).isdigit():
                yield int(limit)


def _rlimits() -> Iterator[int]:
    """These count address space, so what libraries and stacks have mapped is not for data."""
    if not psutil.LINUX:  # psutil gives these figures only there
        return
    process = psutil.Process()
    memory = process.memory_info()
    for kind, mapped in (psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            yield limit - max(0, mapped - (memory.rss - memory.shared))


def memory_of(device: torch.device) -> int:
    """Give a GPU's memory in bytes or, for the CPU, the most that this process may take."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return min([psutil.virtual_memory().total, *_cgroup_limits(), *_rlimits()])


def require_memory(needs: dict[str, int], device: torch.device) -> None:
    """Refuse a job that cannot fit, with the advice for its largest part.

    Args:
        needs: From a sentence of advice to the bytes of the part that it would shrink.
        device: Where the job is to run.
    """
    total, there = sum(needs.values()), memory_of(device)
    if total > there:
        raise InputError(
            f"this needs at least {total / 2**30:,.1f} GiB, and {device} has "
            f"{there / 2**30:,.1f} GiB. {max(needs, key=needs.__getitem__)}"
        )
