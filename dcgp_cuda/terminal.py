"""How training and predictions are shown."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from .models import Prediction
from .training import Reporter

_PLAIN_LINES = 20  # in a run, where there is no terminal


def _status(record: dict[str, float]) -> str:
    text = f"step {record['step']:,}  ELBO {record['elbo']:.4f}"
    text += f"  {record['images_per_second']:,.0f} images/s"
    if "validation_accuracy" in record:
        text += f"  validation accuracy {record['validation_accuracy']:.2%}"
    return text


@contextmanager
def training_display() -> Iterator[Reporter]:
    """A progress bar on a terminal, and plain lines anywhere else."""
    console = Console(markup=False, highlight=False, soft_wrap=True)
    columns = (
        BarColumn(20),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
    )
    bar = Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal)
    task = bar.add_task("starting", total=1)

    def show(share: float, record: dict[str, float]) -> None:
        due = int(share * _PLAIN_LINES) > int(bar.tasks[0].completed * _PLAIN_LINES)
        if "validation_accuracy" in record or (due and bar.disable):
            console.print(f"{share:4.0%}  {_status(record)}")
        bar.update(task, completed=share, description=_status(record), refresh=True)

    with bar:
        yield Reporter(console.print, show)


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    )


def write_predictions(file: TextIO, prediction: Prediction, classes: Sequence[Any]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["index", "label", *(f"p_{label}" for label in classes), "entropy"])
    for index, (probs, entropy) in enumerate(
        zip(prediction.probs, prediction.entropy, strict=True)
    ):
        numbers = (f"{number:.7g}" for number in [*probs.tolist(), float(entropy)])
        writer.writerow([index, _cell(classes[probs.argmax()]), *numbers])
