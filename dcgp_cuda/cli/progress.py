"""How long work is shown."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE = 3.0  # seconds of silence


@contextmanager
def when_slow(doing: str) -> Iterator[Callable[[float], None]]:
    """Gives a callback for the share that is done, which slow work shows on standard error."""
    shown, ended = [f"{doing}…"], threading.Event()

    def note(share: float) -> None:
        shown[0] = f"{doing}: {share:.0%}"

    def tell() -> None:
        waited = 0.0
        while not ended.wait(pause := max(_PATIENCE, waited / 10)):  # few lines, however long
            print(shown[0], file=sys.stderr, flush=True)
            waited += pause

    teller = threading.Thread(target=tell, daemon=True)
    teller.start()
    try:
        yield note
    finally:
        ended.set()
        teller.join()
