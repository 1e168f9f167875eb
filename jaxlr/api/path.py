"""`Path`: the models along a sequence of penalties."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from jaxlr.api.model import Model
from jaxlr.host.validation.arrays import FloatArray


@dataclass(frozen=True, eq=False)
class Path:
    """The result of `fit_path`. `path[i]` is the `Model` at `alphas[i]`.

    Attributes:
        alphas: The penalties, in the order given, or decreasing if a count was given.
        models: The `Model` at each alpha.
        cv_deviance: The mean deviance of the held-out rows at each alpha, or None without `cv`.
        cv_stderr: Its standard error, from the variation among the folds.
    """

    alphas: FloatArray
    models: list[Model] = field(repr=False)
    cv_deviance: FloatArray | None = field(default=None, repr=False)
    cv_stderr: FloatArray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.models)

    def __getitem__(self, index: int) -> Model:
        return self.models[index]

    @cached_property
    def coef(self) -> FloatArray:
        """(alphas, columns), or (alphas, classes, columns) for the multinomial family."""
        return np.array([model.coef for model in self.models])

    @cached_property
    def intercept(self) -> FloatArray:
        """(alphas,), or (alphas, classes) for the multinomial family."""
        return np.array([model.intercept for model in self.models])

    @cached_property
    def thresholds(self) -> FloatArray | None:
        """(alphas, classes - 1) for the ordinal family, and otherwise None."""
        if self.models[0].thresholds is None:
            return None
        return np.array([model.thresholds for model in self.models])

    @property
    def converged(self) -> NDArray[np.bool_]:
        """Whether each fit reached its optimum."""
        return np.array([model.converged for model in self.models])

    @property
    def feature_names(self) -> list[Hashable] | None:
        """The data frame's column names, or None after a fit on an array."""
        return self.models[0].feature_names

    @property
    def best_index(self) -> int:
        """The index of the smallest `cv_deviance`. Of equal ones, it has the largest alpha."""
        return self._find_largest_alpha_within(0)

    @property
    def one_se_index(self) -> int:
        """The index of the largest alpha within one standard error of the best `cv_deviance`."""
        return self._find_largest_alpha_within(self._get_cv_results()[1][self.best_index])

    @property
    def best_model(self) -> Model:
        """The `Model` at `best_index`, which is cv.glmnet's lambda.min."""
        return self.models[self.best_index]

    @property
    def one_se_model(self) -> Model:
        """The `Model` at `one_se_index`, which is cv.glmnet's lambda.1se."""
        return self.models[self.one_se_index]

    def _find_largest_alpha_within(self, margin: float) -> int:
        deviances = self._get_cv_results()[0]
        if not np.isfinite(deviances).any():
            raise ValueError(
                "cv_deviance is not finite at any alpha. Look for outliers in X or the offset."
            )
        is_eligible = deviances <= np.nanmin(deviances) + margin
        return int(np.argmax(np.where(is_eligible, self.alphas, -1)))

    def _get_cv_results(self) -> tuple[FloatArray, FloatArray]:
        if self.cv_deviance is None or self.cv_stderr is None:
            raise AttributeError(
                "This path was fitted with cv=None. Pass a number of folds, such as cv=10."
            )
        return self.cv_deviance, self.cv_stderr
