"""jaxlr's exceptions and warnings."""

import os
import reprlib
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_MAX_LISTED_NAMES = 12
MAX_LISTED_VALUES = 4  # For values of the data, which can be confidential.
_PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"
_BOUNDED_REPR = reprlib.Repr(
    maxlevel=1, maxtuple=4, maxlist=3, maxset=3, maxdict=2, maxstring=100, maxother=100
)


class SeparationError(ValueError):
    """No finite optimum exists, because some columns predict some rows perfectly.

    Attributes:
        columns: Those columns, by name, or by index if X had no names.
        rows: The indices of the rows that they predict perfectly.
    """

    def __init__(self, message: str, columns: Sequence[Hashable] = (), rows: Any = ()) -> None:
        super().__init__(message)
        self.columns = list(columns)
        self.rows = rows


class NonFiniteError(ValueError):
    """The argument `argument_name` has a missing value if `is_nan`, and else an infinite one."""

    def __init__(self, message: str, argument_name: str = "", is_nan: bool = False) -> None:
        super().__init__(message)
        self.argument_name, self.is_nan = argument_name, is_nan


class SeparationWarning(UserWarning):
    """No finite optimum exists, so an estimator's predictions are those of the limit."""


class AliasingWarning(UserWarning):
    """Some columns depend on earlier ones, and got coefficient 0."""


class ConvergenceWarning(UserWarning):
    """The solver stopped before it reached the optimum."""


@contextmanager
def require_extra(name: str) -> Iterator[None]:
    """Name the extra to install if an import inside fails."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"This needs {error.name}. Install the extra jaxlr[{name}].") from error


def warn(warning: Warning) -> None:
    """Attribute the warning to the first stack frame outside the package."""
    warnings.warn(warning, stacklevel=2, skip_file_prefixes=(_PACKAGE_PREFIX,))


def format_value(value: object) -> str:
    """Return a repr of bounded length. An array or a table is described by its type and shape."""
    if shape := getattr(value, "shape", ()):
        return f"<{type(value).__name__} of shape {shape}>"
    return _BOUNDED_REPR.repr(value)


def format_items(
    noun: str, items: Sequence[object], count: int | None = None, limit: int = _MAX_LISTED_NAMES
) -> str:
    """Return text such as "column 'age'" or "columns 0, 3", with at most `limit` items."""
    count = len(items) if count is None else count
    listed_items = ", ".join(map(format_value, items[:limit]))
    suffix = f" and {count - limit} more" if count > limit else ""
    return f"{noun}{'' if count == 1 else 's'} {listed_items}{suffix}"
