"""The commands, and how their failures are shown."""

import io
import sys
import warnings
from typing import Any

import torch
import typer

from ..errors import DcgpError, Notice
from ..runs.run import Interrupted
from . import cross_validate, doctor, regress, results, train, update

app = typer.Typer(
    help="Deep convolutional Gaussian processes on fused CPU and CUDA kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_OF_A_MODEL = results.evaluate, results.predict, results.plot, results.export
_FITTING = train.train, update.update, cross_validate.cross_validate, regress.regress
for _command in *_FITTING, *_OF_A_MODEL:
    app.command()(_command)


@app.command("doctor")
def examine() -> None:
    """Show what was built and what will be used, and check each back end."""
    raise typer.Exit(0 if doctor.examine(print) else 1)


def _fail(message: str, status: int = 1) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def _show_warning(message: Warning | str, category: type[Warning], *_: Any) -> None:
    print(message if category is Notice else f"warning: {message}", file=sys.stderr)


def run() -> None:
    """Run the command that the arguments name, and show any failure without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # names and labels need not fit the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        with warnings.catch_warnings(action="always", category=Notice):
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            app(prog_name="dcgp")
    except Interrupted as error:
        _fail(str(error), 128 + error.number)
    except (DcgpError, OSError) as error:
        _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        on_cpu = "CPUAllocator" in str(error)  # there torch raises a plain RuntimeError
        if not (on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        _fail(f"out of memory. Lower --batch-size, --samples, --inducing or --image-size. {error}")
