"""Failures that the user can mend. The command line shows them without a traceback."""

import warnings
from importlib.util import find_spec


class DcgpError(Exception):
    """The base class of this package's own errors."""


class InputError(DcgpError, ValueError):
    """A file, an array or a setting cannot be used."""


class BackendError(DcgpError, RuntimeError):
    """The kernels cannot run on the device, or gave a wrong result there."""


class TrainingError(DcgpError, RuntimeError):
    """The run cannot go on."""


class NotReplayable(RuntimeError):
    """A training step cannot be recorded and replayed. The trainer then runs it plainly."""


class Notice(UserWarning):
    """Something that the user must hear about a guess or a result.

    The command line shows its text alone.
    """


def notify(*texts: str) -> None:
    """Raise each text as a `Notice`."""
    for text in texts:
        warnings.warn(text, Notice, stacklevel=3)


def require_extra(extra: str, *modules: str) -> None:
    """Refuse to go on without the modules of one of the package's extras."""
    if not all(map(find_spec, modules)):
        raise InputError(
            f"this needs the {extra} extra: pip install '.[{extra}]' in the source folder"
        )
