"""Training and prediction on a machine whose cores are free, and on one whose cores are not.

    python -m bench.speed.busy [--rounds 5] [--seconds 1] [--source FOLDER]

It times the default MNIST model at batch 64 on generated images, and keeps to two cores. It uses
only public names, so `--source` can be the built folder of another version.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

SPAWN = multiprocessing.get_context("spawn")
TRAINING_IMAGES, PREDICTED_IMAGES, BATCH, CLASSES = 60_000, 256, 64, 10
CHECKED_STEPS = 40
SETTLING_SECONDS = 0.1  # for idle threads to fall asleep between two measurements


class Scene(NamedTuple):
    """What runs on the two cores."""

    name: str
    threads: int  # of each run
    runs: int = 1
    busy: bool = False  # whether a process spins beside it


ONE, TWO = Scene("Alone, one thread", 1), Scene("Alone, two threads", 2)
SCENES = ONE, TWO, Scene("Beside one busy process", 2, busy=True), Scene("Each of two runs", 2, 2)


def generated(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Make (count, 1, 28, 28) images and their labels. Each class is a pattern under noise."""
    patterns = np.random.default_rng(0).integers(0, 2, (CLASSES, 1, 7, 7), np.uint8) * 127
    labels = np.arange(count) % CLASSES
    noise = np.random.default_rng(seed).integers(0, 128, (count, 1, 28, 28), np.uint8)
    return patterns.repeat(4, 2).repeat(4, 3)[labels] + noise, labels


class Window:
    """Takes the place of a run's reporter, and holds the run still between measurements.

    A run reports between its bursts of steps, so each measurement is of whole bursts.
    """

    def __init__(self, line: Connection) -> None:
        self.line, self.seconds = line, 0.0
        self.began, self.first_step = time.perf_counter(), 0.0

    def note(self, text: str) -> None:
        """Ignore the run's description."""

    def progress(self, fraction: float, record: dict[str, float]) -> None:
        """Once the time is up, send the rate and wait for the next request."""
        if (passed := time.perf_counter() - self.began) >= self.seconds:
            self.line.send((record["step"] - self.first_step) * BATCH / passed)
            self.seconds = take_request(self.line)
            self.began, self.first_step = time.perf_counter(), record["step"]


def take_request(line: Connection) -> float:
    """Wait for a measurement, set its thread count, and give its length in seconds."""
    import torch

    threads, seconds = line.recv()
    torch.set_num_threads(threads)
    return seconds


def serve(task: str, source: str | None, line: Connection, folder: Path) -> None:
    """Do a task in a process of its own, whenever the line asks for a measurement."""
    sys.path[:0] = [source] if source else []
    warnings.simplefilter("ignore")
    import torch

    import dcgp_cuda

    def train(steps: int, out: Path | None, reporter: Window | None = None) -> Any:
        data, options = generated(TRAINING_IMAGES, 1), {"validation": 0, "precision": "float32"}
        settings = dcgp_cuda.Settings(steps=steps, batch_size=BATCH, **options)
        return dcgp_cuda.train(data, out, settings, device="cpu", reporter=reporter)

    torch.set_num_threads(2)
    images, labels = generated(PREDICTED_IMAGES, 2)
    if task == "check":
        model = train(CHECKED_STEPS, folder)
        on_two = model.predict(images).probs
        torch.set_num_threads(1)
        torch.testing.assert_close(model.predict(images).probs, on_two, rtol=0, atol=1e-4)
        accuracy = float((on_two.argmax(1).numpy() == labels).mean())
        assert accuracy > 0.9, f"training on two threads reached an accuracy of {accuracy:.1%}"
        line.send(f"{Path(dcgp_cuda.__file__).parent}, layers {model.architecture.layers}")
    elif task == "Training":
        train(10**6, None, Window(line))
    else:
        model = dcgp_cuda.load(folder, "cpu")
        expected = model.predict(images).probs.numpy()
        line.send(0.0)
        while seconds := take_request(line):
            began, done = time.perf_counter(), 0
            while (passed := time.perf_counter() - began) < seconds:
                probs = model.predict(images).probs
                done += len(images)
            np.testing.assert_allclose(probs.numpy(), expected, rtol=0, atol=1e-4)
            line.send(done / passed)


def spin(line: Connection) -> None:
    """Keep a core busy from one message to the next, again and again."""
    with suppress(EOFError):
        while True:
            line.send(line.recv())
            while not line.poll():
                sum(range(100_000))
            line.recv()


@contextmanager
def started(target: Any, **arguments: Any) -> Iterator[Connection]:
    """Run a function in a new process for a `with` block, and give the line to it."""
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=target, kwargs=arguments | {"line": theirs})
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def measure(scene: Scene, runs: list[Connection], spinner: Connection, seconds: float) -> float:
    """Give the images a second of the scene's run, or the mean of its two."""
    time.sleep(SETTLING_SECONDS)
    if scene.busy:
        spinner.send("start")
        spinner.recv()
    for line in runs[: scene.runs]:
        line.send((scene.threads, seconds))
    rates = [line.recv() for line in runs[: scene.runs]]
    if scene.busy:
        spinner.send("stop")
    return statistics.mean(rates)


def with_range(values: list[float], form: str) -> str:
    """Write the median, and the least and greatest in brackets."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report(task: str, rates: dict[Scene, list[float]]) -> None:
    """Print a table, in which each ratio is taken within a round."""
    ratios = {s: [a / b for a, b in zip(rates[s], rates[ONE], strict=True)] for s in SCENES}
    print(f"\n| {task} | Images a second | Against one thread alone |\n|---|---|---|")
    for scene in SCENES:
        rate, ratio = with_range(rates[scene], ",.0f"), with_range(ratios[scene], ".2f")
        print(f"| {scene.name} | {rate} | {ratio} |")
    # Amdahl's law: n threads take s + (1 - s) / n of one thread's time.
    serial = [min(max(2 / gain - 1, 0), 1) for gain in ratios[TWO]]
    gains = [1 / (s + (1 - s) / 16) for s in serial]
    print(f"\nSerial fraction: {with_range(serial, '.0%')}.", end=" ")
    print(f"By Amdahl's law, 16 cores gain {with_range(gains, '.1f')} times.", flush=True)


def main() -> None:
    """Check the results, and then time each task in all scenes in turn."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5, help="how often each scene is timed")
    parser.add_argument("--seconds", type=float, default=1.0, help="the least for one timing")
    parser.add_argument("--source", help="a folder with another built version of the package")
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    with tempfile.TemporaryDirectory() as folder, started(spin) as spinner:
        shared = {"source": options.source, "folder": Path(folder) / "run"}
        with started(serve, task="check", **shared) as line:
            print(f"{line.recv()}. Figures are medians of {options.rounds} rounds, with the range.")
        for task in "Training", "Prediction":
            rates: dict[Scene, list[float]] = {scene: [] for scene in SCENES}
            with ExitStack() as stack:
                runs = []
                for _ in range(2):
                    runs.append(stack.enter_context(started(serve, task=task, **shared)))
                    runs[-1].recv()  # it is ready
                    measure(TWO, runs[-1:], spinner, options.seconds / 2)  # and warm
                for turn in range(options.rounds):
                    for scene in SCENES[:: -1 if turn % 2 else 1]:
                        rates[scene].append(measure(scene, runs, spinner, options.seconds))
            report(task, rates)


if __name__ == "__main__":
    main()
