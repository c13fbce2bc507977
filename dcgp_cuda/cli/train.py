"""`dcgp train`"""

import functools
from pathlib import Path
from typing import Annotated

import typer

from ..images import fit, presets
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
}
_setting = functools.partial(options.setting, Settings().flat() | _DEFAULTS)


def train(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="DATA", help=options.DATA_HELP)],
    out: Annotated[Path, typer.Option(help="The run folder to write")],
    preset: Annotated[str | None, typer.Option(help=", ".join(presets.PRESETS))] = None,
    layers: Annotated[str | None, _setting("layers", "SIZE:STRIDE of each, as in 5:2,5:1")] = None,
    inducing: Annotated[int | None, _setting("inducing", "Inducing patches in a layer")] = None,
    channels: Annotated[int | None, _setting("channels", "Outputs of a hidden layer")] = None,
    covariance: Annotated[str | None, _setting("covariance", "diagonal or full")] = None,
    mean: Annotated[str | None, _setting("mean", "zero, linear or identity")] = None,
    positions: Annotated[bool | None, _setting("positions", "TICK in the last layer")] = None,
    normalise: Annotated[bool | None, _setting("normalise", "Between the layers")] = None,
    likelihood: Annotated[str | None, _setting("likelihood", "softmax or robust-max")] = None,
    smoothing: Annotated[float | None, _setting("smoothing", "Of the labels")] = None,
    optimiser: Annotated[str | None, _setting("optimiser", "muon or adam")] = None,
    precision: Annotated[str | None, _setting("precision", "float32 or bfloat16")] = None,
    batch_size: Annotated[int | None, _setting("batch_size", "Images in a step")] = None,
    samples: Annotated[int | None, _setting("samples", "Draws for each image")] = None,
    learning_rate: Annotated[float | None, _setting("learning_rate", "At its peak")] = None,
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
    device: options.Device = None,
    resume: options.Resume = False,
    tensorboard: options.TensorBoard = False,
) -> None:
    """Train a classifier of images."""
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
        tensorboard=tensorboard,
        progress=True,
    )
    if distributed.is_leader():
        print(f"Saved the model in {out}")
