"""The commands that use a trained model, of either kind."""

import io
import json
import sys
from pathlib import Path
from typing import Annotated, Any, TextIO

import numpy as np
import torch
import typer

from ..data import Split, Streamed, Table, csv_file
from ..errors import InputError, require_extra
from ..images import metrics
from ..images.classifier import Classifier
from ..loading import load
from ..models.convolutional import PREDICTION_SAMPLES, Prediction
from ..tables.regressor import DRAWS, Regressor
from ..training import storage
from ..training.run_folder import RunFolder
from . import csv_output
from .options import DATA_HELP, Device, Json, Run

_HELP = f"{DATA_HELP}. For a regression model, a CSV file"
_SAMPLES = f"Draws through the hidden layers  [default: {PREDICTION_SAMPLES}; {DRAWS} for a table]"
Samples = Annotated[int | None, typer.Option(help=_SAMPLES, min=1)]
_LINES = {
    "accuracy": "Test accuracy: {accuracy:.2%} of {count:,} images",
    "nll": "Negative log likelihood: {nll:.4f}",
    "ece": "Calibration error: {ece:.4f}",
    "auroc": "AUROC against the unfamiliar images: {auroc:.4f}",
    "rmse": "RMSE: {rmse}",
    "log_density": "Mean log density: {log_density:.4f}",
}


def show(scores: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(scores))
        return
    if "rmse" in scores:
        scores = scores | {"rmse": ", ".join(f"{n:.5g}" for n in np.atleast_1d(scores["rmse"]))}
    print("\n".join(line.format(**scores) for key, line in _LINES.items() if key in scores))


def _noted(images: Split | Streamed) -> Split | Streamed:
    for note in images.notes:
        print(note, file=sys.stderr)
    return images


def _table(regressor: Regressor, source: str) -> Table:
    return Table.read(source, regressor.main_targets, inputs=regressor.inputs)


def evaluate(
    run: Run,
    source: Annotated[str, typer.Argument(metavar="DATA", help=_HELP)],
    ood: Annotated[
        str | None, typer.Option(metavar="DATA", help="Unfamiliar images, for an AUROC")
    ] = None,
    as_json: Json = False,
    samples: Samples = None,
    device: Device = None,
) -> None:
    """Score a model on DATA's test part, or on the pictures that training held out."""
    model = load(run, device)
    if isinstance(model, Regressor):
        if ood:
            raise InputError(f"--ood is for classifiers, and {run} holds a regression model")
        show(model.scores(_table(model, source), samples or DRAWS), as_json)
        return
    familiar = _noted(model.test_part(source))
    unfamiliar = _noted(model.unlabelled(ood)) if ood else None
    show(metrics.evaluate(model, familiar, unfamiliar, samples or PREDICTION_SAMPLES), as_json)


def _classify(classifier: Classifier, sources: list[str], samples: int, file: TextIO) -> None:
    parts = [_noted(classifier.unlabelled(source)) for source in sources]
    names = [
        str(name)
        for source, part in zip(sources, parts, strict=True)
        for name in (
            (f"{source}:{index}" for index in range(len(part)))
            if part.names is None
            else part.names
        )
    ]
    indexed = len(parts) == 1 and parts[0].names is None
    each = (classifier.predict(part, samples) for part in parts)
    prediction = Prediction(*map(torch.cat, zip(*each, strict=True)))
    csv_output.write_predictions(file, prediction, classifier.classes, None if indexed else names)


def _forecast(regressor: Regressor, sources: list[str], samples: int, file: TextIO) -> None:
    names = regressor.inputs
    x = np.concatenate([csv_file.Header.find(Path(path), names).read(names) for path in sources])
    forecast, interval = regressor.predict_with_quantiles(x, (0.025, 0.975), samples)
    csv_output.write_forecast(file, forecast, interval, regressor.targets)


def predict(
    run: Run,
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="Pictures, folders, .npy arrays, DATA or CSV files"
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(help="A .csv file  [default: standard output]")
    ] = None,
    samples: Samples = None,
    device: Device = None,
) -> None:
    """Write CSV: each image's label, probabilities and entropy, or each row's mean and spread."""
    if out and (out.suffix.lower() != ".csv" or not out.parent.is_dir()):
        raise InputError(f"--out must be a .csv file in a folder that exists; found {out}")
    if out and out.resolve() in [Path(source).resolve() for source in sources]:
        raise InputError(f"--out would overwrite the input {out}")
    model, text = load(run, device), io.StringIO()
    if isinstance(model, Regressor):
        _forecast(model, sources, samples or DRAWS, text if out else sys.stdout)
    else:
        _classify(model, sources, samples or PREDICTION_SAMPLES, text if out else sys.stdout)
    if out:
        storage.write_atomically(out, text.getvalue().encode())


def plot(
    run: Run,
    source: Annotated[str | None, typer.Argument(metavar="[DATA]", help=_HELP)] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder  [default: plots, beside the model]")
    ] = None,
) -> None:
    """Draw the training curves and the layers and, with DATA, the predictions for its test part."""
    require_extra("plot", "matplotlib", "umap")
    from .. import plots

    model, folder = load(run, "cpu"), RunFolder(run if run.is_dir() else run.parent)
    data: Table | Split | Streamed | None = None
    if source:
        is_table = isinstance(model, Regressor)
        data = _table(model, source) if is_table else _noted(model.test_part(source))
    records = folder.records() if run.is_dir() else []
    for path in plots.write_all(model, records, data, out or folder.path / "plots"):
        print(path)
