"""Reruns the training experiments: python -m bench.accuracy DATA [GROUP ...]

DATA holds the folders mnist, notmnist, fashion-mnist and cifar-10, and the files breastmnist.npz
and retinamnist.npz. Runs are kept under --runs, and one that was interrupted goes on from its
checkpoint.
"""

import argparse
import json
import shutil
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dcgp_cuda import ImageModel, Settings, backends, data, train
from dcgp_cuda.images import presets
from dcgp_cuda.runs.folder import RunFolder
from dcgp_cuda.training.reporting import Reporter

from ..speed.measure import Record, machine
from . import unfamiliar

RESULTS = Path(__file__).parents[1] / "results"
MAX_TESTED = 1500  # test images, for an experiment on the novelty score
SCORED = 0.1  # of the training images, for an experiment that serves to choose settings


@dataclass(frozen=True)
class Experiment:
    name: str
    data: str
    changes: dict[str, Any] = field(default_factory=dict)
    preset: str | None = None
    on_test: bool = False  # or else on held-out training images
    images: int | None = None  # to train on, if not all
    classes: int | None = None  # the first so many, if not all
    novelty: bool = False  # whether it also meets unfamiliar images
    corruptions: bool = False  # and corrupted ones
    rivals: tuple[str, ...] = ()
    resumes: str | None = None  # the finished run of its group that it goes on from

    def parts(self, root: Path) -> tuple[data.Images, data.Images]:
        """To train on, and to score."""
        training = data.training_part(root / self.data)
        if not self.on_test:
            return training.hold_out(SCORED, 0)
        test = data.test_part(root / self.data)
        if self.novelty and len(test) > MAX_TESTED:
            test = test[:MAX_TESTED]
        if self.classes:
            return training[training.labels < self.classes], test[test.labels < self.classes]
        if self.images:
            seed = self.changes.get("seed", 0)
            return training.hold_out(self.images / len(training), seed)[1], test
        return training, test

    @property
    def settings(self) -> Settings:
        """Those that the command gives. The rest are left open."""
        return (presets.preset(self.preset) if self.preset else Settings()).updated(**self.changes)

    @property
    def command(self) -> str:
        words = [f"dcgp train {self.data}", *([f"--preset {self.preset}"] if self.preset else [])]
        for key, value in self.changes.items():
            option = key.replace("_", "-")
            words.append(
                {"True": f"--{option}", "False": f"--no-{option}"}.get(
                    str(value), f"--{option} {value}"
                )
            )
        return " ".join(words) + " --resume" * bool(self.resumes)


def _tested(name: str, source: str, preset: str | None = None, **options: Any) -> Experiment:
    keys = "images", "classes", "novelty", "corruptions", "rivals", "resumes"
    own = {key: options.pop(key) for key in keys if key in options}
    return Experiment(name, source, options, preset, on_test=True, **own)


def _feature(name: str, **changes: Any) -> Experiment:
    return Experiment(name, "cifar-10", {"steps": 300} | changes, "cifar")


def _finding(name: str, **changes: Any) -> Experiment:
    """In the paper's kind of model."""
    plain = {"optimiser": "adam", "learning_rate": 0.04, "normalise": False, "positions": False}
    plain |= {"kl_warm_up": 0, "covariance_rate": 1}
    run = {"steps": 1500, "batch_size": 32, "kl_weight": 1, "shift": 0, "validation": 0}
    return Experiment(name, "cifar-10", plain | run | changes)


