"""Where a run's news goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from . import distributed

_PLAIN_LINES = 20  # in a run, where there is no terminal
_STATUS = {
    "step": "step {:,}",
    "elbo": "ELBO {:.4f}",
    "tempered": "tempered objective {:.4f}",
    "images_per_second": "{:,.0f} images/s",
    "rows_per_second": "{:,.0f} rows/s",
    "validation_accuracy": "validation accuracy {:.2%}",
    "validation_loss": "validation loss {:.4f}",
    "validation_nll": "validation NLL {:.4f}",
    "validation_log_density": "validation log density {:.4f}",
}


@dataclass
class Reporter:
    """Takes a run's news. By default, it ignores it.

    Attributes:
        note: Is called with each line that describes the run.
        progress: Is called a few times a second, with the fraction of the run that is done and the
            latest figures, which are named as in the log.
    """

    note: Callable[[str], None] = lambda text: None
    progress: Callable[[float, dict[str, float]], None] = lambda fraction, record: None


@contextmanager
def display(stderr: bool = False) -> Iterator[Reporter]:
    """Show a bar on a terminal or in a notebook with widgets, and plain lines elsewhere."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)
    columns = (
        BarColumn(20),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
    )
    live = find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
    plain = not (live and distributed.is_rank_zero())
    bar = Progress(*columns, console=console, auto_refresh=False, disable=plain)
    task = bar.add_task("starting", total=1)

    def show(fraction: float, record: dict[str, float]) -> None:
        if record["kl_weight"] < 1:  # then it is no bound
            record = {"tempered" if key == "elbo" else key: value for key, value in record.items()}
        status = "  ".join(form.format(record[k]) for k, form in _STATUS.items() if k in record)
        due = int(fraction * _PLAIN_LINES) > int(bar.tasks[0].completed * _PLAIN_LINES)
        if "validation" in status or (due and plain):
            console.print(f"{fraction:4.0%}  {status}")
        bar.update(task, completed=fraction, description=status, refresh=True)

    with bar:
        yield Reporter(console.print, show)
