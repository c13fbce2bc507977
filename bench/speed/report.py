"""Fills a page with the tables and the chart of a benchmark's JSON."""

import argparse
import json
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

from ..markdown import publish, table
from .cases import THREE
from .measure import ROUNDED, Record, fastest_baseline

KEPT = Path("bench/results/speed.json")  # what docs/speed.md shows
_RACES = (
    "recipes",
    "avx2",
    "three",
    "training",
    "prediction",
    "operators",
    "scaling",
    "keops",
    "gpflow",
)


def _ours(record: Record, name: str = "fused") -> Record:
    return record["results"].get(f"{name} graph") or record["results"][name]


def _rival(record: Record) -> Record:
    return record["results"][fastest_baseline(record["results"])]


def _gain(record: Record) -> float:
    return _rival(record)["ms"] / _ours(record)["ms"]


def _memory_ratio(record: Record) -> float:
    return _ours(record)["mb"] / _rival(record)["mb"]


def _thread_gain(record: Record) -> float:
    return record["results"]["1"]["ms"] / record["results"]["2"]["ms"]


def _time(result: Record) -> str:
    ms, spread = result["ms"], (result["most_ms"] - result["least_ms"]) / result["ms"] / 2
    digits = 0 if ms >= 100 else 1 if ms >= 1 else 3
    return f"{ms:,.{digits}f}" + (f" ±{spread:.0%}" if spread else "")


def _megabytes(result: Record) -> str:
    return f"{result['mb']:,.{int(result['mb'] < 10)}f}" if "mb" in result else "–"


def _race_row(record: Record) -> dict[str, object]:
    results, ours, rival = record["results"], _ours(record), _rival(record)
    row = {
        "Case": record["name"],
        "Images": record["batch"],
        "Fused, ms": _time(ours) + " (graph)" * ("fused graph" in results),
        "Images a second": f"{1e3 * record['batch'] / ours['ms']:,.0f}",
        "Fastest baseline, ms": f"{_time(rival)} ({fastest_baseline(results)})",
        "Speed-up": f"**{_gain(record):.1f}×**",
        "MB of both": f"{_megabytes(ours)} / {_megabytes(rival)}",
    }
    if ROUNDED in results:
        row["Fused with bfloat16, ms"] = _time(_ours(record, ROUNDED))
    return row


def _thread_row(record: Record) -> dict[str, object]:
    one, two = (_time(record["results"][count]) for count in "12")
    case = {"Case": record["name"], "Images": record["batch"]}
    return case | {"One thread, ms": one, "Two, ms": two, "Gain": f"{_thread_gain(record):.2f}×"}


def _anatomy_row(record: Record) -> dict[str, object]:
    return {
        "Case": record["name"],
        "Layers": f"`{record['layers']}`",
        "Torch operators": record["torch_operators"],
        "Allocations": record["allocations"],
        "Calls of our kernels": record["native_calls"],
        "Time in those": f"{record['native_share']:.0%}",
    }


def _workspace_row(record: Record) -> dict[str, object]:
    passes = "both" if record["backward"] else "`no_grad`"
    return {"Operator": record["name"], "Passes": passes, "MB": record["mb"]}


_ROWS: dict[str, Callable[[Record], dict[str, object]]] = dict.fromkeys(_RACES, _race_row) | {
    "anatomy": _anatomy_row,
    "threads": _thread_row,
    "workspace": _workspace_row,
}


def _summary(values: list[float], form: str) -> str:
    figures = geometric_mean(values), min(values), max(values)
    return (form + f" ({form} to {form})" * (len(values) > 1)).format(*figures)


