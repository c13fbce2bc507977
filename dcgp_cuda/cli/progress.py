"""How training, and other long work, is shown."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ..training import distributed
from ..training.reporting import Reporter

_PATIENCE = 3.0  # seconds of silence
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


@contextmanager
def when_slow(doing: str) -> Iterator[Callable[[float], None]]:
    """Gives a callback for the share that is done, which slow work shows on standard error."""
    shown, ended = [f"{doing}…"], threading.Event()

    def note(share: float) -> None:
        shown[0] = f"{doing}: {share:.0%}"

    def tell() -> None:
        waited = 0.0
        while not ended.wait(pause := max(_PATIENCE, waited / 10)):  # few lines, however long
            print(shown[0], file=sys.stderr, flush=True)
            waited += pause

    teller = threading.Thread(target=tell, daemon=True)
    teller.start()
    try:
        yield note
    finally:
        ended.set()
        teller.join()
