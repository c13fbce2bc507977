"""Writes the experiments into docs/results.md and docs/uncertainty.md."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from ..markdown import publish, table
from ..speed.measure import Record
from .experiments import GROUPS, results
from .unfamiliar import PLAIN, SETS, UNSEEN

DOCS = Path(__file__).parents[2] / "docs"
_OTHER_SETS = [name.removesuffix(".npz") for name in SETS]


def _in_order(*groups: str) -> dict[str, Record]:
    found = {name: result for group in groups for name, result in results(group).items()}
    return {e.name: found[e.name] for group in groups for e in GROUPS[group] if e.name in found}


def _accuracy(result: Record) -> str:
    return f"{result['scores']['accuracy']:.2%}"


def _nll(result: Record) -> str:
    return f"{result['scores']['nll']:.3f}"


def _steps(result: Record) -> str:
    return f"{result['log']['step'][-1]:,}"


def _command(result: Record) -> str:
    return f"`{result['command'].removeprefix('dcgp train ').removesuffix(' --seed 0')}`"


def _late_elbo(result: Record) -> str:
    """The mean over the last tenth of the log."""
    values = result["log"]["elbo"]
    return f"{fmean(values[-max(1, len(values) // 10) :]):.3f}"


def _ms_per_step(result: Record) -> str:
    steps, seconds = result["log"]["step"], result["log"]["seconds"]
    return f"{1e3 * (seconds[-1] - seconds[0]) / (steps[-1] - steps[0]):,.0f}"


def _rows(group: str, *cells: Callable[[Record], str]) -> list[list[str]]:
    return [[name, *(cell(r) for cell in cells)] for name, r in _in_order(group).items()]


def _test_runs(group: str) -> str:
    rows = [
        [
            _command(r),
            _steps(r),
            r["machine"]["device"],
            f"{r['cpu_seconds'] / 60:.1f}",
            _accuracy(r),
            _nll(r),
            f"{r['scores']['ece']:.4f}",
        ]
        for r in _in_order(group).values()
    ]
    header = "`dcgp train …`|Steps|On|Core minutes|Accuracy|NLL|ECE"
    return table(header, rows) if rows else "None has been run."


def _contests() -> str:
    """Runs that differ only in their seed are averaged."""
    rivals, rows = results("rivals"), []
    contests: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    images = {each.name: each.images for each in GROUPS["small"]}
    for name, ours in _in_order("headline", "small").items():
        theirs = {k.split(": ")[1]: r for k, r in rivals.items() if k.startswith(f"{name}: ")}
        title = ours["command"].removeprefix("dcgp train ").split(" --seed")[0]
        title = f"`{title}`" + (f", on {images[name]:,} images" if images.get(name) else "")
        for model, result in ({"**ours**": ours} | theirs).items() if theirs else ():
            contests[title][model].append(result)
    for title, models in contests.items():
        seconds = f"{fmean(run['cpu_seconds'] for run in models['**ours**']):,.0f}"
        for index, (model, runs) in enumerate(models.items()):
            mean = {key: fmean(run["scores"][key] for run in runs) for key in runs[0]["scores"]}
            scores = "{accuracy:.2%}|{auc:.4f}|{nll:.3f}|{ece:.4f}".format(**mean).split("|")
            rows.append([*(("", "") if index else (title, seconds)), model, *scores])
    return table("Our run|Core seconds|Model|Accuracy|AUC|NLL|ECE", rows)


def _novelty() -> str:
    runs = [r for r in _in_order("headline", "small").values() if "unfamiliar" in r]
    known = {*PLAIN, *_OTHER_SETS}
    kinds: dict[str, Callable[[str], bool]] = {
        "noise and flat images": PLAIN.__contains__,
        "other data sets": _OTHER_SETS.__contains__,
        "four other kinds of garbage": lambda kind: kind not in known,
    }

    def span(run: Record, among: Callable[[str], bool], key: str, form: str) -> str:
        values = [each[key] for kind, each in run["unfamiliar"].items() if among(kind)]
        worst = max(values) if key.startswith("sure") else min(values)
        return f"{fmean(values):{form}} ({worst:{form}})"

    rows = [
        [title.format(name), *(span(run, among, key, form) for run in runs)]
        for name, among in kinds.items()
        for title, key, form in (
            ("**AUROC against {}**", "novelty", ".3f"),
            ("the same by entropy", "entropy", ".3f"),
            ("given over 90% confidence", "sure", ".1%"),
            ("the same without the score", "sure_without", ".1%"),
        )
    ]
    rows.append(["**Real test images flagged**", *(f"{run['flagged']:.1%}" for run in runs)])
    rows.append(["Their NLL", *(f"{run['scores']['nll']:.4f}" for run in runs)])
    rows.append(["the same without the score", *(f"{run['nll_without']:.4f}" for run in runs)])
    return table("|".join(["`dcgp train …`", *map(_command, runs)]), rows)


def _unseen() -> str:
    rows = []
    for name, run in _in_order("unseen").items():
        ours, cnn = (
            run["unfamiliar"][UNSEEN],
            results("rivals")[f"{name}: CNN"]["unfamiliar"][UNSEEN],
        )
        aurocs = (f"{value:.3f}" for value in (ours["novelty"], ours["entropy"], cnn["entropy"]))
        rows.append([_command(run), *aurocs, f"{ours['sure']:.0%}", f"{cnn['sure']:.0%}"])
    return table(
        "`dcgp train …`|Novelty|Our entropy|The CNN's entropy|Over 90%: ours|The CNN's", rows
    )


def parts() -> dict[str, str]:
    def change(result: Record) -> str:
        return f"`{result['command'].split('--preset cifar ')[1]}`"

    def elbo_at(index: int) -> Callable[[Record], str]:
        return lambda result: f"{result['log']['elbo'][index]:.2f}"

    return {
        "headline": _test_runs("headline"),
        "gpu": _test_runs("gpu"),
        "rivals": _contests(),
        "features": table("Run|Options|Accuracy|NLL", _rows("features", change, _accuracy, _nll)),
        "precision": table(
            "Precision and seed|Accuracy|NLL|ms a step",
            _rows("precision", _accuracy, _nll, _ms_per_step),
        ),
        "depth": table("Layers|Accuracy|ELBO", _rows("depth", _accuracy, _late_elbo)),
        "channels": table("Channels|Accuracy|ELBO", _rows("channels", _accuracy, _late_elbo)),
        "paper": table(
            "Preset|Steps|ms a step|First ELBO|Last ELBO|Accuracy",
            _rows("paper", _steps, _ms_per_step, elbo_at(0), elbo_at(-1), _accuracy),
        ),
        "novelty": _novelty(),
        "unseen": _unseen(),
    }


def curves(path: Path) -> None:
    runs = _in_order("headline").values()
    figure = Figure((11, 2.6 * (rows := math.ceil(len(runs) / 4))), layout="constrained")
    for place, result in enumerate(runs, 1):
        axes = figure.add_subplot(rows, 4, place)
        axes.plot(result["log"]["step"][2:], result["log"]["elbo"][2:])
        axes.set_title(textwrap.fill(_command(result).strip("`"), 38), size=8)
        axes.set(xlabel="step")
    figure.supylabel("tempered ELBO for each image", size=10)
    figure.savefig(path, dpi=110)


def main() -> None:
    for page in "results.md", "uncertainty.md":
        publish(DOCS / page, parts())
    curves(DOCS / "results-curves.png")