def _headline(measured: Record) -> Iterator[tuple[str, str]]:
    """The rows for which there are cases so far."""
    recipes, paper = measured.get("recipes", []), measured.get("training", [])
    three = [r for r in measured.get("anatomy", []) if r["name"] == THREE]
    anatomy = [r for r in measured.get("anatomy", []) if r["name"] != THREE]
    compiled = [r for r in recipes if "compiled" in r["results"]]
    times, percent = "{:.1f}×", "{:.0%}"
    rows = [
        ("A step of the recipes, against the fastest baseline", _gain, recipes, times),
        ("The same with AVX2 alone, on both sides", _gain, measured.get("avx2", []), times),
        (
            f"Against the compiled whole step, in {len(compiled)} of those {len(recipes)} cases",
            lambda r: _ours(r, "compiled")["ms"] / _ours(r)["ms"],
            compiled,
            times,
        ),
        (
            "Our step with bfloat16, against ours in float32",
            lambda r: _ours(r)["ms"] / _ours(r, ROUNDED)["ms"],
            [r for r in recipes if ROUNDED in r["results"]],
            "{:.2f}×",
        ),
        ("A step of the paper's models, against the fastest baseline", _gain, paper, times),
        ("Prediction, against the fastest baseline", _gain, measured.get("prediction", []), times),
        ("Peak memory of the recipes, of the fastest baseline's", _memory_ratio, recipes, percent),
        *((f"The same for {r['name']}", _memory_ratio, [r], "{:.1%}") for r in paper[-1:]),
        ("Torch operators in a step", lambda r: r["torch_operators"], anatomy, "{:.0f}"),
        (
            "The same for three layers",
            lambda r: r["torch_operators"],
            three,
            "{:.0f}",
        ),
        ("Share of a step inside our kernels", lambda r: r["native_share"], anatomy, percent),
        (
            "A step on two threads, against one",
            _thread_gain,
            measured.get("threads", []),
            "{:.2f}×",
        ),
    ]
    for what, figure, records, form in rows:
        if records:
            yield what, _summary([figure(record) for record in records], form)


def parts(measured: Record) -> dict[str, str]:
    text = "Measured on {device}: {cpu}, {backend} kernels, torch {torch}."
    made = {"machine": text.format(**measured["machine"])}
    if headline := list(_headline(measured)):
        made["headline"] = table("What|Geometric mean (range)", headline)
    for name, row in _ROWS.items():
        if rows := [row(record) for record in measured.get(name, [])]:
            columns = dict.fromkeys(column for each in rows for column in each)
            made[name] = table("|".join(columns), ([r.get(c, "–") for c in columns] for r in rows))
    return made


def chart(steps: list[Record], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 1.3 + 0.4 * len(steps)), layout="constrained")
    panels, rows = figure.subplots(1, 2, sharey=True), range(len(steps))
    contenders = ("fastest baseline", _rival, "0.65", -0.2), ("fused", _ours, "C0", 0.2)
    measures = ("ms", "ms", "Time of a step"), ("mb", "MB", "Peak memory")
    for axes, (key, unit, title) in zip(panels, measures, strict=True):
        for name, pick, colour, offset in contenders:
            ratios = [pick(r)[key] / _rival(r)[key] for r in steps]
            bars = axes.barh([row + offset for row in rows], ratios, 0.4, color=colour, label=name)
            labels = [f"{pick(r)[key]:,.{int(pick(r)[key] < 10)}f} {unit}" for r in steps]
            axes.bar_label(bars, labels, fontsize=7, padding=2)
        axes.set(title=title, xlabel="as a fraction of the baseline's")
        axes.margins(x=0.2, y=0.02)
    panels[0].set_yticks(rows, [f"{r['name']}, batch {r['batch']}" for r in steps])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=120)


def write_tables(measured: Record, page: Path) -> None:
    """A part of the page that has no results says so, rather than keep another run's."""
    absent = {name: f"Not measured. `python -m bench.run {name}` does that." for name in _ROWS}
    publish(page, absent | parts(measured) if page.exists() else parts(measured))


def write_chart(measured: Record, page: Path) -> None:
    steps = measured.get("recipes", []) + measured.get("training", [])
    if steps and find_spec("matplotlib"):
        chart(steps, page.with_suffix(".png"))
    elif steps:
        print("Skipped the chart, which needs matplotlib")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=Path("reports/speed.json"))
    parser.add_argument("page", type=Path, nargs="?", help=f"default: docs/speed.md, with {KEPT}")
    arguments = parser.parse_args()
    if not arguments.results.is_file():
        parser.error(f"there is no {arguments.results}; `python -m bench.run` makes one")
    text, page = arguments.results.read_text(), arguments.page or Path("docs/speed.md")
    write_tables(measured := json.loads(text), page)
    write_chart(measured, page)
    if not arguments.page:
        KEPT.write_text(text)
