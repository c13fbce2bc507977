"""Regression with default settings, beside the exact GP and GPyTorch's deep GP.

    python -m bench.regression METHOD FOLDER    # deep, exact or gpytorch
    python -m bench.regression memory
    python -m bench.regression report           # rewrites the tables in docs/regression-results.md

FOLDER has concrete.csv, energy.csv and kin8nm.csv, each with a target `y`, and test_splits.json,
which lists the test rows of each set's splits. Finished fits are kept, so a run can be continued.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import datasets

from dcgp_cuda import RegressionSettings, Table, regress

from .. import markdown

RESULTS = Path(__file__).parents[1] / "results"
PAGE = Path(__file__).parents[2] / "docs" / "regression-results.md"
SPLITS, _MAX_EXACT_ROWS = 5, 2000


def _gpytorch(table: Table) -> Any:
    from .gpytorch_deep_gp import Fitted

    return Fitted(table)


METHODS: dict[str, tuple[str, Callable[[Table], Any]]] = {
    "deep": ("Deep GP", lambda table: regress(table, device="cpu")),
    "gpytorch": ("GPyTorch's deep GP", _gpytorch),
    "exact": (
        "Exact GP",
        lambda table: regress(table, None, RegressionSettings(layers=0), device="cpu"),
    ),
}


def _splits(folder: Path) -> Iterator[tuple[str, Table, Table]]:
    tests = json.loads((folder / "test_splits.json").read_text())
    for name in "concrete", "energy", "kin8nm":
        table = Table.read(folder / f"{name}.csv", "y")
        for index, rows in enumerate(tests[name][:SPLITS]):
            held = np.isin(np.arange(len(table)), rows)
            yield f"{name}/{index}", table[~held], table[held]
    untuned = {  # no setting was chosen on these
        "diabetes": (datasets.load_diabetes(return_X_y=True), 0.25),
        "friedman2": (datasets.make_friedman2(2500, noise=125, random_state=0), 0.8),
        "friedman3": (datasets.make_friedman3(2500, noise=0.1, random_state=0), 0.8),
    }
    for name, (arrays, fraction) in untuned.items():
        yield f"{name}/0", *Table.of(*arrays).hold_out(fraction, seed=0)


def _path(name: str) -> Path:
    return RESULTS / f"regression-{name}.json"


def measure(method: str, folder: Path) -> None:
    fits = json.loads(_path(method).read_text()) if _path(method).exists() else {}
    for key, train, test in _splits(folder):
        if key in fits or (method == "exact" and len(train) > _MAX_EXACT_ROWS):
            continue
        began = time.perf_counter()
        model = METHODS[method][1](train)
        fits[key] = {"seconds": time.perf_counter() - began} | model.scores(test)
        print(key, fits[key], flush=True)
        _path(method).write_text(json.dumps(fits, indent=1) + "\n")


def memory() -> None:
    """The peak memory of the whole command, reading and scoring included."""
    fits = {}
    for rows in 10_000, 100_000, 1_000_000:
        with tempfile.TemporaryDirectory() as folder:
            table, header = Path(folder) / "t.csv", ",".join([*"abcdefgh", "y"])
            values = np.column_stack(datasets.make_friedman1(rows, 8, noise=1, random_state=0))
            np.savetxt(table, values, "%.6g", ",", header=header, comments="")
            command = [sys.executable, "-m", "dcgp_cuda", "regress", str(table), "--json"]
            command += ["--target", "y", "--steps", "500", "--device", "cpu"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
                scores = json.loads(child.stdout.read())
                peak = os.wait4(child.pid, 0)[2].ru_maxrss * 1024
        if not scores["rmse"] < 1.2:
            raise SystemExit(f"{rows} rows with a noise of 1 were fitted badly: {scores}")
        fits[rows] = {"table_bytes": values.nbytes, "peak_bytes": peak, **scores}
    _path("memory").write_text(json.dumps(fits, indent=1) + "\n")


def report() -> None:
    rows = []
    results = {method: json.loads(_path(method).read_text()) for method in METHODS}
    for name in dict.fromkeys(key.split("/")[0] for key in results["deep"]):
        for method, (title, _) in METHODS.items():
            if fits := [fit for key, fit in results[method].items() if key.startswith(f"{name}/")]:
                log, rmse, seconds = (
                    np.array([fit[key] for fit in fits])
                    for key in ("log_density", "rmse", "seconds")
                )
                error = f" ± {log.std(ddof=1) / len(log) ** 0.5:.2f}" if len(log) > 1 else ""
                cells = f"{log.mean():.2f}{error}", f"{rmse.mean():.3g}", f"{seconds.max():.1f}"
                rows.append((name if method == "deep" else "", title, *cells))
    sizes = [
        (f"{int(count):,}", *(f"{fit[key] / 1e6:.0f} MB" for key in ("table_bytes", "peak_bytes")))
        for count, fit in json.loads(_path("memory").read_text()).items()
    ]
    parts = {
        "tables": markdown.table("Table|Model|Test log density|RMSE|Slowest fit, s", rows),
        "memory": markdown.table("Rows|The table, in float64|Peak memory", sizes),
    }
    markdown.publish(PAGE, parts)


def main() -> None:
    match sys.argv[1:]:
        case [method, folder] if method in METHODS:
            measure(method, Path(folder))
        case ["memory"]:
            memory()
        case ["report"]:
            report()
        case _:
            sys.exit(__doc__)
