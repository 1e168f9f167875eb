"""Validation of the estimators' constructor parameters."""

import reprlib
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer_names

# What scikit-learn's get_params() returns for a deprecated parameter that was not set.
_UNSET_MARKER = "deprecated"

type Constraint = tuple[str, Callable[[Any], bool]]  # A description, and its predicate.


class InvalidParameterError(ValueError, TypeError):
    """A parameter has a wrong type or value. scikit-learn's error has the same two bases."""


def is_unset(value: Any) -> bool:
    return value is None or _is_one_of(value, _UNSET_MARKER)


def check_parameters(estimator: Any) -> None:
    """Raise InvalidParameterError for the first invalid parameter. A subclass may add others."""
    for name, (description, is_valid) in _CONSTRAINTS.items():
        if name in vars(estimator) and not is_valid(value := getattr(estimator, name)):
            raise InvalidParameterError(
                f"The {name!r} parameter of {type(estimator).__name__} must be {description}. "
                f"Got {reprlib.repr(value)} instead."
            )


def _is_one_of(value: Any, *choices: str) -> bool:
    return isinstance(value, str) and value in choices


def _is_boolean(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _is_array_like(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | dict | set)


def _is_in_range(value: Any, number_type: type, lower: float, upper: float = np.inf) -> bool:
    """Return whether `value` is a `number_type` in [lower, upper)."""
    number: Any = value
    return isinstance(value, number_type) and bool(lower <= number < upper)


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and float(value) > 0


def _is_grid(value: Any) -> bool:
    return _is_in_range(value, Integral, 1) or _is_array_like(value)


def _is_cv(value: Any) -> bool:
    if isinstance(value, str):
        return value == "loo"
    is_splitter = hasattr(value, "split") or np.iterable(value)
    return value is None or is_splitter or _is_in_range(value, Integral, 2)


def _allow_unset(constraint: Constraint) -> Constraint:
    description, is_valid = constraint
    return f"{description}, or None", lambda value: is_unset(value) or is_valid(value)


_BOOLEAN: Constraint = ("True or False", _is_boolean)
_GRID: Constraint = ("a count of at least 1 or an array-like", _is_grid)
_POSITIVE: Constraint = ("a number above 0", _is_positive)

_CONSTRAINTS: dict[str, Constraint] = {
    "alpha": ("a finite number of at least 0", lambda value: _is_in_range(value, Real, 0)),
    "alphas": _GRID,
    "bounds": (
        "a tuple (lower, upper), or None",
        lambda value: value is None or (isinstance(value, tuple | list) and len(value) == 2),
    ),
    "C": _allow_unset(_POSITIVE),
    "Cs": _allow_unset(_GRID),
    "class_weight": (
        'a dict, "balanced" or None',
        lambda value: isinstance(value, dict | None) or _is_one_of(value, "balanced"),
    ),
    "cv": ('a fold count of at least 2, a splitter, (train, test) pairs, "loo" or None', _is_cv),
    "dual": _allow_unset(_BOOLEAN),
    "fit_intercept": _BOOLEAN,
    "intercept_scaling": _allow_unset(_POSITIVE),
    "l1_ratio": (
        "a number in [0, 1], or None",
        lambda value: value is None or (isinstance(value, Real) and 0 <= float(value) <= 1),
    ),
    "l1_ratios": ("an array-like of numbers in [0, 1]", _is_array_like),
    "max_iter": ("an integer in [0, 2**31)", lambda value: _is_in_range(value, Integral, 0, 2**31)),
    "n_jobs": ("an integer or None", lambda value: isinstance(value, Integral | None)),
    "penalty": (
        '"auto", "l1", "l2", "elasticnet" or None',
        lambda value: value is None or _is_one_of(value, "auto", "l1", "l2", "elasticnet"),
    ),
    "random_state": (
        "an integer in [0, 2**32), a RandomState or None",
        lambda value: (
            isinstance(value, np.random.RandomState | None)
            or _is_in_range(value, Integral, 0, 2**32)
        ),
    ),
    "refit": _BOOLEAN,
    "scoring": (
        "a name from sklearn.metrics.get_scorer_names(), a callable or None",
        lambda value: (
            value is None or callable(value) or _is_one_of(value, "warn", *get_scorer_names())
        ),
    ),
    "solver": ("a string", lambda value: isinstance(value, str)),
    "tol": (
        "a number in [0, 1), or None",
        lambda value: value is None or _is_in_range(value, Real, 0, 1),
    ),
    "use_legacy_attributes": _allow_unset(_BOOLEAN),
    "verbose": (
        "a boolean or an integer of at least 0",
        lambda value: _is_boolean(value) or _is_in_range(value, Integral, 0),
    ),
    "warm_start": _BOOLEAN,
}
