"""Measures the tasks beyond classes, and fills docs/tasks.md: python -m bench.tasks DATA [NAME ...]

DATA holds the folder mnist, and mnist1d/mnist1d.npz. Each run is timed, and its CNN then gets the
same processor time, as in bench.rivals.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from dcgp_cuda import Settings, data, plots
from dcgp_cuda.data import Images
from dcgp_cuda.runs.folder import RunFolder

from ..markdown import publish, table
from ..speed.measure import Record, machine
from . import experiments
from .report import DOCS

TRAINED = 10_000  # images
CPU = torch.device("cpu")


def turned(digits: Images, seed: int) -> Images:
    """Each is turned by up to 45° either way, which is its target."""
    angles = np.random.default_rng(seed).uniform(-45, 45, len(digits))
    images = [
        Image.fromarray(image[0]).rotate(angle, Image.Resampling.BILINEAR)
        for image, angle in zip(digits.images, angles, strict=True)
    ]
    return Images.of(np.array(images), angles)


def paired(digits: Images, seed: int) -> Images:
    """Each beside another. Its labels say which of the ten digits it shows."""
    other = np.random.default_rng(seed).permutation(len(digits))
    shown = np.eye(10, dtype=bool)[digits.labels]
    return Images.of(np.concatenate([digits.images, digits.images[other]], 3), shown | shown[other])


def _of_mnist(make: Callable[[Images, int], Images]) -> Callable[[Path], tuple[Images, Images]]:
    def parts(root: Path) -> tuple[Images, Images]:
        first = data.training_part(root / "mnist")[:TRAINED]
        return make(first, 0), make(data.test_part(root / "mnist"), 1)

    return parts


def _mnist_1d(root: Path) -> tuple[Images, Images]:
    path = root / "mnist1d" / "mnist1d.npz"
    return data.training_part(path), data.test_part(path)


class Trial(NamedTuple):
    parts: Callable[[Path], tuple[Images, Images]]
    minutes: float
    shown: tuple[str, ...]
    picture: str  # one of `dcgp plot`'s
    rival: str | None = None
    shift: int | None = None  # in place of the default


TRIALS = {
    "turned": Trial(
        _of_mnist(turned), 2, ("rmse", "log_density", "coverage"), "observed", "CNN", shift=1
    ),
    "pairs": Trial(_of_mnist(paired), 1, ("accuracy", "auc", "nll"), "roc", "CNN"),
    "signals": Trial(_mnist_1d, 1, ("accuracy", "nll"), "confusion"),
}
_COLUMNS = {
    "rmse": ("RMSE", "{:.2f}°"),
    "log_density": ("Log density", "{:.3f}"),
    "coverage": ("In the 95% interval", "{:.1%}"),
    "accuracy": ("Accuracy", "{:.2%}"),
    "auc": ("AUC", "{:.4f}"),
    "nll": ("NLL", "{:.4f}"),
}


def measure(trial: Trial, root: Path, picture: Path) -> dict[str, Record]:
    """Ours, and the rival's."""
    training, test = trial.parts(root)
    with tempfile.TemporaryDirectory() as name:
        folder, settings = RunFolder(name), Settings(minutes=trial.minutes, shift=trial.shift)
        model, seconds = experiments.timed_training(training, folder.path, settings, CPU)
        settings, steps = folder.stored_settings(type(model)), folder.records()[-1]["step"]
    figure = next(each for key, each in plots.figures(model, test) if key == trial.picture)
    figure.savefig(picture, dpi=100)
    common = {"machine": machine(CPU), "threads": torch.get_num_threads(), "cpu_seconds": seconds}
    contenders = {f"`--minutes {trial.minutes:g}`": (steps, model.scores(test))}
    if trial.rival:
        from .rivals import NETWORKS, Rival  # they need gpytorch

        rival = Rival(NETWORKS[trial.rival], training, settings, seconds)
        contenders[trial.rival] = rival.steps, rival.scores(test)
    return {
        who: common | {"steps": steps, "scores": {key: scores[key] for key in trial.shown}}
        for who, (steps, scores) in contenders.items()
    }


def _table(name: str) -> str:
    keys, results = TRIALS[name].shown, experiments.results("tasks")
    rows = [
        [
            key.removeprefix(f"{name}: "),
            f"{result['cpu_seconds']:.0f}",
            f"{result['steps']:,}",
            *(_COLUMNS[k][1].format(result["scores"][k]).replace("-", "−") for k in keys),
        ]
        for key, result in results.items()
        if key.startswith(f"{name}: ")
    ]
    return table("|".join(["Model|Core seconds|Steps", *(_COLUMNS[k][0] for k in keys)]), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", metavar="DATA", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TRIALS)}; the default is all")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - TRIALS.keys():
        parser.error(f"there is no experiment {unknown.pop()!r}")
    for name in arguments.names or TRIALS:
        for who, result in measure(TRIALS[name], arguments.root, DOCS / f"{name}.png").items():
            experiments.record("tasks", f"{name}: {who}", result)
        publish(DOCS / "tasks.md", {name: _table(name)})
