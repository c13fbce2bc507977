"""The `dcgp` command."""

import io
import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from . import data, doctor, metrics, presets, storage, terminal, training
from .errors import DcgpError, InputError
from .models import PREDICTION_SAMPLES
from .run_folder import RunFolder
from .settings import DEFAULT_STEPS, Settings

app = typer.Typer(
    help="Deep convolutional Gaussian processes on fused CPU and CUDA kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_DEFAULTS = Settings().flat() | {"layers": "suited to the images", "steps": DEFAULT_STEPS}

_DATA_HELP = "digits, a folder of idx files or CIFAR-10 batches, or an .npz"
Data = Annotated[str, typer.Argument(metavar="DATA", help=_DATA_HELP)]
Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder or a model file")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:INDEX  [default: a GPU if there is one]")
]
Samples = Annotated[int, typer.Option(help="Draws through the hidden layers")]


def _setting(name: str, text: str) -> Any:
    """An option that is None unless it is given, so that a preset or a checkpoint can fill it."""
    return typer.Option(help=f"{text}  [default: {_DEFAULTS[name]}]", show_default=False)


@app.command()
def train(
    context: typer.Context,
    source: Data,
    out: Annotated[Path, typer.Option(help="The run folder to write")],
    preset: Annotated[str | None, typer.Option(help=", ".join(presets.PRESETS))] = None,
    layers: Annotated[str | None, _setting("layers", "SIZE:STRIDE of each, as in 5:2,5:1")] = None,
    inducing: Annotated[int | None, _setting("inducing", "Inducing patches in a layer")] = None,
    channels: Annotated[int | None, _setting("channels", "Outputs of a hidden layer")] = None,
    covariance: Annotated[str | None, _setting("covariance", "diagonal or full")] = None,
    mean: Annotated[str | None, _setting("mean", "zero, linear or identity")] = None,
    positions: Annotated[bool | None, _setting("positions", "TICK in the last layer")] = None,
    likelihood: Annotated[str | None, _setting("likelihood", "softmax or robust-max")] = None,
    batch_size: Annotated[int | None, _setting("batch_size", "Images in a step")] = None,
    samples: Annotated[int | None, _setting("samples", "Draws for each image")] = None,
    learning_rate: Annotated[float | None, _setting("learning_rate", "Adam's")] = None,
    kl_weight: Annotated[float | None, _setting("kl_weight", "1 is the plain ELBO")] = None,
    steps: Annotated[int | None, _setting("steps", "The length of the run")] = None,
    minutes: Annotated[float | None, _setting("minutes", "Its length in time instead")] = None,
    whiten: Annotated[bool | None, _setting("whiten", "ZCA whitening")] = None,
    flip: Annotated[bool | None, _setting("flip", "Mirror images at random")] = None,
    shift: Annotated[int | None, _setting("shift", "Move them by up to so many pixels")] = None,
    validation: Annotated[float | None, _setting("validation", "A share to hold out")] = None,
    seed: Annotated[int | None, _setting("seed", "For the start, batches and draws")] = None,
    grow_from: Annotated[
        Path | None, typer.Option(help="A run whose hidden layers to start from")
    ] = None,
    device: Device = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out")] = False,
) -> None:
    """Train a classifier."""
    given = {name: context.params[name] for name in _DEFAULTS if context.params[name] is not None}
    stored = training.stored_settings(out) if resume else None
    settings = (presets.preset(preset) if preset else stored or Settings()).updated(**given)
    if stored and not given.keys() & {"steps", "minutes"}:
        settings = settings.updated(steps=stored.steps, minutes=stored.minutes)
    shallower = storage.load(grow_from, "cpu") if grow_from else None
    images = data.training_part(source)
    with terminal.training_display() as reporter:
        training.train(
            images,
            out,
            settings,
            device=device,
            resume=resume,
            grow_from=shallower,
            reporter=reporter,
        )
    print(f"Saved the model in {out}")


@app.command()
def evaluate(
    run: Run,
    source: Data,
    ood: Annotated[
        str | None, typer.Option(metavar="DATA", help="Unfamiliar images, for an AUROC")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object")] = False,
    samples: Samples = PREDICTION_SAMPLES,
    device: Device = None,
) -> None:
    """Score a model on the test part of DATA, or on all of it if it has no parts."""
    classifier = storage.load(run, device)
    familiar = data.test_part(source, classifier.image_shape)
    unfamiliar = data.test_part(ood, classifier.image_shape) if ood else None
    scores = metrics.evaluate(classifier, familiar, unfamiliar, samples)
    if as_json:
        print(json.dumps(scores))
        return
    print(f"Test accuracy: {scores['accuracy']:.2%} of {scores['count']:,} images")
    print(f"Negative log likelihood: {scores['nll']:.4f}")
    print(f"Calibration error: {scores['ece']:.4f}")
    if ood:
        print(f"AUROC against {ood}: {scores['auroc']:.4f}")


@app.command()
def predict(
    run: Run,
    source: Annotated[str, typer.Argument(metavar="INPUT", help=f"{_DATA_HELP} or .npy")],
    out: Annotated[
        Path | None, typer.Option(help="A .csv file  [default: standard output]")
    ] = None,
    samples: Samples = PREDICTION_SAMPLES,
    device: Device = None,
) -> None:
    """Write each image's label, class probabilities and entropy as CSV."""
    if out and (out.suffix.lower() != ".csv" or not out.parent.is_dir()):
        raise InputError(f"--out must be a .csv file in a folder that exists; found {out}")
    classifier = storage.load(run, device)
    images = data.test_part(source, classifier.image_shape).images
    prediction = classifier.predict(images, samples, "NCHW")
    text = io.StringIO()
    terminal.write_predictions(text if out else sys.stdout, prediction, classifier.classes)
    if out:
        storage.write_atomically(out, text.getvalue().encode())


@app.command()
def plot(
    run: Run,
    source: Annotated[str | None, typer.Argument(metavar="[DATA]", help=_DATA_HELP)] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder  [default: plots, beside the model]")
    ] = None,
) -> None:
    """Draw the training curves and the layers and, with DATA, the predictions for its test part."""
    if not all(map(find_spec, ("matplotlib", "umap"))):
        raise InputError("plots need the plot extra: pip install '.[plot]' in the source folder")
    from . import plots

    classifier, folder = storage.load(run, "cpu"), RunFolder(run if run.is_dir() else run.parent)
    images = data.test_part(source, classifier.image_shape) if source else None
    records = folder.records() if run.is_dir() else []
    for path in plots.write_all(classifier, records, images, out or folder.path / "plots"):
        print(path)


@app.command("doctor")
def examine() -> None:
    """Show what was built and what will be used, and check each back end."""
    raise typer.Exit(0 if doctor.examine(print) else 1)


def _fail(message: str, status: int = 1) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def main() -> None:
    try:
        app(prog_name="dcgp")
    except training.Interrupted as error:
        _fail(str(error), 128 + error.number)
    except (DcgpError, OSError) as error:
        _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        # On the CPU, torch runs out of memory with a plain RuntimeError.
        if not isinstance(
            error, MemoryError | torch.OutOfMemoryError
        ) and "CPUAllocator" not in str(error):
            raise
        _fail(f"out of memory. Lower --batch-size, --samples, --channels or --inducing. {error}")
