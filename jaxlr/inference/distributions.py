"""The reference distribution of a Wald statistic, for `Inference` and for `fit_many`.

It is Student's t with `residual_df` degrees of freedom if the dispersion is estimated, and the
standard normal distribution if `residual_df` is None.
"""

from numbers import Real
from typing import Any

import numpy as np
lazy from scipy import special

from jaxlr.host.validation.arrays import FloatArray


def estimate_dispersion(summed_loss: Any, residual_df: Any) -> Any:
    """Return the sum of squared residuals per degree of freedom, or NaN where there is none."""
    return 2 * summed_loss / np.where(residual_df > 0, residual_df, np.nan)


def compute_wald_ratios(estimate: FloatArray, stderr: FloatArray) -> FloatArray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return estimate / stderr


def compute_pvalues(estimate: FloatArray, stderr: FloatArray, residual_df: Any) -> FloatArray:
    """Return the two-sided p-value of each estimate under the hypothesis that it is 0."""
    lower = -np.abs(compute_wald_ratios(estimate, stderr))
    return 2 * (special.ndtr(lower) if residual_df is None else special.stdtr(residual_df, lower))


def compute_critical_value(level: float, residual_df: float | None) -> float:
    """Return the half-width, in standard errors, of an interval with coverage `level`."""
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but level={level!r}.")
    tail = (1 - level) / 2
    if residual_df is None:
        return -float(special.ndtri(tail))
    return -float(special.stdtrit(residual_df, tail))
