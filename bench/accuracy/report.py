"""Writes the experiments into docs/results.md: python -m bench.accuracy_report"""

import json
from pathlib import Path

from matplotlib.figure import Figure

from .accuracy.experiments import RESULTS, UNFAMILIAR
from .markdown import publish, table
from .speed.measure import Record

PAGE = Path(__file__).parents[1] / "docs" / "results.md"


def _results(group: str) -> dict[str, Record]:
    path = RESULTS / f"{group}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _scores(result: Record) -> list[str]:
    scores = result["scores"]
    return [f"{scores['accuracy']:.2%}", f"{scores['nll']:.3f}", f"{scores['ece']:.4f}"]


def _aurocs(result: Record) -> list[str]:
    return [f"{result['scores'][f'auroc {name}']:.3f}" for name in UNFAMILIAR]


def _tricks(settings: Record) -> str:
    names = {"whiten": "whitening", "flip": "flips", "shift": "shifts"}
    used = [text for key, text in names.items() if settings[key]]
    return ", ".join(used + ["tempering"] * (settings["kl_weight"] < 1)) or "none"


def _steps(result: Record) -> str:
    return f"{result['log']['step'][-1]:,}"


def _late_elbo(result: Record) -> str:
    """The mean over the last tenth of the log."""
    values = result["log"]["elbo"]
    late = values[-max(1, len(values) // 10) :]
    return f"{sum(late) / len(late):.3f}"


def _ms_per_step(result: Record) -> str:
    steps, seconds = result["log"]["step"], result["log"]["seconds"]
    return f"{1e3 * (seconds[-1] - seconds[0]) / (steps[-1] - steps[0]):,.0f}"


def _test_runs(group: str) -> str:
    rows = [
        [
            f"`{r['command']}`",
            f"{r['log']['seconds'][-1] / 60:.0f} min",
            r["machine"]["device"],
            _steps(r),
            *_scores(r),
            _tricks(r["settings"]),
        ]
        for r in _results(group).values()
    ]
    return (
        table("Command|Time|On|Steps|Accuracy|NLL|ECE|Extras", rows)
        if rows
        else "None has been run."
    )


def parts() -> dict[str, str]:
    def rows(group: str, *cells) -> list[list[str]]:
        return [[name, *(cell(r) for cell in cells)] for name, r in _results(group).items()]

    def accuracy(result: Record) -> str:
        return _scores(result)[0]

    def change(result: Record) -> str:
        return f"`{result['command'].split('--preset cifar ')[1]}`"

    def elbo_at(index: int):
        return lambda result: f"{result['log']['elbo'][index]:.2f}"

    on_mnist = [r for r in _results("headline").values() if "auroc notmnist" in r["scores"]]
    uncertainty = "Accuracy|NLL|ECE|AUROC, notMNIST|AUROC, Fashion-MNIST"
    return {
        "headline": _test_runs("headline"),
        "gpu": _test_runs("gpu"),
        "features": table("Run|Options|Steps|Accuracy", rows("features", change, _steps, accuracy)),
        "depth": table("Layers|Accuracy|ELBO", rows("depth", accuracy, _late_elbo)),
        "channels": table("Channels|Accuracy|ELBO", rows("channels", accuracy, _late_elbo)),
        "paper": table(
            "Preset|Steps|ms a step|First ELBO|Last ELBO|Accuracy",
            rows("paper", _steps, _ms_per_step, elbo_at(0), elbo_at(-1), accuracy),
        ),
        "uncertainty": table(
            f"Command|{uncertainty}",
            [[f"`{r['command']}`", *_scores(r), *_aurocs(r)] for r in on_mnist],
        ),
        "rivals": table(
            f"Model|Seconds|Parameters|{uncertainty}",
            [
                [name, r["seconds"], f"{r['parameters']:,}", *_scores(r), *_aurocs(r)]
                for name, r in _results("rivals").items()
            ],
        ),
    }


def curves(path: Path) -> None:
    results = _results("headline").values()
    figure = Figure((2.9 * len(results), 2.8), layout="constrained")
    for axes, result in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results, strict=True
    ):
        axes.plot(
            [seconds / 60 for seconds in result["log"]["seconds"][1:]], result["log"]["elbo"][1:]
        )
        axes.set_title(result["command"].removeprefix("dcgp train "), size=9)
        axes.set(xlabel="minutes")
    figure.supylabel("tempered ELBO for each image", size=10)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    publish(PAGE, parts())
    curves(PAGE.with_name("results-curves.png"))
