"""Reruns the training experiments: python -m bench.accuracy DATA [GROUP ...]

DATA holds the folders mnist, notmnist, fashion-mnist and cifar-10. Runs are kept under --runs, and
one that was interrupted goes on from its checkpoint.
"""

import argparse
import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dcgp_cuda import Settings, backends, data, load, train
from dcgp_cuda.images import presets
from dcgp_cuda.models import metrics
from dcgp_cuda.training.run_folder import RunFolder

from ..speed.measure import Record, machine

RESULTS = Path(__file__).parents[1] / "results"
UNFAMILIAR = "notmnist", "fashion-mnist"
VALIDATION = 0.1


@dataclass(frozen=True)
class Experiment:
    name: str
    data: str
    changes: dict[str, Any] = field(default_factory=dict)
    preset: str | None = None
    on_test: bool = (
        False  # whatever serves to choose settings is scored on held-out training images
    )
    grown_from: str | None = None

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
        return " ".join(words + (["--grow-from RUN"] if self.grown_from else []))


_SHALLOW = "3:1:pool2:m32,4:3"


def _feature(name: str, grown_from: str | None = None, **changes: Any) -> Experiment:
    return Experiment(name, "cifar-10", {"minutes": 0.75} | changes, "cifar", grown_from=grown_from)


def _equal_steps(name: str, **changes: Any) -> Experiment:
    return Experiment(
        name,
        "cifar-10",
        {"steps": 1500, "batch_size": 32, "kl_weight": 1, "positions": False} | changes,
    )


PAPER = [name for name in presets.PRESETS if name.startswith("paper")]
DATA_OF = {name: "cifar-10" if "cifar" in name else "mnist" for name in PAPER}
GROUPS = {
    "headline": [
        Experiment("mnist-5", "mnist", {"minutes": 5}, on_test=True),
        Experiment("cifar-10", "cifar-10", {"minutes": 10}, "cifar", on_test=True),
        Experiment("fashion-10", "fashion-mnist", {"minutes": 10}, on_test=True),
        Experiment("mnist-long", "mnist", {"minutes": 30}, "mnist", on_test=True),
    ],
    "features": [
        _feature("the preset"),
        _feature("no whitening", whiten=False),
        _feature("no flips or shifts", flip=False, shift=0),
        _feature("strides for pooling", layers="3:2:m32,3:2:m128,4:1"),
        _feature("same-size padding", layers="3:1:same:pool2:m32,3:1:same:pool2:m128,4:1"),
        _feature("a linear mean", mean="linear"),
        _feature("an identity mean", mean="identity"),
        _feature("no positions", positions=False),
        _feature("a KL weight of 1", kl_weight=1),
        _feature("its first layer alone, for a third of the time", layers=_SHALLOW, minutes=0.25),
        _feature(
            "grown from that, for the rest",
            "its first layer alone, for a third of the time",
            minutes=0.5,
        ),
    ],
    "depth": [
        _equal_steps(f"{depth}", layers=layers)
        for depth, layers in enumerate(("5:1", "5:3,5:1", "4:2,5:1,5:1"), 1)
    ],
    "channels": [_equal_steps(f"{n}", layers="5:3,5:1", channels=n) for n in (1, 2, 5, 10, 16, 32)],
    "paper": [
        Experiment(name, DATA_OF[name], {"steps": 400 if name.endswith("1") else 20}, name)
        for name in PAPER
    ],
    "gpu": [
        Experiment("cifar-10", "cifar-10", {"minutes": 10}, "cifar", on_test=True),
        *(Experiment(name, DATA_OF[name], {}, name, on_test=True) for name in PAPER),
    ],
}


@functools.cache
def _parts(source: Path, on_test: bool) -> tuple[data.Split, data.Split]:
    everything = data.training_part(source)
    return (everything, data.test_part(source)) if on_test else everything.hold_out(VALIDATION, 0)


def run(experiment: Experiment, root: Path, runs: Path, device: torch.device) -> Record:
    settings = presets.preset(experiment.preset) if experiment.preset else Settings()
    settings, folder = settings.updated(**experiment.changes), runs / experiment.name
    training, scored = _parts(root / experiment.data, experiment.on_test)
    shallower = load(runs / experiment.grown_from, "cpu") if experiment.grown_from else None
    classifier = train(training, folder, settings, device=device, resume=True, grow_from=shallower)

    log = RunFolder(folder).records()
    samples = 8 if experiment.on_test else 2
    scored = scored if log[-1]["step"] > 100 else scored[:200]  # such a run is for its timing
    prediction = classifier.predict(scored.images, samples)
    scores = metrics.scores(prediction.probs, classifier.encode(scored))
    for name in UNFAMILIAR if experiment.on_test and experiment.data == "mnist" else ():
        unfamiliar = classifier.predict(data.test_part(root / name).images)
        scores[f"auroc {name}"] = metrics.auroc(prediction.entropy, unfamiliar.entropy)
    return {
        "command": experiment.command,
        "settings": settings.flat(),
        "machine": machine(device),
        "parameters": sum(parameter.numel() for parameter in classifier.parameters()),
        "scores": {name: round(value, 5) for name, value in scores.items()},
        "log": {
            key: [round(record[key], 4) for record in log] for key in ("step", "seconds", "elbo")
        },
    }


def record(group: str, name: str, result: Record) -> None:
    """Keep one result, on a line of its own, beside the group's others."""
    path = RESULTS / f"{group}.json"
    results = (json.loads(path.read_text()) if path.exists() else {}) | {name: result}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(group, name, result["scores"], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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
    wanted = arguments.groups or [group for group in GROUPS if group != "gpu"]
    if unknown := set(wanted) - {*everything, *GROUPS}:
        parser.error(f"there is no experiment {unknown.pop()!r}")
    device = backends.choose_device(arguments.device)
    for key, (group, experiment) in everything.items():
        if key in wanted or group in wanted:
            record(
                group,
                experiment.name,
                run(experiment, arguments.root, arguments.runs / group, device),
            )