_CNN = ("CNN",)
_ROBUSTNESS: dict[str, Any] = {"novelty": True, "corruptions": True, "rivals": _CNN}
_ALL = "CNN", "shallow CNN", "deep kernel learning"
_DEPTH_RUN: dict[str, Any] = {"steps": 3000, "kl_warm_up": 0.5, "symmetric": False}
_DEPTHS = (
    "8:4:m256",
    "5:3:m256",
    "3:1:max3:m32:c16,4:2:m256",
    "5:2:same:max2:m64:c16,4:2:m256",
    "3:1:max2:m32:c16,3:1:max3:m128:c16,3:1:m256",
    "5:2:same:max2:m64:c16,3:1:same:max2:m128:c16,3:1:m256",
    "3:1:max2:m32:c8,3:1:max2:m64:c8,3:1:same:max2:m64:c8,3:1:m256",
    "3:1:max2:m32:c16,3:1:max2:m128:c16,3:1:same:max2:m128:c32,2:1:m256",
)
PAPER = [name for name in presets.PRESETS if name.startswith("paper")]
DATA_OF = {name: "cifar-10" if "cifar" in name else "mnist" for name in PAPER}
GROUPS = {
    "headline": [
        _tested("cifar-short", "cifar-10", "cifar", steps=800, rivals=_CNN),
        _tested("cifar-10", "cifar-10", "cifar", minutes=10),
        _tested("cifar-large", "cifar-10", "cifar-large"),
        _tested("cifar-longer", "cifar-10", "cifar-large", steps=38_000, resumes="cifar-large"),
        _tested("cifar-default", "cifar-10", rivals=_CNN),
        _tested("fashion-long", "fashion-mnist", steps=13_800),  # 30 epochs
        _tested("mnist-5", "mnist", minutes=5, rivals=_CNN),
        _tested("mnist-10", "mnist", minutes=10),
    ],
    "elbo": [
        _tested("cifar-10", "cifar-10", "cifar-elbo", minutes=10),
        _tested("cifar-long", "cifar-10", "cifar-elbo"),
        _tested("mnist", "mnist", "mnist-elbo"),
    ],
    "reproduction": [
        *(
            _tested(f"{name}-{steps}", DATA_OF[name], name, steps=steps, resumes=resumes)
            for name in ("paper-mnist-1", "paper-cifar-1")
            for steps, resumes in ((10_000, None), (25_000, f"{name}-10000"))
        ),
        _tested("paper-cifar-2-25000", "cifar-10", "paper-cifar-2", steps=25_000),
    ],
    "precision": [
        Experiment(
            f"{name}-{seed}", "cifar-10", {"steps": 1200, "precision": name, "seed": seed}, "cifar"
        )
        for name in ("float32", "bfloat16")
        for seed in range(2)
    ],
    "small": [
        *(
            _tested(f"{name}-{seed}", f"{name}mnist.npz", seed=seed, rivals=_CNN)
            for name in ("breast", "retina")
            for seed in range(3)
        ),
        *(
            _tested(f"{name}-{images}-{seed}", name, seed=seed, images=images, rivals=_CNN)
            for name, images in (("mnist", 200), ("fashion-mnist", 1000), ("cifar-10", 2000))
            for seed in range(3)
        ),
        _tested("mnist-1000", "mnist", minutes=0.5, images=1000, rivals=_ALL),
    ],
    "novelty": [
        _tested("mnist", "mnist", steps=500, images=1000, **_ROBUSTNESS),
        _tested("breast", "breastmnist.npz", steps=300, **_ROBUSTNESS),
        _tested("cifar", "cifar-10", "cifar", steps=150, **_ROBUSTNESS),
        _tested("cifar-elbo", "cifar-10", "cifar-elbo", steps=1000, novelty=True, corruptions=True),
    ],
    "unseen": [
        _tested("mnist-six", "mnist", steps=100, classes=6, novelty=True, rivals=_CNN),
        _tested("mnist-elbo-six", "mnist", "mnist-elbo", steps=1000, classes=6, novelty=True),
        _tested("cifar-10-six", "cifar-10", steps=60, classes=6, novelty=True, rivals=_CNN),
        _tested("cifar-elbo-six", "cifar-10", "cifar-elbo", steps=1000, classes=6, novelty=True),
    ],
    "features": [
        _feature("the preset"),
        _feature("Adam for Muon", optimiser="adam"),
        _feature("no normalisation", normalise=False),
        _feature("no whitening", whiten=False),
        _feature("a KL weight of 0.03", kl_weight=0.03),
    ],
    "depth": [
        _tested(layers, "cifar-10", "cifar-elbo", layers=layers, **_DEPTH_RUN) for layers in _DEPTHS
    ],
    "channels": [_finding(f"{n}", layers="5:3,5:1", channels=n) for n in (1, 2, 5, 10, 16, 32)],
    "paper": [
        Experiment(name, DATA_OF[name], {"steps": 400 if name.endswith("1") else 20}, name)
        for name in PAPER
    ],
    "gpu": [
        _tested("cifar-10", "cifar-10", "cifar-large", minutes=5),
        *(_tested(name, DATA_OF[name], name) for name in PAPER),
    ],
}


