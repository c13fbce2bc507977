"""Lets a run stop between its steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import TrainingError


class Interrupted(TrainingError):
    def __init__(self, number: int, step: int) -> None:
        name = signal.Signals(number).name
        super().__init__(f"stopped by {name} and saved at step {step}; --resume continues the run")
        self.number = number


@contextmanager
def deferred_signals(wanted: bool) -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that a run stops between steps."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if wanted and in_main else ()
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
