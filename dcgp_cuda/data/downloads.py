"""Public data sets by name. Each is downloaded once, and checked against its published MD5."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from ..errors import InputError


class Source(NamedTuple):
    """Where a data set lies, and the MD5 sum of each of its files."""

    url: str
    checksums: dict[str, str]


SOURCES = {
    "mnist": Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Source(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar-10": Source(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
}


@dataclass
class _Meter:
    """What pooch asks of a progress bar. Without a terminal, it prints a line for each tenth."""

    file: str
    bar: Progress
    total: int = 0  # pooch sets it; 0 if the server does not say
    done: int = 0

    def update(self, count: int) -> None:
        if not self.bar.tasks:
            self.bar.console.print(f"Downloading {self.file}")
            self.bar.add_task(self.file, total=self.total or None)
        before, self.done = self.done, self.done + count
        self.bar.update(self.bar.task_ids[0], completed=self.done)
        tenth = self.total / 10 or 10e6
        if self.bar.disable and before // tenth < self.done // tenth and self.total != before:
            size = f" of {self.total / 1e6:.1f}" if self.total else ""
            self.bar.console.print(f"{self.done / 1e6:.1f}{size} MB")

    def reset(self) -> None:
        """pooch calls this at the end, and then reports the whole length once more."""
        self.done = self.total

    def close(self) -> None:
        pass


def _bar() -> Progress:
    console = Console(stderr=True, markup=False, highlight=False)
    columns = *Progress.get_default_columns(), DownloadColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def fetch(name: str) -> Path:
    """Download a data set unless it is cached, under $DCGP_DATA if set, and give its folder."""
    import pooch  # slow to import

    url, checksums = SOURCES[name]
    registry = {file: f"md5:{checksum}" for file, checksum in checksums.items()}
    cache = pooch.create(pooch.os_cache("dcgp_cuda"), url, env="DCGP_DATA").abspath / name
    files = pooch.create(cache, url, registry=registry)
    try:
        for file in checksums:
            with _bar() as bar:
                files.fetch(file, progressbar=_Meter(file, bar))
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot download {url}{file}: {error} Without a network, put that file in {cache}."
        ) from error
    return cache
