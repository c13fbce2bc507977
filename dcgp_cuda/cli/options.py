"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from ..training.run_folder import RunFolder
from ..training.settings import RunSettings
from ..training.trainable import Learner

S = TypeVar("S", bound=RunSettings)

DATA_HELP = (
    "A folder of class folders, of idx files or of CIFAR-10 batches; an .npz; "
    "a table of file names; or digits, mnist, fashion-mnist or cifar-10"
)
Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder or a model file")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:INDEX  [default: a GPU if there is one]")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in --out")]
TensorBoard = Annotated[bool, typer.Option("--tensorboard", help="Log to OUT/tensorboard too")]


def columns(text: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"{text}; may be repeated", show_default=False)


def setting(defaults: dict[str, Any], name: str, text: str) -> Any:
    """An option that is None unless it is given, so that a preset or a checkpoint can fill it."""
    return typer.Option(help=f"{text}  [default: {defaults[name]}]", show_default=False)


def settings_from(
    context: typer.Context, kind: type[Learner], default: S, preset: S | None = None
) -> S:
    """The given options, over the preset, or else over the run that is being resumed."""
    options = context.params
    given = {name: options[name] for name in default.flat() if options[name] not in (None, ())}
    resumes = options["resume"] and options["out"]
    stored = RunFolder(options["out"]).stored_settings(kind) if resumes else None
    settings = (preset or stored or default).updated(**given)
    if stored and not given.keys() & {"steps", "minutes"}:
        return settings.updated(steps=stored.steps, minutes=stored.minutes)
    return settings
