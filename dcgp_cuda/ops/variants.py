"""The choices in the CUDA tile kernels that only timing can settle. csrc/params.h describes them.

winners.json has those that were timed, as {card: {key: variant}}. Any other call is left to the
rules in the launch code.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from .operators import Fields, Sizes

TUNED = "rbf", "sum", "conditional", "layer", "head"  # the operators that run on those kernels
VARIANTS: list[Sizes] = [
    {},
    *({"tile": tile, "warp_tile": 16} for tile in (16, 32, 64)),
    *({"tile": tile, "warp_tile": 32} for tile in (32, 64)),
    {"stages": 4},
    {"stages": 4, "tile": 64, "warp_tile": 32},
    {"fetches": 1},
    *({"splits": blocks} for blocks in (528, 1056)),  # these change only a backward pass
]
TABLE = Path(__file__).with_name("winners.json")
WINNERS: dict[str, dict[str, Sizes]] = json.loads(TABLE.read_text())
_forced: list[Sizes] = []


def key(backend: str, op: str, backward: bool, is_double: bool, sizes: Fields) -> str:
    """Return the text under which winners.json lists a call."""
    kind = f"{'backward' if backward else 'forward'} float{64 if is_double else 32}"
    return " ".join([backend, op, kind, *(f"{k}={n}" for k, n in sorted(sizes.items()) if n)])


@contextmanager
def forced(variant: Sizes) -> Iterator[None]:
    """Run every call as this variant, in all threads."""
    _forced.append(variant)
    try:
        yield
    finally:
        _forced.pop()


def chosen(backend: str, op: str, backward: bool, like: torch.Tensor, sizes: Fields) -> Fields:
    """Return a call's sizes, together with those of the variant that it is to run as."""
    if _forced:
        return {**sizes, **_forced[-1]}
    if not like.is_cuda or op not in TUNED:
        return sizes
    winners = WINNERS.get(torch.cuda.get_device_name(like.device), {})
    variant = winners.get(key(backend, op, backward, like.dtype == torch.float64, sizes), {})
    return {**sizes, **variant}
