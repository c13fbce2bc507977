"""Tables and a chart from the benchmark's JSON."""

import json
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

from ..markdown import publish, table
from .measure import Record

EAGER, OURS = ("reference", "unfold", "conv2d"), ("fused", "default")


def _fused(record: Record) -> Record:
    return record["results"].get("fused graph") or record["results"]["fused"]


def _fastest(
    record: Record, among: Callable[[str], bool] = lambda name: True
) -> tuple[str, Record]:
    rivals = [
        (name, result)
        for name, result in record["results"].items()
        if not name.startswith(OURS) and among(name)
    ]
    return min(rivals, key=lambda item: item[1]["ms"])


def _eager(record: Record) -> Record:
    return _fastest(record, EAGER.__contains__)[1]


def _ratio(record: Record) -> float:
    return _fastest(record)[1]["ms"] / _fused(record)["ms"]


def _time(result: Record) -> str:
    ms, spread = result["ms"], (result["most_ms"] - result["least_ms"]) / result["ms"] / 2
    return f"{ms:,.{0 if ms >= 100 else 1 if ms >= 1 else 3}f}" + (
        f" ±{spread:.0%}" if spread else ""
    )


def _share(record: Record, gflops: float) -> float:
    return record["flops"] / _fused(record)["ms"] / 1e6 / gflops


def _label(record: Record) -> str:
    if "operator" in record:
        return "{operator}, {model} layer {layer}, N = {images}".format(**record)
    if "," not in record["layers"]:
        return record["name"]
    return "{name}, {covariance}, {draws} draw".format(**record) + "s" * (record["draws"] > 1)


def _comparison(
    records: list[Record], gflops: float, label: Callable[[Record], str] = _label
) -> str:
    rows = []
    for record in records:
        (name, best), fused, eager = _fastest(record), _fused(record), _eager(record)
        ours = _time(fused) + " (graph)" * ("fused graph" in record["results"])
        times = ours, _time(eager), f"{_time(best)} ({name})", f"**{_ratio(record):.2f}×**"
        memory = " / ".join(
            f"{each['mb']:,.{int(each['mb'] < 10)}f}" for each in (fused, eager, best)
        )
        rows.append([label(record), *times, memory, f"{_share(record, gflops):.0%}"])
    return table(
        "Case|Fused, ms|Eager, ms|Fastest baseline, ms|Speed-up|MB of the three|Of peak",
        rows,
    )


def _summary(values: list[float]) -> str:
    return f"{geometric_mean(values):.2f}× ({min(values):.2f}× to {max(values):.2f}×)"


def _shares(values: list[float]) -> str:
    return f"{geometric_mean(values):.0%} of peak ({min(values):.0%} to {max(values):.0%})"


def _memory(records: list[Record]) -> str:
    last = records[-1]
    fused, fastest, eager = (each["mb"] for each in (_fused(last), _fastest(last)[1], _eager(last)))
    return (
        f"{fused:,.0f} MB: {fused / fastest:.1%} of the fastest baseline's, "
        f"{fused / eager:.1%} of eager's"
    )


def _headline(found: Record) -> list[tuple[str, str]]:
    """The rows for which there are cases so far."""
    operators, steps = found.get("operators", []), found.get("training", [])
    cifar = [r for r in operators if "reference" in r["results"] and "cifar" in r["model"]]
    large = [r for r in operators if r["operator"].startswith("cond") and r["inducing"] == 384]
    rows: list[tuple[str, Callable[[list], str], list]] = [
        ("Operators against the fastest baseline", _summary, [*map(_ratio, operators)]),
        (
            "Operators against `reference`, CIFAR-10 shapes",
            _summary,
            [r["results"]["reference"]["ms"] / _fused(r)["ms"] for r in cifar],
        ),
        (
            "`patch_conditional` at M = 384",
            _shares,
            [_share(record, found["gflops"]) for record in large],
        ),
        *(
            (
                f"Step against the fastest baseline, {kind} covariance",
                _summary,
                [_ratio(record) for record in steps if record["covariance"] == kind],
            )
            for kind in ("diagonal", "full")
        ),
        (
            "Step against eager PyTorch",
            _summary,
            [_eager(r)["ms"] / _fused(r)["ms"] for r in steps],
        ),
        *((f"Peak memory of a step: {_label(last)}", _memory, [last]) for last in steps[-1:]),
        (
            "Step on two threads against one",
            _summary,
            [_thread_gain(record) for record in found.get("threads", []) if "results" in record],
        ),
    ]
    return [(what, summarise(values)) for what, summarise, values in rows if values]


