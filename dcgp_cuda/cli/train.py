"""`dcgp train`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..images import presets
from ..images.model import ImageModel
from ..images.settings import Settings
from ..images.train import train as train_model
from ..training import distributed
from . import options


@options.with_settings(Settings)
def train(
    source: Annotated[str, typer.Argument(metavar="DATA", help=options.DATA_HELP)],
    out: Annotated[Path, typer.Option(help="The run folder to write")],
    preset: Annotated[str | None, typer.Option(help=", ".join(presets.PRESETS))] = None,
    grow_from: Annotated[
        Path | None, typer.Option(help="A run whose hidden layers to start from")
    ] = None,
    start_from: Annotated[
        Path | None, typer.Option(help="A run whose whole model to go on with")
    ] = None,
    device: options.Device = None,
    resume: options.Resume = False,
    tensorboard: options.TensorBoard = False,
    **given: Any,
) -> None:
    """Train a model of images or signals: of their classes, labels or continuous targets."""
    settings = options.settings_from(
        given, ImageModel, out if resume else None, presets.preset(preset) if preset else None
    )
    train_model(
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
    if distributed.is_rank_zero():
        print(f"Saved the model in {out}")
