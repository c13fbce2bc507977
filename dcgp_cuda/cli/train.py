"""`dcgp train`"""

import functools
from pathlib import Path
from typing import Annotated

import typer

from ..data.arrays import LAYOUTS
from ..images import fit, presets
from ..images.architecture import LIKELIHOODS
from ..images.learner import ImageModel
from ..images.settings import Settings
from ..training import distributed
from . import options

_OPEN = (name for name, value in Settings().flat().items() if value in (None, ""))
_DEFAULTS = dict.fromkeys(_OPEN, "suited to the images") | {
    "minutes": "none",
    "image_size": "their own",
    "normalise": "on",
    "balance": "on",
    "optimiser": "muon",
    "precision": "bfloat16 where it is faster",
    "likelihood": "suited to the labels",
    "files": "the one that does",
    "group": "none",
    "layout": "by their shape",
}
_setting = functools.partial(options.setting, Settings().flat() | _DEFAULTS)


def train(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="DATA", help=options.DATA_HELP)],
    out: Annotated[Path, typer.Option(help="The run folder to write")],
    preset: Annotated[str | None, typer.Option(help=", ".join(presets.PRESETS))] = None,
    target: Annotated[list[str] | None, options.columns("In a table: what to predict")] = None,
    files: Annotated[str | None, _setting("files", "Its column that names the pictures")] = None,
    group: Annotated[
        str | None, _setting("group", "A column whose equal rows are held out together")
    ] = None,
    layout: Annotated[str | None, _setting("layout", f"Of arrays: {', '.join(LAYOUTS)}")] = None,
    label_separator: Annotated[
        str | None, _setting("label_separator", "Between several labels in a cell")
    ] = None,
    minus_one: Annotated[
        str | None, _setting("minus_one", "A label of −1: unknown, negative, positive or keep")
    ] = None,
    spelling: Annotated[str | None, _setting("spelling", "Near-equal names: merge or keep")] = None,
    keep_outliers: Annotated[
        bool | None, _setting("keep_outliers", "Allow stray values in signals")
    ] = None,
    layers: Annotated[str | None, _setting("layers", "SIZE:STRIDE of each, as in 5:2,5:1")] = None,
    inducing: Annotated[int | None, _setting("inducing", "Inducing patches in a layer")] = None,
    channels: Annotated[int | None, _setting("channels", "Outputs of a hidden layer")] = None,
    covariance: Annotated[str | None, _setting("covariance", "diagonal or full")] = None,
    mean: Annotated[str | None, _setting("mean", "zero, linear or identity")] = None,
    positions: Annotated[bool | None, _setting("positions", "TICK in the last layer")] = None,
    normalise: Annotated[bool | None, _setting("normalise", "Between the layers")] = None,
    likelihood: Annotated[str | None, _setting("likelihood", ", ".join(LIKELIHOODS))] = None,
    smoothing: Annotated[float | None, _setting("smoothing", "Of the labels")] = None,
    optimiser: Annotated[str | None, _setting("optimiser", "muon or adam")] = None,
    precision: Annotated[str | None, _setting("precision", "float32 or bfloat16")] = None,
    batch_size: Annotated[int | None, _setting("batch_size", "Images in a step")] = None,
    samples: Annotated[int | None, _setting("samples", "Draws for each image")] = None,
    learning_rate: Annotated[float | None, _setting("learning_rate", "At its peak")] = None,
    mean_rate: Annotated[float | None, _setting("mean_rate", "A factor on it, for means")] = None,
    kl_weight: Annotated[float | None, _setting("kl_weight", "1 is the plain ELBO")] = None,
    steps: Annotated[int | None, _setting("steps", "The length of the run")] = None,
    minutes: Annotated[float | None, _setting("minutes", "Its length in time instead")] = None,
    image_size: Annotated[int | None, _setting("image_size", "Resize to this side")] = None,
    whiten: Annotated[bool | None, _setting("whiten", "ZCA whitening")] = None,
    flip: Annotated[bool | None, _setting("flip", "Mirror images at random")] = None,
    shift: Annotated[int | None, _setting("shift", "Move them by up to so many pixels")] = None,
    cutout: Annotated[int | None, _setting("cutout", "Blank a square of this side")] = None,
    balance: Annotated[bool | None, _setting("balance", "Repeat rare classes")] = None,
    validation: Annotated[float | None, _setting("validation", "A share to hold out")] = None,
    seed: Annotated[int | None, _setting("seed", "For the start, batches and draws")] = None,
    grow_from: Annotated[
        Path | None, typer.Option(help="A run whose hidden layers to start from")
    ] = None,
    start_from: Annotated[
        Path | None, typer.Option(help="A run whose whole model to go on with")
    ] = None,
    device: options.Device = None,
    resume: options.Resume = False,
    tensorboard: options.TensorBoard = False,
) -> None:
    """Train a model of images or signals: of their classes, labels or continuous targets."""
    settings = options.settings_from(
        context, ImageModel, Settings(), presets.preset(preset) if preset else None
    )
    fit.train(
        source,
        out,
        settings,
        device=device,
        resume=resume,
        grow_from=grow_from,
        start_from=start_from,
        tensorboard=tensorboard,
        progress=True,
    )
    if distributed.is_leader():
        print(f"Saved the model in {out}")
