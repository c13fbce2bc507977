"""Fills pages with the tables and the chart of a benchmark's results, and with nothing else."""

import argparse
import json
import math
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

from ..markdown import publish, table
from .measure import ONNX, OURS, PEAK, Record, fastest, is_mixed
from .timing import STEADY, Ratio, ratio

KEPT = Path("bench/results/speed.json")  # what docs/speed.md and README.md show
Row = dict[str, object]
_MAIN_STEPS = "recipes", "paper"


def _with_spread(found: Ratio, form: str = "{:.2f}×") -> str:
    """The spread is a fraction of the ratio. A star marks a ratio that did not become steady."""
    spread = f" ±{math.ceil(100 * found.spread)}%" if math.isfinite(found.spread) else ""
    return form.format(found.value) + spread + "\\*" * (found.spread > STEADY)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _ms(result: Record) -> float:
    return 1e3 * geometric_mean(result["seconds"])


def _pair(record: Record, mixed: bool = False) -> tuple[Record, Record]:
    """Give the fastest of ours and of the baselines, each with its name."""
    results = record["results"]
    ours, rival = (fastest(results, side, mixed) for side in (True, False))
    return results[ours] | {"name": ours}, results[rival] | {"name": rival}


def _gain(ours: Record, rival: Record) -> str:
    return _with_spread(ratio(rival["seconds"], ours["seconds"]), "**{:.2f}×**")


def _race_rows(record: Record) -> Iterator[Row]:
    """One row for float32 and, if mixed precision was timed, one for the fastest of all."""
    has_mixed = any(map(is_mixed, record["results"]))
    for mixed in (False, True)[: 1 + has_mixed]:
        ours, rival = _pair(record, mixed)
        how = ours["name"].removeprefix(OURS).strip()
        yield {
            "Case": record["name"] + ", mixed precision" * mixed,
            "Batch": f"{record['batch']:,}",
            "Fused, ms": _number(_ms(ours)) + f" ({how})" * bool(how),
            "A second": f"{1e3 * record['batch'] / _ms(ours):,.0f}",
            "Fastest baseline, ms": f"{_number(_ms(rival))} ({rival['name']})",
            "Speed-up": _gain(ours, rival),
            "MB of both": " / ".join(_number(e["mb"]) if "mb" in e else "–" for e in (ours, rival)),
        }


def _prediction_rows(record: Record) -> Iterator[Row]:
    for row in _race_rows(record):
        if onnx := record["results"].get(ONNX):
            slower = ratio(onnx["seconds"], _pair(record)[0]["seconds"])
            row["The ONNX file takes"] = _with_spread(slower)
        yield row


def _peak_rows(record: Record) -> Iterator[Row]:
    if peak := record["results"].get(PEAK):
        # Seconds for each operation, round by round
        least = [seconds / record["peak_flop"] for seconds in peak["seconds"]]
        ours, rival = ([s / record["flop"] for s in each["seconds"]] for each in _pair(record))
        yield {
            "Case": record["name"],
            "Batch": record["batch"],
            "MFLOP for an image": _number(1e-6 * record["flop"] / record["batch"]),
            "The peak, GFLOP/s": _number(1e-9 / geometric_mean(least)),
            "Fused, of the peak": _with_spread(ratio(least, ours), "{:.0%}"),
            "Fastest baseline": _with_spread(ratio(least, rival), "{:.0%}"),
        }


def _busy_rows(record: Record) -> Iterator[Row]:
    (_, one), *others = record["times"].items()
    gains = {scene: ratio(one, seconds) for scene, seconds in others}
    # Amdahl's law: n threads take s + (1 − s) / n of one thread's time.
    serial = min(max(2 / gains[others[0][0]].value - 1, 0), 1)
    yield {
        "Speed, against one thread alone": record["name"],
        **{scene: _with_spread(gain) for scene, gain in gains.items()},
        "Serial share": f"{serial:.0%}",
        "Estimate for 16 cores": f"{1 / (serial + (1 - serial) / 16):.1f}×",
    }


def _covariance_rows(record: Record) -> Iterator[Row]:
    (first, usual), *others = record["times"].items()
    for option, seconds in others:
        yield {
            f"A step, {record['name']}, batch {record['batch']}": f"`{option}`",
            f"Its time, against `{first}`": _with_spread(ratio(seconds, usual)),
        }


def _anatomy_rows(record: Record) -> Iterator[Row]:
    yield {
        "Case": record["name"],
        "Torch operators": record["torch_operators"],
        "Allocations": record["allocations"],
        "Calls of our kernels": record["native_calls"],
        "Time in those": f"{record['native_share']:.0%}",
    }


