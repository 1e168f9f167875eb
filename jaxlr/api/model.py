"""A fitted model."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxlr.core.families.base import BaseFamily
from jaxlr.core.families.custom import Family
from jaxlr.core.families.registry import resolve_family
from jaxlr.core.solution import ModelInfo, Solution, Status, build_solution
from jaxlr.formula.new_rows import read_new_rows
from jaxlr.formula.recipe import DesignSpec
from jaxlr.host.prediction import Coefficients, compute_predictions, expand_scores, predict_scores
from jaxlr.host.validation.arrays import FloatArray
from jaxlr.host.validation.features import FeatureMatrix
from jaxlr.host.validation.frame_encoding import FrameEncoding
from jaxlr.host.validation.response_encoders import get_response_encoder
from jaxlr.inference.tables import Table
from jaxlr.inference.training_data import TrainingData
lazy from jaxlr.api.serialization import read_model, write_model
lazy from jaxlr.inference.result import Inference
lazy from jaxlr.inference.summary import build_parameter_names, build_title


@dataclass(frozen=True, eq=False)
class Model:
    """The result of `fit`.

    An unpenalized model refers to its training arrays, for inference. A saved, pickled or copied
    model omits them.

    Attributes:
        coef: (columns,), or (classes, columns) for the multinomial family.
        intercept: A number, or one for each class; 0 if none was fitted, and for "ordinal".
        thresholds: For "ordinal", P(y <= classes[k]) = sigmoid(thresholds[k] - x @ coef - offset).
            For other families it is None.
        family: The name of the family, or the `Family` that was passed.
        feature_names: The name of each coefficient, or None after a fit on an array. It is a
            column's name, or one such as "color[red]" for a level of a categorical column.
        classes: The labels in order, the positive one last, or None if the family has no classes.
        aliased: The names, or else indices, of columns that depend on earlier ones.
        cost_history: J at the start and after each step on all rows.
        status: Why the solver stopped.
        has_intercept, penalised, firth: The options of the fit. Bounds count as a penalty.
        dropped_rows: The number of rows that `fit_formula` omitted for missing values.
        has_offset: Whether it was fitted with an offset, which prediction then requires.
    """

    coef: FloatArray
    intercept: Any
    family: str | Family
    feature_names: list[Hashable] | None
    classes: NDArray[Any] | None
    aliased: list[Hashable]
    cost_history: FloatArray = field(repr=False)
    status: Status
    has_intercept: bool = field(repr=False)
    penalised: bool = field(repr=False)
    firth: bool = field(repr=False)
    dropped_rows: int = field(default=0, repr=False)
    has_offset: bool = field(default=False, repr=False)
    thresholds: FloatArray | None = None
    _recipe: DesignSpec | None = field(default=None, repr=False)
    _encoding: FrameEncoding | None = field(default=None, repr=False)
    _training: TrainingData | None = field(default=None, repr=False)

    @property
    def theta(self) -> FloatArray:
        """[intercept, *coef], for each class if multinomial; [*thresholds, *coef] if ordinal."""
        if self.thresholds is not None:
            return np.concatenate([self.thresholds, self.coef])
        return np.insert(self.coef, 0, self.intercept, axis=-1)

    @property
    def cost(self) -> float:
        """J at `theta`."""
        return float(self.cost_history[-1])

    @property
    def steps(self) -> int:
        """The number of solver steps on all rows."""
        return len(self.cost_history) - 1

    @property
    def converged(self) -> bool:
        """Whether the solver reached the optimum."""
        return self.status == Status.CONVERGED

    def decision_function(self, X: Any, *, offset: Any = None) -> FloatArray:
        """Return intercept + X @ coef + offset. A data frame's columns are matched by name.

        `offset` is a scalar, or a value for each row. It is required if the fit had one, unless
        that was a named column of `fit_formula`'s data. If X is on an accelerator, so is the
        result.
        """
        features, offset = self._read_rows(X, offset)
        return compute_predictions(features, self._coefficients, offset, None)

    @property
    def _coefficients(self) -> Coefficients:
        return Coefficients(self.coef, self.intercept, self.thresholds)

    @property
    def _resolved_family(self) -> BaseFamily:
        class_count = 0 if self.classes is None else len(self.classes)
        return resolve_family(self.family, class_count, firth=self.firth)

    def _read_rows(self, X: Any, offset: Any) -> tuple[FeatureMatrix, Any]:
        """Return the features and the offset of a prediction."""
        features, offset = read_new_rows(
            self._recipe,
            self.feature_names,
            X,
            offset,
            encoding=self._encoding,
            has_offset=self.has_offset,
            class_count=len(self.coef) if self.coef.ndim == 2 else 0,
        )
        return features, offset

    def predict_proba(self, X: Any, *, offset: Any = None) -> FloatArray:
        """Return each row's probability of each of `classes`, with shape (rows, classes)."""
        family = self._resolved_family
        if not family.is_classifier:
            raise ValueError(f"A {family.name} model has no probabilities. Use predict.")
        features, offset = self._read_rows(X, offset)
        return compute_predictions(features, self._coefficients, offset, family)

    def predict(self, X: Any, threshold: float = 0.5, *, offset: Any = None) -> NDArray[Any]:
        """Return the positive label where its probability exceeds `threshold`, else the negative.

        A multinomial or ordinal model returns the most probable label. A model with no classes
        returns the fitted mean.
        """
        encoder = get_response_encoder(self._resolved_family)
        encoder.check_threshold(threshold)
        features, offset = self._read_rows(X, offset)
        scores = predict_scores(features, self.coef, self.intercept, offset)
        return encoder.decode_prediction(
            expand_scores(scores, self.thresholds), self.classes, threshold
        )

    def to_solution(self) -> Solution:
        """Return the parameters as a pytree for traced code, in JAX's default float dtype.

        Its `predict_proba` takes the columns of X by position, in the order of `coef`.
        """
        theta = jnp.asarray(self.theta, float)
        layout = self._resolved_family.layout
        intercept_size = np.abs(layout.split_parameters(self.theta)[0]).max()
        if self.classes is not None and intercept_size * jnp.finfo(theta.dtype).eps > 4e-4:
            raise ValueError(
                f"The intercept has size {intercept_size:.3g}, so {theta.dtype} cannot give "
                "probabilities to 1e-4. Enable jax_enable_x64, or center X's columns and fit again."
            )
        cost, steps = jnp.asarray(self.cost, float), jnp.int32(self.steps)
        model_info = ModelInfo(self.family, self.has_offset)
        return build_solution(
            theta, cost, steps, jnp.int32(self.status), layout, self.has_intercept, model_info
        )

    def inference(
        self, cov: str | None = None, groups: Any = None, *, counts: bool = False
    ) -> Inference:
        """Return standard errors, tests, intervals and effects.

        Args:
            cov: "model", "hc0", "hc1", "hc3" or "cluster". The default is "cluster" with groups,
                "hc1" with non-integer weights, and "model" with no weights, 0/1 weights, cbind or
                counts=True. Other integer weights require cov or counts.
            groups: Each row's cluster, or after `fit_formula` a column's name.
            counts: Whether a weight is a count of independent rows. By default a row is one unit.
        """
        if self._training is None:
            raise ValueError(f"There is no inference: {self._explain_missing_inference()}")
        return Inference(self._training, cov, groups, counts)

    def summary(
        self,
        cov: str | None = None,
        groups: Any = None,
        *,
        counts: bool = False,
        level: float = 0.95,
    ) -> Table:
        """Return a table for a terminal, a notebook or `to_frame`. The options are `inference`'s.

        If inference is unavailable, the table has only the coefficients, and states the cause.
        """
        requires_inference = cov is not None or groups is not None or counts or level != 0.95
        if self._training is not None or requires_inference:
            return self.inference(cov, groups, counts=counts).summary(level)
        columns = self.feature_names or [f"x{j}" for j in range(self.coef.shape[-1])]
        family, column_names = self._resolved_family, [*map(str, columns)]
        layout, values = family.layout, self.theta
        layout.get_coefficients(values)[..., self._get_aliased_indices()] = np.nan
        values = values if self.has_intercept else layout.get_coefficients(values)
        names = build_parameter_names(family, column_names, self.has_intercept, self.classes)
        heading = build_title(family, self.classes, self._recipe)
        if self.dropped_rows:
            heading.append(f"{self.dropped_rows} rows dropped for missing values")
        footer = [f"No standard errors: {self._explain_missing_inference()}"]
        return Table(names, {"estimate": values.ravel()}, heading, footer)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model, with none of its training rows. A failure leaves an old file intact."""
        write_model(path, self.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_training": None}

    def _get_aliased_indices(self) -> list[Any]:
        names = self.feature_names
        return self.aliased if names is None else [names.index(name) for name in self.aliased]

    def _explain_missing_inference(self) -> str:
        if self.penalised:
            alternative = ", or with firth=True" if self._resolved_family.supports_firth else ""
            return f"a penalty biases the estimates. Fit without l2, l1 and bounds{alternative}."
        if not self.converged:
            return f"the fit did not converge ({self.status.name}). Follow its warning's advice."
        return "a saved or copied model lacks its training rows. Fit it again."


def load(
    path: str | PathLike[str],
    *,
    trusted: bool = False,
    context: Mapping[str, Any] | None = None,
    family: Family | None = None,
) -> Model:
    """Read a model that `Model.save` wrote.

    Args:
        trusted: Whether the file may run code. Only a formula that goes beyond columns,
            arithmetic and the usual transforms needs this.
        context: The functions and constants that such a formula was fitted with.
        family: The `Family` that the model was fitted with, if any, as the file holds no code. Its
            mean and loss are compared with stored values at a few points.
    """
    return Model(**read_model(path, trusted, context or {}, family))
