"""The arguments that several commands take."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from ..options import explanation
from ..runs.folder import RunFolder
from ..runs.predictor import Predictor
from ..training.settings import RunSettings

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
    """Declare an option that names a column of a table, and may be repeated."""
    return typer.Option(metavar="COLUMN", help=f"{text}; may be repeated", show_default=False)


def _parameter(declared: Field) -> inspect.Parameter:
    """The option is None unless it is given, so that a preset or a checkpoint can fill it."""
    kinds: Any = get_args(declared.type) or [declared.type]
    kind = list[str] if list[str] in kinds else kinds[0]
    option = typer.Option(help=explanation(declared), show_default=False)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        declared.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def with_settings(kind: type[RunSettings]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command an option for each setting. They reach it through its `**` parameter."""

    def decorate(command: Any) -> Any:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        command.__signature__ = signature.replace(parameters=[*own, *map(_parameter, fields(kind))])
        return command

    return decorate


def settings_from(
    options: dict[str, Any], kind: type[Predictor], resumed: Path | None, preset: Any = None
) -> Any:
    """Put the given options over the preset, or else over those of the run that is resumed."""
    given = {name: value for name, value in options.items() if value not in (None, [])}
    stored = RunFolder(resumed).stored_settings(kind) if resumed else None
    settings = (preset or stored or kind.settings_type()).updated(**given)
    if stored and not given.keys() & {"steps", "minutes"}:
        return settings.updated(steps=stored.steps, minutes=stored.minutes)
    return settings
