"""Runs a command until a deadline."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ROOT / "build" / "packages"  # for those that a node lacks
GRACE_SECONDS = 3  # between Ctrl-C, at which pytest lists its failures, and the end


class OutOfTime(Exception):
    pass


def words_of(command: str, folders: dict[str, Path]) -> list[str]:
    """`folders` has the paths for words that begin with their names."""
    words = []
    for word in shlex.split(command):
        first, slash, rest = word.partition("/")
        words.append(f"{({'python': sys.executable} | folders).get(first, first)}{slash}{rest}")
    return words


def succeeds(
    command: str,
    log: TextIO,
    deadline: float,
    folders: dict[str, Path],
    environment: dict[str, str],
) -> bool:
    """Its output goes to `log`."""
    words = words_of(command, folders)
    print(f"$ {command}", file=log, flush=True)
    if (seconds := deadline - GRACE_SECONDS - time.monotonic()) <= 0:
        raise OutOfTime
    # No lines are wrapped or held back, so that a command that is cut short can still be read.
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "COLUMNS": "500"} | environment
    paths = str(ROOT), str(PACKAGES), environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    try:
        process = subprocess.Popen(
            words, stdout=log, stderr=log, cwd=ROOT, env=environment, process_group=0
        )
    except OSError as error:
        print(error, file=log, flush=True)
        return False
    try:
        return process.wait(seconds) == 0
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        raise OutOfTime from None
    finally:
        with contextlib.suppress(ProcessLookupError):  # its compilers and workers too
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
