"""`LogisticRegression`."""

import warnings
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from jaxlr.api.fit import fit_dataset, fit_penalty_sequence
from jaxlr.estimators.absent_classes import apply_weights, solve_single_class
from jaxlr.estimators.base import (
    LAYOUT,
    Classifier,
    apply_weights_and_penalties,
    make_offset_attributes,
)
from jaxlr.estimators.callbacks import Attributes, StepMonitor, tear_down_callbacks
from jaxlr.estimators.messages import check_inference_weights, prefix_nan_errors
from jaxlr.estimators.parameters import check_parameters, is_unset
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.fitting.solver_driver import SolverOptions
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.prediction import compute_class_probabilities
from jaxlr.host.progress import open_progress_bar
from jaxlr.host.validation.arrays import FloatArray
from jaxlr.inference.result import Inference


class LogisticRegression(Classifier):
    """scikit-learn's logistic regression, with its objective, attributes and shapes.

    Args:
        alpha: The strength of the penalty; 0 for none.
        C: 1 / alpha. Set one of the two.
        l1_ratio: The fraction of the penalty that is L1.
        penalty: "l2", "l1" or "elasticnet" name an `l1_ratio`, and None means no penalty.
        fit_intercept: Whether to fit an intercept, which is never penalized.
        bounds: (lower, upper) limits on `coef_`, as in `jaxlr.fit`.
        class_weight: A dictionary from class to weight, or "balanced".
        tol: The error in any fitted probability at which to stop; at most 1e-6 by default.
        max_iter: The maximum number of Newton steps.
        verbose: Whether to show the steps and the cost.
        warm_start: Whether to start from the previous fit, if it has the same shape.

    `solver`, `dual`, `intercept_scaling`, `random_state` and `n_jobs` do not affect the optimum,
    and are not used.
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        C: float | None = None,
        l1_ratio: float | None = 0.0,
        penalty: str | None = "auto",
        fit_intercept: bool = True,
        bounds: tuple[Any, Any] | None = None,
        class_weight: Any = None,
        tol: float | None = None,
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        solver: str = "auto",
        dual: bool = False,
        intercept_scaling: float = 1.0,
        random_state: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.alpha = alpha
        self.C = C
        self.l1_ratio = l1_ratio
        self.penalty = penalty
        self.fit_intercept = fit_intercept
        self.bounds = bounds
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.solver = solver
        self.dual = dual
        self.intercept_scaling = intercept_scaling
        self.random_state = random_state
        self.n_jobs = n_jobs

    @tear_down_callbacks
    @prefix_nan_errors
    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, **params: Any
    ) -> Self:
        """Fit the model. `offset` is added to each row's decision function.

        With metadata routing, `params` go to the callbacks.
        """
        check_parameters(self)
        alpha, l1_ratio = self._resolve_penalty()
        previous_theta = self._get_theta() if self.warm_start and hasattr(self, "coef_") else None
        dataset, spec, weights = self._read_training_data(X, y, sample_weight, offset)
        hooks = self._make_hooks(X, y, weights, self._route_metadata("fit", params, weights))
        bound_offset = make_offset_attributes(X, offset)
        context = self._init_callback_context(max_subtasks=max(self.max_iter, 1) + 1)
        hooks.begin_task(context, None)

        if (theta_matrix := solve_single_class(dataset, spec, weights)) is not None:
            attributes = _make_attributes(theta_matrix, 0)
        else:
            train, spec = apply_weights_and_penalties(dataset, spec, weights, alpha, l1_ratio)
            spec = self._apply_warm_start(spec, previous_theta)

            def fit_steps(step_count: int) -> Attributes:
                return self._fit_steps(train, spec, step_count) | bound_offset

            with open_progress_bar(bool(self.verbose), desc="jaxlr.fit", unit=" steps") as bar:
                monitor = StepMonitor(hooks, context, fit_steps, bar)
                options = self._make_solver_options(train)
                attributes = monitor.run(partial(self._solve, train, spec, options))
        self.coef_, self.intercept_ = attributes["coef_"], attributes["intercept_"]
        self.n_iter_ = attributes["n_iter_"]
        hooks.end_task(context, lambda: bound_offset)
        return self

    @prefix_nan_errors
    def inference(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, **options: Any
    ) -> Inference:
        """Return `Model.inference(**options)`. The estimator keeps no data, so pass them again."""
        check_is_fitted(self)
        if (alpha := self._resolve_penalty()[0]) > 0:
            raise ValueError(
                f"Inference is unavailable with alpha={alpha:g}: a penalty biases the estimates. "
                "Set alpha=0."
            )
        dataset, spec, weights = self._read_training_data(X, y, sample_weight, offset, reset=False)
        train, spec = apply_weights(dataset, spec, weights)
        solver_options = self._make_solver_options(train)._replace(allows_separation=False)
        model = fit_dataset(train, spec, solver_options)
        refitted, fitted = (
            compute_class_probabilities(train.compute_linear_predictor(theta, spec.layout))
            for theta in (model.theta, self._get_theta())
        )
        max_difference = 10 * max(self.tol or 0, 1e-6)
        if refitted.shape != fitted.shape or np.abs(refitted - fitted).max() > max_difference:
            raise ValueError(
                "These data give another model than the fitted one. Pass the X, y, sample_weight "
                "and offset that were passed to fit."
            )
        if self.class_weight is not None and options.get("groups") is None:
            # Class weights are not frequency weights, even if they are integers.
            options["cov"] = options.get("cov") or "hc1"
        check_inference_weights(weights, options)
        return model.inference(**options)

    def _apply_warm_start(self, spec: ModelSpec, theta: FloatArray | None) -> ModelSpec:
        if theta is None or theta.shape != spec.theta_shape or not np.isfinite(theta).all():
            return spec
        if not self.fit_intercept:
            theta = LAYOUT.expand_column_values(LAYOUT.get_coefficients(theta))
        return spec._replace(init=theta)

    def _solve(
        self, dataset: Dataset, spec: ModelSpec, options: SolverOptions, step_bar: Any = None
    ) -> Attributes:
        (model,) = fit_penalty_sequence(dataset, spec, options, [1.0], step_bar=step_bar)
        return _make_attributes(self._build_theta_matrix(model), model.steps)

    def _fit_steps(self, dataset: Dataset, spec: ModelSpec, step_count: int) -> Attributes:
        """Return the attributes after `step_count` steps, with no warning that it stopped early."""
        options = self._make_solver_options(dataset)._replace(
            max_steps=min(step_count, self.max_iter)
        )
        with warnings.catch_warnings(action="ignore"):
            return self._solve(dataset, spec, options)

    def _is_penalized(self) -> bool:
        return self._resolve_penalty()[0] > 0

    def _resolve_penalty(self) -> tuple[float, float]:
        """Return alpha and the L1 ratio."""
        C: Any = None if is_unset(self.C) else self.C
        if C is not None and self.alpha != 1:
            raise ValueError(
                f"alpha={self.alpha} and C={self.C} both set the penalty. Set only one."
            )
        alpha, l1_ratio = self.alpha if C is None else 1 / C, self.l1_ratio or 0.0
        if self.penalty is None and alpha not in (0, 1):
            raise ValueError("penalty=None contradicts the alpha or C that is set. Omit one.")
        penalty_l1_ratio = {"l1": 1.0, "l2": 0.0}.get(self.penalty or "", l1_ratio)
        if l1_ratio not in (0, penalty_l1_ratio):
            raise ValueError(f"penalty={self.penalty!r} contradicts l1_ratio={l1_ratio}. Omit one.")
        return 0.0 if self.penalty is None else alpha, penalty_l1_ratio


def _make_attributes(theta_matrix: FloatArray, step_count: int) -> Attributes:
    intercept, coef = map(np.copy, LAYOUT.split_parameters(theta_matrix))
    return {"intercept_": intercept, "coef_": coef, "n_iter_": np.array([step_count], np.int32)}
