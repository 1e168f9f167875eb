"""Scoring a path of models on held-out rows."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context

from jaxlr.api.model import Model
from jaxlr.core.influence import compute_loo_predictor_changes
from jaxlr.core.size_limits import MAX_HESSIAN_SIZE
from jaxlr.core.solution import Status
from jaxlr.estimators.absent_classes import clip_infinite_scores, find_weighted_classes
from jaxlr.estimators.base import LAYOUT
from jaxlr.estimators.logistic import LogisticRegression
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.diagnostics.aliasing import find_aliased_columns
from jaxlr.host.fitting.device_evaluator import DeviceEvaluator
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.prediction import compute_log_probabilities
from jaxlr.host.validation.arrays import FloatArray, IndexArray
from jaxlr.host.validation.features import FeatureMatrix

_MIN_LOG_PROBABILITY = np.log(np.finfo(float).eps)  # Where scikit-learn's log_loss clips.
_MAX_OFFSET = 1e300
# make_scorer has no public attribute for its metric's keyword arguments, but its repr lists them.
_EXPLICIT_LABELS = re.compile(r"^make_scorer\(.*, (pos_label|labels)=(?!None\b)")


class PathModel(NamedTuple):
    """One model of a path."""

    theta_matrix: FloatArray  # [intercept, *coef] for each row of coef_.
    parameters: dict[str, Any]  # Of the LogisticRegression that has this optimum.


class FoldScorer(NamedTuple):
    """A scorer, with the class codes and the scorer's arguments of all rows."""

    scorer: Any  # None for the default log loss, whose scorer would take longer than the fits.
    classes: NDArray[Any]
    codes: IndexArray
    arguments: dict[str, Any]

    def score_model(
        self, path_model: PathModel, X: FeatureMatrix, offset: Any, rows: IndexArray
    ) -> float:
        """Score one model on `rows`, to which `X` and `offset` are already restricted."""
        arguments = {
            name: np.asarray(value)[rows] if np.shape(value)[:1] == self.codes.shape else value
            for name, value in self.arguments.items()
        }
        theta_matrix = path_model.theta_matrix
        if np.isnan(theta_matrix).any() or (offset is not None and np.isnan(offset).any()):
            return -np.inf
        if offset is not None:
            offset = np.clip(offset, -_MAX_OFFSET, _MAX_OFFSET)
        if self.scorer is None:
            theta = theta_matrix[0] if len(theta_matrix) == 1 else theta_matrix
            z = X.apply_coefficients(theta)
            z = z if offset is None else z + offset
            z = clip_infinite_scores(z, LAYOUT.get_reported_intercept(theta))
            log_probabilities = compute_log_probabilities(z)[np.arange(len(z)), self.codes[rows]]
            weights = arguments.get("sample_weight")
            return float(
                np.average(np.maximum(log_probabilities, _MIN_LOG_PROBABILITY), weights=weights)
            )

        # scikit-learn scores class codes, so that the last class is positive for any labels.
        has_explicit_labels = _EXPLICIT_LABELS.match(repr(self.scorer))
        labels = self.classes if has_explicit_labels else np.arange(len(self.classes))
        estimator = LogisticRegression(**path_model.parameters)
        estimator.classes_, estimator.n_features_in_ = labels, X.column_count
        estimator._has_offset = offset is not None
        estimator._set_theta_matrix(theta_matrix)
        estimator = estimator._bind_offset(X.values, offset)
        return self._call_scorer(estimator, X.values, self.codes[rows], arguments)

    def _call_scorer(
        self, estimator: LogisticRegression, X: Any, codes: IndexArray, arguments: dict[str, Any]
    ) -> float:
        """Call the scorer. If `codes` lacks a class, pass `labels` to a metric that takes it."""
        labels, description = estimator.classes_, repr(self.scorer)
        lacks_class = not np.bincount(codes, minlength=len(labels)).all()
        if lacks_class and description.startswith("make_scorer(") and "labels=" not in description:
            try:
                with config_context(enable_metadata_routing=True):  # Permits extra arguments.
                    metadata = {"labels": labels} | arguments
                    return float(self.scorer(estimator, X, labels[codes], **metadata))
            except TypeError as error:
                if "unexpected keyword argument 'labels'" not in str(error):
                    raise
        return float(self.scorer(estimator, X, labels[codes], **arguments))


def score_test_fold(
    scorer: FoldScorer, dataset: Dataset, path: Sequence[PathModel], rows: IndexArray
) -> list[float]:
    """Score each model of a path on `rows`."""
    X = dataset.X.take_rows(rows)
    offset = None if dataset.offset is None else dataset.offset[rows]
    return [scorer.score_model(path_model, X, offset, rows) for path_model in path]


def check_leave_one_out(dataset: Dataset, spec: ModelSpec, weights: FloatArray) -> None:
    """Raise if approximate leave-one-out is unavailable for these data."""
    coefficient_count = dataset.X.column_count * max(spec.family.score_count, 1)
    if coefficient_count > MAX_HESSIAN_SIZE:
        raise ValueError(
            f'cv="loo" needs the Hessian of {coefficient_count} coefficients, and its limit is '
            f"{MAX_HESSIAN_SIZE}. Use folds, such as cv=5."
        )
    if not find_weighted_classes(dataset, weights).all():
        raise ValueError('cv="loo" needs weight in every class. Drop the classes with none.')


def score_leave_one_out(
    scorer: FoldScorer,
    dataset: Dataset,
    spec: ModelSpec,
    path: Sequence[PathModel],
    models: Sequence[Model],
    alphas: FloatArray,
) -> list[float]:
    """Score the approximate leave-one-out predictions of all rows together."""
    evaluator = DeviceEvaluator(dataset, spec)
    rows, scores = np.arange(dataset.X.row_count), []
    for path_model, model, alpha in zip(path, models, alphas, strict=True):
        # On separated data the Hessian is numerically 0, so the approximation is invalid.
        if model.status == Status.DIVERGING:
            scores.append(-np.inf)
            continue
        fitted_spec = spec.multiply_penalties(alpha, dataset.max_penalty)._replace(init=model.theta)
        aliased = find_aliased_columns(dataset, fitted_spec.unconstrained_mask, spec.intercept)
        changes = evaluator.evaluate(fitted_spec, aliased, compute_loo_predictor_changes)
        offset = changes[: len(rows)] + (0 if dataset.offset is None else dataset.offset)
        scores.append(scorer.score_model(path_model, dataset.X, offset, rows))
    return scores
