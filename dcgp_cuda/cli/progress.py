"""How training is shown."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ..training import distributed
from ..training.reporting import Reporter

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
    plain = not (console.is_terminal and distributed.is_leader())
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
