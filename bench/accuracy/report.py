"""Writes the experiments into docs/results.md and docs/uncertainty.md."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase

from matplotlib.figure import Figure

from ..markdown import publish, table
from ..speed.measure import Record
from .corruptions import CORRUPTIONS
from .experiments import GROUPS, results
from .unfamiliar import CLEAN, SETS, UNSEEN

DOCS = Path(__file__).parents[2] / "docs"
_OTHER_SETS = [name.removesuffix(".npz") for name in SETS]


def _in_order(*groups: str) -> dict[str, Record]:
    stored = {name: result for group in groups for name, result in results(group).items()}
    return {e.name: stored[e.name] for group in groups for e in GROUPS[group] if e.name in stored}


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


def _test_runs(group: str, with_bound: bool = False) -> str:
    rows = [
        [
            _command(r),
            _steps(r),
            r["machine"]["device"],
            f"{r['cpu_seconds'] / 60:.1f}",
            _accuracy(r),
            _nll(r),
            f"{r['scores']['ece']:.4f}",
            *(["{elbo:.4f} ± {elbo_se:.4f}".format(**r["scores"])] if with_bound else []),
        ]
        for r in _in_order(group).values()
    ]
    header = "`dcgp train …`|Steps|On|Core minutes|Accuracy|NLL|ECE" + "|ELBO" * with_bound
    return table(header, rows) if rows else "None has been run."


def _depths() -> str:
    rows = [
        [
            letter,
            f"`{layers}`",
            f"{r['cpu_seconds'] / 60:.1f}",
            f"{r['scores']['elbo']:.3f}",
            _accuracy(r),
            _nll(r),
        ]
        for letter, (layers, r) in zip(ascii_uppercase, _in_order("depth").items(), strict=False)
    ]
    return table("Model|`--layers`|Core minutes|ELBO|Test accuracy|NLL", rows)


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


def _title(name: str, run: Record) -> str:
    images = next(each.images for each in GROUPS["novelty"] if each.name == name)
    return _command(run) + (f", on {images:,} images" if images else "")


def _novelty() -> str:
    runs = _in_order("novelty")

    def span(run: Record, other_sets: bool, key: str, form: str) -> str:
        values = [v[key] for k, v in run["unfamiliar"].items() if (k in _OTHER_SETS) == other_sets]
        worst = max(values) if key.startswith("sure") else min(values)
        return f"{fmean(values):{form}} ({worst:{form}})"

    rows = [
        [title.format(name), *(span(run, other_sets, key, form) for run in runs.values())]
        for name, other_sets in (("garbage", False), ("other data sets", True))
        for title, key, form in (
            ("**AUROC against {}**", "novelty", ".3f"),
            ("the same by entropy", "entropy", ".3f"),
            ("flagged", "flagged", ".1%"),
            ("given over 90% confidence", "sure", ".1%"),
            ("the same without the score", "sure_without", ".1%"),
        )
    ]
    real = [run["real"] for run in runs.values()]
    rows += [
        ["**Real test images flagged**", *(f"{each['flagged']:.1%}" for each in real)],
        ["Their accuracy", *(f"{each['scored']['accuracy']:.1%}" for each in real)],
        ["Their NLL", *(f"{each['scored']['nll']:.3f}" for each in real)],
        ["the same without the score", *(f"{each['plain']['nll']:.3f}" for each in real)],
    ]
    return table("|".join(["`dcgp train …`", *(_title(*pair) for pair in runs.items())]), rows)


def _with_corruptions() -> dict[str, Record]:
    return {name: run for name, run in _in_order("novelty").items() if "corruptions" in run}


def _robustness() -> str:
    """Each strength is a mean over all kinds of corruption."""
    columns = [[CLEAN]] + [
        [f"{kind} {amounts[strength]:g}" for kind, (_, amounts) in CORRUPTIONS.items()]
        for strength in range(3)
    ]

    def cell(run: Record, key: str, names: list[str]) -> str:
        accuracy, nll, ece = (
            fmean(run["corruptions"][name][key][score] for name in names)
            for score in ("accuracy", "nll", "ece")
        )
        return f"{accuracy:.1%}, {nll:.2f}, {ece:.2f}"

    rows = []
    for name, ours in _with_corruptions().items():
        models = [("**ours**", ours, "scored"), ("without the score", ours, "plain")]
        if cnn := results("rivals").get(f"{name}: CNN"):
            models += [("CNN with the score", cnn, "scored"), ("CNN", cnn, "plain")]
        title = f"{_title(name, ours)}; {ours['cpu_seconds']:.0f} core seconds"
        for model, run, key in models:
            others = run["unfamiliar"].values()
            sure = fmean(each["sure" if key == "scored" else "sure_without"] for each in others)
            rows.append([title, model, *(cell(run, key, each) for each in columns), f"{sure:.1%}"])
            title = ""
    return table("Our run|Model|Unchanged|Light|Medium|Strong|Sure of the unfamiliar", rows)


def _corruptions() -> str:
    def cells(run: Record, kind: str, amounts: tuple[float, ...]) -> list[str]:
        each = [run["corruptions"][f"{kind} {amount:g}"] for amount in amounts]
        costs = (round(c["scored"]["nll"] - c["plain"]["nll"], 2) for c in each)
        return [
            ", ".join(f"{100 * c['plain']['accuracy']:.0f}" for c in each),
            ", ".join(f"{100 * c['flagged']:.0f}" for c in each),
            ", ".join(f"{cost:+.2f}".replace("-", "−") if cost else "0" for cost in costs),
        ]

    runs = _with_corruptions()
    rows = [
        [
            f"{kind} {', '.join(f'{amount:g}' for amount in amounts)}",
            *(cell for run in runs.values() for cell in cells(run, kind, amounts)),
        ]
        for kind, (_, amounts) in CORRUPTIONS.items()
    ]
    return table("|".join(["Change", *(f"{name}: % right|% flagged|NLL" for name in runs)]), rows)


def _unseen() -> str:
    rows = []
    for name, ours in _in_order("unseen").items():
        cnn = results("rivals").get(f"{name}: CNN")
        for model, run in [("**ours**", ours), *([("CNN", cnn)] if cnn else [])]:
            unseen = run["unfamiliar"][UNSEEN]
            cells = "{novelty:.3f}|{entropy:.3f}|{sure:.0%}|{sure_without:.0%}".format(**unseen)
            rows.append([_command(ours) * (run is ours), model, _accuracy(run), *cells.split("|")])
    header = "Our run|Model|Accuracy on six|AUROC by novelty|By entropy|Over 90%|Without the score"
    return table(header, rows)


def parts() -> dict[str, str]:
    def change(result: Record) -> str:
        return f"`{result['command'].split('--preset cifar ')[1]}`"

    def elbo_at(index: int) -> Callable[[Record], str]:
        return lambda result: f"{result['log']['elbo'][index]:.2f}"

    return {
        "headline": _test_runs("headline"),
        "elbo": _test_runs("elbo", with_bound=True),
        "gpu": _test_runs("gpu"),
        "rivals": _contests(),
        "features": table("Run|Options|Accuracy|NLL", _rows("features", change, _accuracy, _nll)),
        "precision": table(
            "Precision and seed|Accuracy|NLL|ms a step",
            _rows("precision", _accuracy, _nll, _ms_per_step),
        ),
        "reproduction": _test_runs("reproduction", with_bound=True),
        "depth": _depths(),
        "channels": table("Channels|Accuracy|ELBO", _rows("channels", _accuracy, _late_elbo)),
        "paper": table(
            "Preset|Steps|ms a step|First ELBO|Last ELBO|Accuracy",
            _rows("paper", _steps, _ms_per_step, elbo_at(0), elbo_at(-1), _accuracy),
        ),
        "novelty": _novelty(),
        "robustness": _robustness(),
        "corruptions": _corruptions(),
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
    figure.supylabel("tempered objective for each image", size=10)
    figure.savefig(path, dpi=110)


def depth_figure(path: Path) -> None:
    """Plot each architecture's test accuracy against its depth, and against its bound."""
    figure = Figure((9, 3.4), layout="constrained")
    by_depth, by_bound = figure.subplots(1, 2, sharey=True)
    for letter, (layers, run) in zip(ascii_uppercase, _in_order("depth").items(), strict=False):
        depth, accuracy = len(layers.split(",")), 100 * run["scores"]["accuracy"]
        for axes, x in (by_depth, depth), (by_bound, run["scores"]["elbo"]):
            axes.scatter(x, accuracy, color=f"C{depth - 1}")
            axes.annotate(letter, (x, accuracy), (6, -4), textcoords="offset points")
    for axes in by_depth, by_bound:
        axes.margins(0.1)
    by_depth.set(xlabel="layers", ylabel="test accuracy, %", xticks=range(1, 5))
    by_bound.set(xlabel="ELBO for each training image")
    figure.savefig(path, dpi=110)


def main() -> None:
    for page in "results.md", "uncertainty.md":
        publish(DOCS / page, parts())
    curves(DOCS / "results-curves.png")
    depth_figure(DOCS / "results-depth.png")