def _workspace_rows(record: Record) -> Iterator[Row]:
    passes = "both" if record["backward"] else "`no_grad`"
    yield {"Operator": record["name"], "Passes": passes, "MB": record["mb"]}


def _summary_rows(record: Record, work: str) -> Iterator[Row]:
    """The README's few columns, from the same cells as the full tables."""
    for row in _race_rows(record):
        yield {
            "Work": f"{work}: {row['Case']}",
            **{column: row[column] for column in ("Batch", "Fused, ms", "Speed-up", "MB of both")},
        }


_ROWS: dict[str, Callable[[Record], Iterable[Row]]] = {  # where they are not those of a race
    "prediction": _prediction_rows,
    "busy": _busy_rows,
    "covariances": _covariance_rows,
    "anatomy": _anatomy_rows,
    "workspace": _workspace_rows,
}


def _table(rows: list[Row]) -> str:
    columns = dict.fromkeys(column for row in rows for column in row)
    return table("|".join(columns), ([row.get(column, "–") for column in columns] for row in rows))


def _main_steps(measured: Record) -> list[Record]:
    return [record for section in _MAIN_STEPS for record in measured.get(section, [])]


def parts(measured: Record) -> dict[str, str]:
    """Give each table for which there are results, by the name of its place on a page."""
    sections = {name: records for name, records in measured.items() if name != "machine"}
    rows = {
        name: [row for record in records for row in _ROWS.get(name, _race_rows)(record)]
        for name, records in sections.items()
    }
    rows["peak"] = [row for record in _main_steps(measured) for row in _peak_rows(record)]
    text = "Measured on {device}: {cpu}, {backend} kernels, torch {torch}."
    made = {name: _table(each) for name, each in rows.items() if each}
    return {"machine": text.format(**measured["machine"])} | made


def summary(measured: Record) -> dict[str, str]:
    """Give the parts for the README."""
    works = {"Training step": _main_steps(measured), "Prediction": measured.get("prediction", [])}
    rows = [row for work in works for record in works[work] for row in _summary_rows(record, work)]
    return parts(measured) | ({"speed": _table(rows)} if rows else {})


def chart(steps: list[Record], path: Path) -> None:
    """Draw the time and the memory of each step in float32, beside the fastest baseline's."""
    from matplotlib.figure import Figure

    figure = Figure((10, 1.3 + 0.45 * len(steps)), layout="constrained")
    panels, pairs = figure.subplots(1, 2, sharey=True), [_pair(record) for record in steps]
    sides = ("fastest baseline", 1, "0.65", -0.2), ("fused", 0, "C0", 0.2)
    measures = ("Time of a step", "ms", _ms), ("Peak memory", "MB", lambda result: result["mb"])
    for axes, (title, unit, amount) in zip(panels, measures, strict=True):
        for name, side, colour, offset in sides:
            fractions = [amount(pair[side]) / amount(pair[1]) for pair in pairs]
            places = [row + offset for row in range(len(pairs))]
            bars = axes.barh(places, fractions, 0.4, color=colour, label=name)
            labels = [f"{_number(amount(pair[side]))} {unit}" for pair in pairs]
            axes.bar_label(bars, labels, fontsize=8, padding=2)
        axes.set(title=title, xlabel="as a fraction of the baseline's")
        axes.margins(x=0.2, y=0.02)
    panels[0].set_yticks(range(len(steps)), [f"{r['name']}, batch {r['batch']}" for r in steps])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=120)


def write_chart(measured: Record, page: Path) -> dict[str, str]:
    """Draw the chart beside a page, and give the part that shows it."""
    if not (steps := _main_steps(measured)):
        return {}
    if not find_spec("matplotlib"):
        print("Skipped the chart, which needs matplotlib")
        return {}
    chart(steps, path := page.with_suffix(".png"))
    return {"chart": f"![Time and peak memory of a training step]({path.name})"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=Path("reports/speed.json"))
    usual = f"default: docs/speed.md and README.md, with a copy of the results in {KEPT}"
    parser.add_argument("page", type=Path, nargs="?", help=usual)
    arguments = parser.parse_args()
    if not arguments.results.is_file():
        parser.error(f"there is no {arguments.results}; `python -m bench.run` makes one")
    text, page = arguments.results.read_text(), arguments.page or Path("docs/speed.md")
    measured = json.loads(text)
    # A place that has no results says so, rather than keep another run's.
    publish(page, parts(measured) | write_chart(measured, page), absent="Not measured.")
    if not arguments.page:
        publish(Path("README.md"), summary(measured))
        KEPT.write_text(text)
