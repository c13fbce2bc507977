"""The commands that use a trained model, of either kind."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ..errors import InputError, require_extra
from ..images.model import ImageModel
from ..loading import load
from ..runs.folder import RunFolder
from ..runs.predictor import Predictor
from . import csv_output
from .options import DATA_HELP, Device, Json, Run, columns
from .progress import when_slow

_HELP = f"{DATA_HELP}. For a model of a table, a CSV file"
_SAMPLES = (
    "Samples through the hidden layers. With 0, a model of images passes their means on  "
    "[default: what training chose]"
)
Samples = Annotated[int | None, typer.Option(help=_SAMPLES, min=0)]
Target = Annotated[list[str] | None, columns("In a table of file names, if not as in training")]
_LINES = {
    "accuracy": "Test accuracy: {accuracy:.2%} of {count:,} images",
    "nll": "Negative log likelihood: {nll:.4f}",
    "ece": "Calibration error: {ece:.4f}",
    "auc": "AUC: {auc:.4f}",
    "rmse": "RMSE: {rmse}",
    "log_density": "Mean log density: {log_density:.4f}",
    "coverage": "The 95% intervals hold {coverage:.1%}",
    "elbo": "ELBO for each training image: {elbo:.4f} ± {elbo_se:.4f}",
    "unfamiliar": "Flagged as unfamiliar: {unfamiliar:,} of {count:,} images",
    "auroc": "AUROC against the --ood images: {auroc:.4f}",
    "ood_unfamiliar": "Flagged among those: {ood_unfamiliar:,} of {ood_count:,}",
}


def show(scores: dict[str, Any], as_json: bool) -> None:
    """Print a model's scores, as lines of text or as one JSON object."""
    if as_json:
        print(json.dumps(scores))
        return
    if "rmse" in scores:
        scores = scores | {"rmse": ", ".join(f"{n:.5g}" for n in np.atleast_1d(scores["rmse"]))}
    for key, line in _LINES.items():
        if scores.get(key) is not None:
            print(line.format(**scores))
    if "per_class" in scores:
        print("Precision  Recall  Images  Class")
        for label, each in scores["per_class"].items():
            fractions = (each[key] for key in ("precision", "recall"))
            precision, recall = (
                "-" if fraction is None else f"{fraction:.1%}" for fraction in fractions
            )
            print(f"{precision:>9}  {recall:>6}  {each['count']:6,}  {label}")


def _test_part(model: Predictor, source: str, target: list[str] | None) -> Any:
    if target and isinstance(model, ImageModel):
        model.input_spec.reading["target"] = target
    elif target:
        raise InputError("--target is for models of images; one of a table knows its columns")
    return model.test_part(source)


def evaluate(
    run: Run,
    source: Annotated[str, typer.Argument(metavar="DATA", help=_HELP)],
    ood: Annotated[
        str | None, typer.Option(metavar="DATA", help="Unfamiliar images, for an AUROC")
    ] = None,
    target: Target = None,
    as_json: Json = False,
    samples: Samples = None,
    device: Device = None,
) -> None:
    """Score a model on DATA's test part, or on the pictures that training held out."""
    model = load(run, device)
    with when_slow("Scoring") as progress:
        scores = model.scores(
            _test_part(model, source, target), samples, ood=ood, progress=progress
        )
    show(scores, as_json)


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
    novelty: Annotated[
        bool, typer.Option(help="Score how unfamiliar each image is, and distrust the strangest")
    ] = True,
    device: Device = None,
) -> None:
    """Write CSV: each input's label and probabilities, or its mean and spread."""
    if out and out.resolve() in [Path(source).resolve() for source in sources]:
        raise InputError(f"--out would overwrite the input {out}")
    if out:
        csv_output.check_destination(out)
    model = load(run, device)
    with when_slow("Predicting") as progress:
        table = model.tabulate(sources, samples, progress, novelty)
    if out:
        with when_slow("Writing") as progress:
            csv_output.save(out, table, progress)
    else:
        csv_output.write(sys.stdout, table)


def plot(
    run: Run,
    source: Annotated[str | None, typer.Argument(metavar="[DATA]", help=_HELP)] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder  [default: plots, beside the model]")
    ] = None,
    umap: Annotated[
        bool, typer.Option("--umap", help="Embed by UMAP, which takes a minute or more")
    ] = False,
    target: Target = None,
) -> None:
    """Draw the training curves and the layers and, with DATA, the predictions for its test part."""
    require_extra("plot", "matplotlib", *["umap"] * umap)
    from .. import plots

    model, folder = load(run, "cpu"), RunFolder(run if run.is_dir() else run.parent)
    data = _test_part(model, source, target) if source else None
    records = folder.records() if run.is_dir() else []
    for path in plots.write_all(model, records, data, out or folder.path / "plots", umap):
        print(path)


def export(
    run: Run,
    out: Annotated[Path, typer.Option(help="The .onnx file to write")],
    samples: Samples = None,
    novelty: Annotated[
        bool, typer.Option(help="Include the novelty score, and its effect on the predictions")
    ] = True,
) -> None:
    """Write a model of images as one ONNX file, from raw pixels to its predictions."""
    require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
    from ..export import save_onnx

    with when_slow("Exporting"):
        save_onnx(load(run, "cpu"), out, samples, novelty=novelty)
    print(f"Saved the model in {out}")
