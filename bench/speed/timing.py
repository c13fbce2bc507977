"""The one way in which every figure is timed: in rounds, until its ratio is steady.

A round gives each contender one turn. Ratios are taken within a round, so that a drift in the
machine's speed cancels. There are at least `MIN_ROUNDS`, and then more until every ratio's spread
is within `STEADY`, or `MAX_SECONDS` have passed.
"""

import math
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple
from unittest import mock

import torch
from scipy import stats

MIN_ROUNDS, MAX_SECONDS = 5, 20.0
STEADY = 0.03
TURN_SECONDS = 0.1  # quicker work is repeated for about so long
PAUSE_SECONDS = 0.02  # before a turn, so that the threads of the one before stop spinning

Turn = Callable[[], float]  # does some work, and gives the seconds that it took
Times = dict[str, list[float]]  # each contender's seconds, round by round


class Ratio(NamedTuple):
    """The geometric mean of a ratio over the rounds, and how well that is known."""

    value: float
    spread: float  # half of its 95% confidence interval, as a fraction. Infinite after one round.


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """Compare two contenders over the rounds that both were in, by Student's t on logarithms."""
    logs = [math.log(a / b) for a, b in zip(numerators, denominators, strict=False)]
    error = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs) if len(logs) > 1 else math.inf
    return Ratio(math.exp(statistics.mean(logs)), math.expm1(error))


def seconds_of(run: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Time so many calls, and give the mean."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    wait(device)
    began = time.perf_counter()
    for _ in range(repeats):
        run()
    wait(device)
    return (time.perf_counter() - began) / repeats


def turn_of(run: Callable[[], object], device: torch.device) -> Turn:
    """Make the turn that repeats `run` for `TURN_SECONDS`, and gives the time of one call."""
    repeats = 0

    def turn() -> float:
        nonlocal repeats
        if not repeats:
            seconds = seconds_of(run, device)
            repeats = math.ceil(TURN_SECONDS / seconds) or 1
            if repeats == 1:
                return seconds
        return seconds_of(run, device, repeats)

    return turn


def rounds(
    turns: dict[str, Turn], beaten: Callable[[Times], Collection[str]] = lambda times: ()
) -> Times:
    """Take turns until the ratio of every contender to the first is steady.

    Args:
        turns: By the contenders' names. Every second round takes them in reverse.
        beaten: Names those that need not go on, given the times so far.
    """
    times: Times = {name: [] for name in turns}
    (first, *others), began = turns, time.perf_counter()
    while True:
        for name in [first, *others][:: -1 if len(times[first]) % 2 else 1]:
            time.sleep(PAUSE_SECONDS)
            times[name].append(float(f"{turns[name]():.5g}"))
        others = [name for name in others if name not in beaten(times)]
        steady = all(ratio(times[name], times[first]).spread <= STEADY for name in others)
        late = time.perf_counter() - began > MAX_SECONDS
        if len(times[first]) >= MIN_ROUNDS and (steady or late):
            return times


def one_round() -> AbstractContextManager[object]:
    """Within this, each contender runs once. That is for rehearsals, whose figures mean nothing."""
    return mock.patch.dict(globals(), MIN_ROUNDS=1, MAX_SECONDS=0, TURN_SECONDS=0, PAUSE_SECONDS=0)
