"""How training and predictions are shown."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from . import team
from .loop import Reporter
from .models import Prediction
from .regression.regressor import Forecast

_PLAIN_LINES = 20  # in a run, where there is no terminal
_STATUS = {
    "step": "step {:,}",
    "elbo": "ELBO {:.4f}",
    "images_per_second": "{:,.0f} images/s",
    "rows_per_second": "{:,.0f} rows/s",
    "validation_accuracy": "validation accuracy {:.2%}",
    "validation_nll": "validation NLL {:.4f}",
    "validation_log_density": "validation log density {:.4f}",
}


@contextmanager
def training_display(stderr: bool = False) -> Iterator[Reporter]:
    """A progress bar on a terminal, and plain lines anywhere else."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)
    columns = (
        BarColumn(20),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
    )
    plain = not (console.is_terminal and team.is_leader())
    bar = Progress(*columns, console=console, auto_refresh=False, disable=plain)
    task = bar.add_task("starting", total=1)

    def show(share: float, record: dict[str, float]) -> None:
        status = "  ".join(form.format(record[k]) for k, form in _STATUS.items() if k in record)
        due = int(share * _PLAIN_LINES) > int(bar.tasks[0].completed * _PLAIN_LINES)
        if "validation" in status or (due and plain):
            console.print(f"{share:4.0%}  {status}")
        bar.update(task, completed=share, description=status, refresh=True)

    with bar:
        yield Reporter(console.print, show)


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    )


def _write(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)


def write_predictions(
    file: TextIO, prediction: Prediction, classes: Sequence[Any], names: Sequence[str] | None
) -> None:
    keys = range(len(prediction.probs)) if names is None else names
    header = [
        "index" if names is None else "name",
        "label",
        *(f"p_{c}" for c in classes),
        "entropy",
    ]
    rows = (
        [key, classes[probs.argmax()], *(f"{n:.7g}" for n in [*probs.tolist(), float(entropy)])]
        for key, probs, entropy in zip(keys, prediction.probs, prediction.entropy, strict=True)
    )
    _write(file, header, rows)


def write_forecast(
    file: TextIO, forecast: Forecast, interval: torch.Tensor, targets: Sequence[str]
) -> None:
    """`interval` holds the lower and the upper end of 95%, as (2, N, targets)."""
    prefixes = [f"{name}_" for name in targets] if len(targets) > 1 else [""]
    header = [p + name for p in prefixes for name in ("mean", "sd", "lower_95", "upper_95")]
    numbers = torch.stack([forecast.mean, forecast.variance.sqrt(), *interval], 2).flatten(1)
    _write(file, ["index", *header], ([i, *row.tolist()] for i, row in enumerate(numbers.numpy())))
