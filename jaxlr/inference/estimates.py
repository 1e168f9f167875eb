"""Estimates with a covariance matrix, and their Wald statistics.

Throughout this package, a covariance matrix is stored as a factor F such that it equals F F'.
"""

from typing import Any

import numpy as np

from jaxlr.host.validation.arrays import BoolArray, FloatArray
from jaxlr.inference.distributions import (
    compute_critical_value,
    compute_pvalues,
    compute_wald_ratios,
)
from jaxlr.inference.tables import Table

# The attribute names in stored pickles of `Estimates` and `Inference`, and their current names.
_RENAMED_ATTRIBUTES = {
    "_df": "_residual_df",
    "_root": "_covariance_factor",
    "_theta_root": "_theta_covariance_factor",
    "_kept": "_training_data",
    "_above": "_header_lines",
    "_below": "_footer_lines",
}


class Estimates:
    """Named estimates. All statistics of an estimate that the data do not identify are NaN."""

    def __init__(
        self,
        names: list[str],
        estimate: FloatArray,
        covariance_factor: FloatArray,
        residual_df: float | None,
        unidentified_mask: BoolArray,
    ) -> None:
        """`residual_df` is None unless the statistics have Student's t distribution."""
        self.names, self._residual_df = names, residual_df
        self.estimate = np.where(unidentified_mask, np.nan, estimate)
        self._covariance_factor = np.where(unidentified_mask[:, None], np.nan, covariance_factor)
        self.stderr: FloatArray = np.linalg.norm(self._covariance_factor, axis=1)

    @property
    def cov(self) -> FloatArray:
        """The covariance matrix of `estimate`."""
        return self._covariance_factor @ self._covariance_factor.T

    @property
    def z(self) -> FloatArray:
        """`estimate / stderr`, which is a t statistic for the gaussian family."""
        return compute_wald_ratios(self.estimate, self.stderr)

    @property
    def pvalues(self) -> FloatArray:
        """The two-sided p-values of `z`."""
        return compute_pvalues(self.estimate, self.stderr, self._residual_df)

    def conf_int(self, level: float = 0.95) -> FloatArray:
        """Return Wald intervals, with shape (len(names), 2)."""
        half_widths = compute_critical_value(level, self._residual_df) * self.stderr
        return self.estimate[:, None] + half_widths[:, None] * [-1, 1]

    def summary(self, level: float = 0.95) -> Table:
        """Return a table that prints, renders in a notebook, and has `to_frame`."""
        columns = {"estimate": self.estimate, "stderr": self.stderr}
        columns |= {"z" if self._residual_df is None else "t": self.z, "p": self.pvalues}
        return Table(self.names, columns | build_bound_columns(self.conf_int(level), level))

    def to_frame(self, backend: str = "pandas") -> Any:
        """Return the table of `summary` as a "pandas", "polars" or "pyarrow" data frame."""
        return self.summary().to_frame(backend)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({_RENAMED_ATTRIBUTES.get(key, key): state[key] for key in state})


def build_bound_columns(bounds: FloatArray, level: float) -> dict[str, FloatArray]:
    """Return the lower and upper bounds under titles such as "2.5%" and "97.5%"."""
    return {f"{50 * (1 - level):g}%": bounds[:, 0], f"{50 * (1 + level):g}%": bounds[:, 1]}
