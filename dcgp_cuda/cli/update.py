"""`dcgp update`"""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError
from ..images.model import ImageModel
from ..loading import load
from ..runs.folder import RunFolder
from . import options
from .progress import when_slow


def update(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder")],
    source: Annotated[str, typer.Argument(metavar="NEW_DATA", help=options.DATA_HELP)],
    out: Annotated[Path, typer.Option(help="The new run folder to write")],
    device: options.Device = None,
) -> None:
    """Teach a model new images, which may be of new classes, without its old ones."""
    RunFolder(out).require_no_run()
    if not isinstance(model := load(run, device), ImageModel):
        raise InputError("only a model of images or signals can be updated; this is of a table")
    with when_slow("Updating"):
        model.update(source)
    model.save_run(out)
    print(f"Saved the model in {out}")
