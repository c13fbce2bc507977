"""The `dcgp` command. Nothing slow may be imported before `main` has taken charge of Ctrl-C."""

import atexit
import gc
import os
import signal
import sys

_INTERRUPTED = 128 + signal.SIGINT


def main() -> None:
    """Run the `dcgp` command."""
    # Raised inside torch's import, KeyboardInterrupt can be swallowed, or abort the process.
    if (before := signal.getsignal(signal.SIGINT)) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    try:
        # What is imported lives to the end, and looking for garbage in it takes a third of a start.
        gc.disable()
        from .app import run

        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)
        signal.signal(signal.SIGINT, before)
        run()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
