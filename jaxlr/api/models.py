"""The result of many fits."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlr.core.solution import Status
from jaxlr.host.validation.arrays import FloatArray
from jaxlr.inference.distributions import compute_pvalues


@dataclass(frozen=True, eq=False)
class Models:
    """The result of `fit_many`. Each array has one entry, or row, for each fit.

    A fit that did not converge has NaN for every estimate, and its `status` says why.

    Attributes:
        coef: (fits, columns). A scanned column comes last.
        intercept: 0.0 if none was fitted.
        cost: J at the optimum.
        steps: The steps that each fit took.
        status: Values of `Status`.
        feature_names: The names of a shared data frame's columns, then "scan" if there is one;
            or None.
        classes: The negative and the positive label, or None if the family has no classes.
        aliased: The names, or else indices, of a shared X's columns that depend on earlier ones.
        cov_type: The covariance behind `stderr`, or None if there are no standard errors.
    """

    coef: FloatArray
    intercept: FloatArray
    cost: FloatArray
    steps: NDArray[np.int32]
    status: NDArray[np.int32]
    feature_names: list[Hashable] | None
    classes: NDArray[Any] | None
    aliased: list[Hashable]
    cov_type: str | None
    _stderr: FloatArray = field(repr=False)
    _residual_df: FloatArray | None = field(repr=False)  # None where the dispersion is known.
    _stderr_error_message: str = field(repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. One with no `cov_type` has model-based errors, unless penalized."""
        defaults: dict[str, Any] = {
            "aliased": [],
            "cov_type": None if state["_stderr"] is None else "model",
            "_stderr_error_message": "Penalized estimates have no standard errors. Fit with l2=0.",
        }
        self.__dict__.update(defaults | state)

    def __len__(self) -> int:
        return len(self.status)

    @property
    def converged(self) -> NDArray[np.bool_]:
        """Whether each fit reached its optimum."""
        return self.status == Status.CONVERGED

    @property
    def stderr(self) -> FloatArray:
        """Standard errors, with the intercept's first if one was fitted."""
        if self.cov_type is None:
            raise ValueError(self._stderr_error_message)
        return self._stderr

    @property
    def pvalues(self) -> FloatArray:
        """Two-sided Wald p-values, in the order of `stderr`; from Student's t if gaussian."""
        theta = np.column_stack([self.intercept, self.coef])[:, -self.stderr.shape[1] :]
        residual_df = None if self._residual_df is None else self._residual_df[:, None]
        return compute_pvalues(theta, self.stderr, residual_df)
