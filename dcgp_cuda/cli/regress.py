"""`dcgp regress`"""

import functools
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from ..data import Table
from ..errors import Notice
from ..tables import fit
from ..tables.regressor import Regressor
from ..tables.settings import RegressionSettings
from ..training import distributed, reporting, storage
from ..training.run_folder import RunFolder
from . import options, progress, results

_SCORED_ROWS = 10_000  # of the training table, where there is no other
_SUITED = dict.fromkeys(
    ("width", "inducing", "samples", "kl_weight", "steps"), "suited to the table"
)
_setting = functools.partial(options.setting, RegressionSettings().flat() | _SUITED)


def _resumed_inputs(out: Path | None) -> tuple[str, ...]:
    if not (out and (checkpoint := RunFolder(out).checkpoint).exists()):
        return ()
    return storage.read(checkpoint, [Regressor])[0].inputs


def regress(
    context: typer.Context,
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
    side_layer: Annotated[int | None, _setting("side_layer", "That hidden layer, from 1")] = None,
    layers: Annotated[int | None, _setting("layers", "GP layers; 0 is the exact GP")] = None,
    width: Annotated[int | None, _setting("width", "Outputs of a hidden layer")] = None,
    inducing: Annotated[int | None, _setting("inducing", "Inducing points in a layer")] = None,
    batch_size: Annotated[int | None, _setting("batch_size", "Rows in a step")] = None,
    samples: Annotated[int | None, _setting("samples", "Weighted draws for each row")] = None,
    learning_rate: Annotated[float | None, _setting("learning_rate", "Adam's")] = None,
    kl_weight: Annotated[float | None, _setting("kl_weight", "1 is the plain ELBO")] = None,
    steps: Annotated[int | None, _setting("steps", "The length of the run")] = None,
    minutes: Annotated[float | None, _setting("minutes", "Its length in time instead")] = None,
    validation: Annotated[float | None, _setting("validation", "A share to hold out")] = None,
    seed: Annotated[int | None, _setting("seed", "For the start, batches and draws")] = None,
    device: options.Device = None,
    resume: options.Resume = False,
    tensorboard: options.TensorBoard = False,
    as_json: options.Json = False,
) -> None:
    """Fit a deep GP to a table."""
    settings = options.settings_from(context, Regressor, RegressionSettings())
    keep = [*(keep or ()), *(_resumed_inputs(out) if resume else ())]
    with progress.when_slow("Reading"):
        table = Table.read(source, target, side=side or (), ignore=ignore or (), keep=keep)
        scored = (
            Table.read(test, target, inputs=table.inputs) if test else table.sample(_SCORED_ROWS, 0)
        )
    with reporting.display(stderr=as_json) as reporter:
        regressor = fit.regress(
            table,
            out,
            settings,
            device=device,
            resume=resume,
            tensorboard=tensorboard,
            reporter=reporter,
        )
    if not distributed.is_leader():
        return
    news = sys.stderr if as_json else sys.stdout
    if out:
        print(f"Saved the model in {out}", file=news)
    with warnings.catch_warnings(), progress.when_slow("Scoring") as share_done:
        if not test:
            print(f"Without --test, these scores are of {len(scored):,} training rows", file=news)
            warnings.simplefilter("ignore", Notice)  # which would say the same
        scores = regressor.scores(scored, progress=share_done)
    results.show(scores, as_json)
