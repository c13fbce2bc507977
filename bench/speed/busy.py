"""Training and prediction on two cores that are free, and on two that are not.

Each run is a process of its own, which works through `train` and `predict` as a user's would.
"""

import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from dcgp_cuda import load, train
from dcgp_cuda.training.reporting import Reporter

from . import timing
from .cases import Case, Suite, digits, trained
from .measure import Record, require_agreement

_SPAWN = multiprocessing.get_context("spawn")
_TURNS = 5  # times as long as the usual, as the system shares out the cores in slices
_SETTLING_SECONDS = 0.1  # for the kernels' threads to stop standing back
_PREDICTED = 256  # images in a call


class Scene(NamedTuple):
    """What runs on the two cores."""

    threads: int  # of each run
    runs: int = 1
    busy: bool = False  # whether a process spins beside it


SCENES = {
    "Alone, one thread": Scene(1),
    "Alone, two threads": Scene(2),
    "Two threads, beside one busy process": Scene(2, busy=True),
    "Each of two runs of two threads": Scene(2, runs=2),
}


class _Stopwatch:
    """Times a run whenever the line asks for it, and holds the run still in between."""

    def __init__(self, line: Connection) -> None:
        self.line, self.seconds, self.began, self.first = line, 0.0, 0.0, 0

    def note(self, images: int) -> None:
        """Take the images done so far. Once the time is up, send the seconds for each, and wait."""
        if (passed := time.perf_counter() - self.began) >= self.seconds:
            self.line.send(passed / (images - self.first))
            threads, self.seconds = self.line.recv()
            torch.set_num_threads(threads)
            self.began, self.first = time.perf_counter(), images


def _train(case: Case, model: Path, watch: _Stopwatch) -> None:
    """A run reports between its bursts of steps, and stops with an error if its loss is NaN."""
    batch = case.settings.batch_size
    reporter = Reporter(progress=lambda _, record: watch.note(record["step"] * batch))
    settings = case.settings.updated(steps=10**6, validation=0)
    train(digits(case.image, 64 * batch), settings=settings, device="cpu", reporter=reporter)


def _predict(case: Case, model: Path, watch: _Stopwatch) -> None:
    classifier, images = load(model, "cpu"), digits(case.image, _PREDICTED, seed=1).images
    expected, done = {"probabilities": classifier.predict(images).probs}, 0
    while True:
        require_agreement("predict", {"probabilities": classifier.predict(images).probs}, expected)
        watch.note(done := done + len(images))


def _work(task: Callable[..., None], case: Case, model: Path, line: Connection) -> None:
    task(case, model, _Stopwatch(line))


def _spin(line: Connection) -> None:
    """Keep a core busy from one message to the next, again and again."""
    with suppress(EOFError):
        while True:
            line.send(line.recv())
            while not line.poll():
                sum(range(100_000))
            line.recv()


@contextmanager
def _started(target: Callable[..., None], *arguments: object) -> Iterator[Connection]:
    """Run a function in a new process on two cores for a `with` block, and give the line to it."""
    ours, theirs = _SPAWN.Pipe()
    process = _SPAWN.Process(target=target, args=(*arguments, theirs))
    process.start()
    theirs.close()
    try:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(process.pid, sorted(os.sched_getaffinity(0))[:2])
        yield ours
    finally:
        process.kill()
        process.join()


def _turn(scene: Scene, runs: list[Connection], spinner: Connection) -> float:
    """Give the seconds that the scene's run takes for an image, or the mean of its two."""
    time.sleep(_SETTLING_SECONDS)
    if scene.busy:
        spinner.send("start")
        spinner.recv()
    for line in runs[: scene.runs]:
        line.send((scene.threads, _TURNS * timing.TURN_SECONDS))
    seconds = [line.recv() for line in runs[: scene.runs]]
    if scene.busy:
        spinner.send("stop")
    return statistics.mean(seconds)


def busy(suite: Suite, device: torch.device) -> Iterator[Record]:
    """The first recipe in each of SCENES. On a CPU only."""
    if device.type != "cpu":
        return
    case = suite.recipes[0].changed(batch_size=suite.batches[0])
    with TemporaryDirectory() as folder, _started(_spin) as spinner:
        trained(suite.recipes[0]).save(model := Path(folder, "model.safetensors"))
        for name, task in {"Training": _train, "Prediction": _predict}.items():
            with ExitStack() as stack:
                runs = [stack.enter_context(_started(_work, task, case, model)) for _ in range(2)]
                for line in runs:
                    line.recv()  # it is ready
                _turn(Scene(2, runs=2), runs, spinner)  # and warm
                turns = {
                    key: functools.partial(_turn, SCENES[key], runs, spinner) for key in SCENES
                }
                times = timing.rounds(turns)
            yield {"name": name, "times": times}
