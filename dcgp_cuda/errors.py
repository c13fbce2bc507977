"""Failures that the user can mend. The command line shows them without a traceback."""

import warnings
from importlib.util import find_spec


class DcgpError(Exception):
    pass


class InputError(DcgpError, ValueError):
    """A file, an array or a setting cannot be used."""


class BackendError(DcgpError, RuntimeError):
    """The kernels cannot run on the device, or gave a wrong result there."""


class TrainingError(DcgpError, RuntimeError):
    """The run cannot go on."""


class NotReplayable(RuntimeError):
    """A training step cannot be recorded and replayed. The trainer then runs it plainly."""


class Notice(UserWarning):
    """Something that the user must hear about a result. The command line shows its text alone."""


def notify(*texts: str) -> None:
    for text in texts:
        warnings.warn(text, Notice, stacklevel=3)


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise InputError(
            f"this needs the {extra} extra: pip install '.[{extra}]' in the source folder"
        )
