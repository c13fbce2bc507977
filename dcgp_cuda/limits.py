"""The stated limits, and the checks that refuse a job before it takes memory."""

import math
import os

import torch

from .errors import InputError

MOST_INDUCING = 4096
MOST_PARAMETERS = 500_000_000
MOST_SIDE = 1024  # of the images that a model takes
MOST_BYTES = 16 << 30  # in one array of a file
MOST_PICTURE_BYTES = 1 << 30
MOST_PICTURE_PIXELS = 160_000_000
MOST_EXACT_ROWS = 10_000
MOST_JOINT_ROWS = 5_000  # in one joint draw


def require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; found {value!r}")


def require_range(name: str, value: float, least: float, most: float = math.inf) -> None:
    if not least <= value <= most or value == math.inf:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be {bounds}; found {value}")


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_memory(needs: dict[str, int], device: torch.device) -> None:
    """`needs` has the bytes for each part of a job, under the advice that would shrink it."""
    total, there = sum(needs.values()), memory_of(device)
    if total > there:
        raise InputError(
            f"this needs at least {total / 2**30:,.1f} GiB, and {device} has "
            f"{there / 2**30:,.1f} GiB. {max(needs, key=needs.__getitem__)}"
        )
