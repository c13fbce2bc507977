"""Where a run's news goes."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Reporter:
    note: Callable[[str], None] = lambda text: None
    progress: Callable[[float, dict[str, float]], None] = lambda share, record: None
