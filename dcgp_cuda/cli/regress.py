"""`dcgp regress`"""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from ..data import Table
from ..errors import Notice
from ..runs import storage
from ..runs.folder import RunFolder
from ..tables.regress import regress as fit_table
from ..tables.regressor import Regressor
from ..tables.settings import RegressionSettings
from ..training import distributed, reporting
from . import options, progress, results

_SCORED_ROWS = 10_000  # of the training table, where there is no other


def _resumed_inputs(out: Path | None) -> tuple[str, ...]:
    if not (out and (checkpoint := RunFolder(out).checkpoint).exists()):
        return ()
    return storage.read(checkpoint, [Regressor]).predictor.inputs


@options.with_settings(RegressionSettings)
def regress(
    source: Annotated[Path, typer.Argument(metavar="TRAIN.csv", help="Numbers under a header")],
    target: Annotated[list[str], options.columns("What to predict")],
    test: Annotated[Path | None, typer.Option(help="A table to score the model on")] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder to write")] = None,
    ignore: Annotated[list[str] | None, options.columns("A column that is no input")] = None,
    keep: Annotated[
        list[str] | None, options.columns("An input, though it counts the rows")
    ] = None,
    side: Annotated[
        list[str] | None, options.columns("An output of a hidden layer's side node")
    ] = None,
    device: options.Device = None,
    resume: options.Resume = False,
    tensorboard: options.TensorBoard = False,
    as_json: options.Json = False,
    **given: Any,
) -> None:
    """Fit a deep GP to a table."""
    settings = options.settings_from(given, Regressor, out if resume else None)
    keep = [*(keep or ()), *(_resumed_inputs(out) if resume else ())]
    with progress.when_slow("Reading"):
        table = Table.read(source, target, side=side or (), ignore=ignore or (), keep=keep)
        scored = (
            Table.read(test, target, inputs=table.inputs) if test else table.sample(_SCORED_ROWS, 0)
        )
    with reporting.display(stderr=as_json) as reporter:
        regressor = fit_table(
            table,
            out,
            settings,
            device=device,
            resume=resume,
            tensorboard=tensorboard,
            reporter=reporter,
        )
    if not distributed.is_rank_zero():
        return
    news = sys.stderr if as_json else sys.stdout
    if out:
        print(f"Saved the model in {out}", file=news)
    with warnings.catch_warnings(), progress.when_slow("Scoring") as fraction_done:
        if not test:
            print(f"Without --test, these scores are of {len(scored):,} training rows", file=news)
            warnings.simplefilter("ignore", Notice)  # which would say the same
        scores = regressor.scores(scored, progress=fraction_done)
    results.show(scores, as_json)