def timed_training(
    images: data.Images, folder: Path, settings: Settings, device: torch.device
) -> tuple[ImageModel, float]:
    """The model, and the processor seconds of its search, steps and validations, in all runs."""
    tally = folder / "cpu_seconds.txt"
    seconds, last = float(tally.read_text()) if tally.exists() else 0.0, None

    def count(*_: object) -> None:
        nonlocal seconds, last
        seconds, last = (
            seconds + time.process_time() - (last or time.process_time()),
            time.process_time(),
        )
        tally.write_text(str(seconds))

    reporter = Reporter(lambda note: count() if "Cross-validating" in note else None, count)
    return train(images, folder, settings, device=device, resume=True, reporter=reporter), seconds


def run(experiment: Experiment, root: Path, runs: Path, name_of_device: str | None) -> Record:
    folder = RunFolder(runs / experiment.name)
    (training, scored), device = experiment.parts(root), backends.choose_device(name_of_device)
    if experiment.resumes and not folder.path.exists():
        shutil.copytree(runs / experiment.resumes, folder.path)
    model, seconds = timed_training(training, folder.path, experiment.settings, device)

    log = folder.records()
    if log[-1]["step"] <= 100 and not experiment.on_test:  # such a run is for its timing
        scored = scored[:200]
    predict = partial(unfamiliar.both_predictions, model)
    predictions = predict(scored)
    scores = model.task.scores(predictions.scored, scored)
    del scores["per_class"]
    scores |= model.bound._asdict() if model.bound else {}
    result = {
        "command": experiment.command,
        "settings": json.loads(folder.settings.read_text()),
        "machine": machine(device),
        "threads": torch.get_num_threads(),
        "cpu_seconds": seconds,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "samples": model.samples,
        "scores": scores,
        "log": {key: [record[key] for record in log] for key in ("step", "seconds", "elbo")},
    }
    if experiment.novelty:
        y = model.task.encode(scored)
        result |= unfamiliar.measure(experiment, root, predict, scored.images, y, predictions)
    return result


def results(group: str) -> dict[str, Record]:
    path = RESULTS / f"{group}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def record(group: str, name: str, result: Record) -> None:
    """Keep one result, on a line of its own, beside the group's others."""
    result = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.6g}"))
    lines = [
        f"{json.dumps(k)}: {json.dumps(v)}" for k, v in (results(group) | {name: result}).items()
    ]
    (RESULTS / f"{group}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(group, name, result["scores"], flush=True)


def choose(description: str | None) -> tuple[argparse.Namespace, list[tuple[str, Experiment]]]:
    """The command's arguments, and the experiments that they name, each with its group."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("root", metavar="DATA", type=Path)
    parser.add_argument(
        "groups",
        nargs="*",
        help=f"GROUP or GROUP/NAME, from {', '.join(GROUPS)}; the default is all but gpu",
    )
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    parser.add_argument("--device")
    arguments = parser.parse_args()
    everything = {
        f"{group}/{each.name}": (group, each) for group in GROUPS for each in GROUPS[group]
    }
    wanted = set(arguments.groups or GROUPS.keys() - {"gpu"})
    if unknown := wanted - {*everything, *GROUPS}:
        parser.error(f"there is no experiment {unknown.pop()!r}")
    return arguments, [pair for key, pair in everything.items() if wanted & {key, pair[0]}]


def main() -> None:
    arguments, chosen = choose(__doc__)
    for group, experiment in chosen:
        result = run(experiment, arguments.root, arguments.runs / group, arguments.device)
        record(group, experiment.name, result)
