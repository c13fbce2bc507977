"""How long work is shown."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE = 3.0  # seconds of silence


@contextmanager
def when_slow(doing: str) -> Iterator[Callable[[float], None]]:
    """Give a callback for the fraction that is done, which slow work shows on standard error."""
    shown, ended = [f"{doing}…"], threading.Event()

    def note(fraction: float) -> None:
        shown[0] = f"{doing}: {fraction:.0%}"

    def tick() -> None:
        waited = 0.0
        while not ended.wait(pause := max(_PATIENCE, waited / 10)):  # few lines, however long
            print(shown[0], file=sys.stderr, flush=True)
            waited += pause

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield note
    finally:
        ended.set()
        ticker.join()
