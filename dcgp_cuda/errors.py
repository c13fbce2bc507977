"""Failures that the user can mend. The command line shows them without a traceback."""


class DcgpError(Exception):
    pass


class InputError(DcgpError, ValueError):
    """A file, an array or a setting cannot be used."""


class BackendError(DcgpError, RuntimeError):
    """The kernels cannot run on the device, or gave a wrong result there."""


class TrainingError(DcgpError, RuntimeError):
    """The run cannot go on."""
