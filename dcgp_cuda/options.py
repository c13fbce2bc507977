"""Settings that are declared once, each with its type, its range and its help.

The checks, `help()`, the command's options and the estimators' parameters all follow from that.
"""

import inspect
import math
import textwrap
from dataclasses import Field, asdict, dataclass, field, fields, replace
from types import NoneType
from typing import Any, Self, TypeVar, get_args, get_origin

import numpy as np

from .errors import InputError
from .limits import require_choice, require_range

T = TypeVar("T")


def option(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float = math.inf,
    choices: tuple[str, ...] = (),
    otherwise: str = "suited to the data",
) -> Any:
    """Declare a field of an `Options` dataclass.

    Args:
        default: Its value if none is given. None, or an empty string, leaves the option open.
        help: What it means, in a sentence or two.
        minimum: The least value allowed, for a number.
        maximum: The greatest value allowed.
        choices: The values allowed, for a string.
        otherwise: What is done if the option is left open, in words.
    """
    metadata = {
        "help": help,
        "range": None if minimum is None else (minimum, maximum),
        "choices": choices,
        "default": otherwise if default in (None, "") else repr(default).strip("'"),
    }
    return field(default=default, metadata=metadata)


def resolved(value: T | None) -> T:
    """Give the value of an option that is known to be no longer open."""
    assert value is not None, "an option is used before its default was filled in"
    return value


def explanation(declared: Field) -> str:
    """Give an option's help, together with its choices and its default."""
    about = declared.metadata
    choices = f" One of {', '.join(about['choices'])}." if about["choices"] else ""
    return f"{about['help']}{choices} Default: {about['default']}."


def _types(declared: Field) -> tuple[Any, ...]:
    return tuple(get_origin(kind) or kind for kind in get_args(declared.type) or [declared.type])


def _checked(declared: Field, value: Any) -> Any:
    """Check a value, and give it in the plain Python type that JSON can store."""
    name, types = declared.name.replace("_", " "), _types(declared)
    if isinstance(value, np.generic):
        value = value.item()
    if tuple in types and value is not None:
        return ((value,) if isinstance(value, str) else tuple(value)) or None
    if bool in types and value in (0, 1):
        return bool(value)
    if not (isinstance(value, types) or (float in types and isinstance(value, int))):
        expected = " or ".join(kind.__name__ for kind in types if kind is not NoneType)
        raise InputError(f"{name} must be of type {expected}; found {value!r}")
    if value is not None and declared.metadata["range"]:
        require_range(name, value, *declared.metadata["range"])
    if value is not None and declared.metadata["choices"]:
        require_choice(name, str(value), declared.metadata["choices"])
    return value


@dataclass(frozen=True)
class Options:
    """The base class of frozen dataclasses whose fields are declared with `option`."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = _checked(declared, getattr(self, declared.name))
            object.__setattr__(self, declared.name, value)

    def as_dict(self) -> dict[str, Any]:
        """Give every option's value by its name."""
        return asdict(self)

    def open_options(self) -> set[str]:
        """Give the names of the options that are still to be chosen."""
        return {name for name, value in self.as_dict().items() if value in (None, "")}

    def updated(self, **changes: Any) -> Self:
        """Make a copy in which the named options have new values."""
        return replace(self, **changes)

    def filled_from(self, values: dict[str, Any]) -> Self:
        """Make a copy in which the open options take these values. All others keep their own."""
        return self.updated(**{name: values[name] for name in self.open_options() & values.keys()})


def documented(cls: type[T]) -> type[T]:
    """Add every option of a dataclass to its docstring, so that `help()` explains them."""
    entries = [
        textwrap.fill(f"    {each.name}: {explanation(each)}", 96, subsequent_indent=" " * 8)
        for each in fields(cls)  # type: ignore[arg-type]
    ]
    cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Args:", *entries])
    return cls
