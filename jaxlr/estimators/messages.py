"""Errors and warnings with the estimators' parameter names and scikit-learn's conventions."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from sklearn import exceptions

from jaxlr.host import errors
from jaxlr.host.diagnostics.messages import ParameterNames
from jaxlr.host.validation.arrays import FloatArray
from jaxlr.host.validation.weights import (
    check_counts,
    classify_weights,
    format_ambiguous_weights_message,
    select_default_covariance,
)

PARAMETER_NAMES = ParameterNames(
    max_steps="max_iter",
    positive_l2="alpha > 0 (a finite C)",
    has_column_penalties=False,
    firth=None,
    numeric_inputs="X, sample_weight and offset",
)


class ConvergenceWarning(errors.ConvergenceWarning, exceptions.ConvergenceWarning):
    """A warnings filter for either library's ConvergenceWarning matches this."""


def check_inference_weights(weights: FloatArray | None, options: Mapping[str, Any]) -> None:
    """Raise the errors of `Model.inference(**options)` for the weights, naming sample_weight."""
    kind, counts = classify_weights(weights), options.get("counts", False)
    check_counts(kind, counts, "sample_weight")
    uses_default = options.get("cov") is None and options.get("groups") is None
    if uses_default and select_default_covariance(kind, counts) is None:
        raise ValueError(format_ambiguous_weights_message("inference", "sample_weight"))


def prefix_nan_errors[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Start the error for a NaN in X with scikit-learn's message, which callers can match."""

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except errors.NonFiniteError as error:
            if error.argument_name == "X" and error.is_nan:
                error.args = (f"Input X contains NaN. {error}",)
            raise

    return call_function