def _thread_gain(record: Record) -> float:
    return record["results"]["1"]["ms"] / record["results"]["2"]["ms"]


def _thread_row(record: Record) -> tuple[str, ...]:
    if "results" in record:
        times = map(_time, record["results"].values())
        return _label(record), *times, f"{_thread_gain(record):.2f}×"
    one, two = record["rates"]
    return (
        "The best matrix product",
        f"{one:.0f} GFLOP/s",
        f"{two:.0f} GFLOP/s",
        f"{two / one:.2f}×",
    )


def parts(found: Record) -> dict[str, str]:
    machine, gflops = found["machine"], found["gflops"]
    made = {
        "machine": "Measured on {device}: {cpu}, {backend} kernels, torch {torch}. ".format(
            **machine
        )
        + f"The best matrix-multiply rate, called peak below, was {gflops:,.0f} GFLOP/s.",
        "headline": table("What|Geometric mean (range)", _headline(found)),
    }
    for name in "operators", "training", "prediction":
        made[name] = _comparison(found.get(name, []), gflops)
    made["scaling"] = _comparison(
        found.get("scaling", []),
        gflops,
        lambda r: f"batch {r['batch']}, {r['image'][1]}×{r['image'][2]}, M = {r['inducing']}",
    )
    made["workspace"] = table(
        "Operator|Passes|MB",
        [
            (r["operator"], "both" if r["backward"] else "`no_grad`", r["mb"])
            for r in found.get("workspace", [])
        ],
    )
    made["recipes"] = table(
        "Model|The paper's, eager, ms|The paper's, fused, ms|Ours, ms|Against eager",
        [
            (
                r["name"],
                _time(_eager(r)),
                _time(_fused(r)),
                _time(ours),
                f"{_eager(r)['ms'] / ours['ms']:.0f}×",
            )
            for r in found.get("recipes", [])
            for ours in [r["results"].get("default graph") or r["results"]["default"]]
        ],
    )
    for name in "keops", "gpflow":
        made[name] = table(
            "Case|Fused, ms|Peer|Peer, ms|Speed-up",
            [
                (
                    r["case"],
                    _time(_fused(r)),
                    r["peer"],
                    _time(r["results"]["peer"]),
                    f"{_ratio(r):.1f}×",
                )
                for r in found.get(name, [])
            ],
        )
    made["threads"] = table(
        "Case|One thread, ms|Two, ms|Gain", map(_thread_row, found.get("threads", []))
    )
    found = found | {"headline": _headline(found)}
    return {name: text for name, text in made.items() if found.get(name)}


def chart(steps: list[Record], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    pickers = {
        "eager PyTorch": _eager,
        "fastest baseline": lambda r: _fastest(r)[1],
        "fused": _fused,
    }
    for axes, key, title in zip(
        panels, ("ms", "mb"), ("Time of a step", "Peak memory"), strict=True
    ):
        for offset, ((name, pick), colour) in enumerate(
            zip(pickers.items(), ("0.75", "0.45", "C0"), strict=True)
        ):
            places = [row + 0.28 * (offset - 1) for row in range(len(steps))]
            bars = axes.barh(
                places,
                [pick(r)[key] / _eager(r)[key] for r in steps],
                0.28,
                color=colour,
                label=name,
            )
            axes.bar_label(
                bars,
                [f"{pick(r)[key]:,.0f} {'ms' if key == 'ms' else 'MB'}" for r in steps],
                fontsize=6,
                padding=2,
            )
        axes.set(title=title, xlabel="as a share of eager PyTorch's", xlim=(0, 1.2))
    panels[0].set_yticks(range(len(steps)), [_label(record) for record in steps])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=120)


def write_tables(found: Record, page: Path) -> None:
    publish(page, parts(found))


def write_chart(found: Record, page: Path) -> None:
    if found.get("training") and find_spec("matplotlib"):
        chart(found["training"], page.with_suffix(".png"))
    elif found.get("training"):
        print("Skipped the chart, which needs matplotlib")


def main() -> None:
    found, page = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    write_tables(found, page)
    write_chart(found, page)
