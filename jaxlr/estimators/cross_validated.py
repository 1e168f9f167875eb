"""`LogisticRegressionCV`."""

import math
import reprlib
from itertools import product
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping

from jaxlr.api.fit import fit_dataset
from jaxlr.api.model import Model
from jaxlr.api.path_fitting import fit_alphas, read_alphas
from jaxlr.estimators import scoring
from jaxlr.estimators.absent_classes import average_theta_matrices, solve_single_class
from jaxlr.estimators.base import (
    LAYOUT,
    Classifier,
    apply_weights_and_penalties,
    check_not_masked,
    make_offset_attributes,
)
from jaxlr.estimators.callbacks import tear_down_callbacks
from jaxlr.estimators.messages import prefix_nan_errors
from jaxlr.estimators.parameters import check_parameters, is_unset
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.in_memory import InMemoryDataset
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.progress import open_progress_bar
from jaxlr.host.validation.arrays import FloatArray, IndexArray, read_vector

_LOG_LOSS = "neg_log_loss"
_DEFAULT_ALPHA_COUNT = 10
_SHARED_PARAMETERS = (
    "fit_intercept",
    "bounds",
    "class_weight",
    "tol",
    "max_iter",
    "solver",
    "random_state",
)


class Fold(NamedTuple):
    train_counts: IndexArray  # The number of times that each row is in the training set.
    test_rows: IndexArray | None  # None for approximate leave-one-out.


class PathResult(NamedTuple):
    """Each list has one element for each alpha."""

    theta_matrices: list[FloatArray]
    scores: list[float]
    step_counts: list[int]


class LogisticRegressionCV(Classifier):
    """`LogisticRegression` with its penalty chosen by cross-validation, as in scikit-learn.

    Args:
        alphas: The penalties to try, or their count, log-spaced from 1e4 down to 1e-4.
        Cs: The same, as 1 / alpha. Set one of the two.
        l1_ratios: The L1 ratios to try.
        cv: A number of stratified folds (5 by default), a splitter, (train, test) pairs, or "loo"
            for approximate leave-one-out, which counts as one fold of all rows.
        scoring: A scorer or its name; None is accuracy. `score` uses it too.
        refit: Whether to fit all rows at the best penalty, or average each fold's best model.
        use_legacy_attributes: Whether to index the fitted attributes by class, as
            scikit-learn does with this option.

    The other arguments are those of `LogisticRegression`.
    """

    # `score` only forwards sample_weight, so it is an error if the scorer does not request it.
    __metadata_request__score: ClassVar[dict[str, Any]] = {"sample_weight": UNUSED}

    def __init__(
        self,
        *,
        alphas: Any = _DEFAULT_ALPHA_COUNT,
        Cs: Any = None,
        l1_ratios: Any = (0.0,),
        cv: Any = None,
        scoring: Any = _LOG_LOSS,
        refit: bool = True,
        fit_intercept: bool = True,
        bounds: tuple[Any, Any] | None = None,
        class_weight: Any = None,
        tol: float | None = None,
        max_iter: int = 100,
        verbose: int = 0,
        solver: str = "auto",
        dual: bool = False,
        intercept_scaling: float = 1.0,
        random_state: Any = None,
        n_jobs: int | None = None,
        use_legacy_attributes: bool = False,
    ) -> None:
        self.alphas = alphas
        self.Cs = Cs
        self.l1_ratios = l1_ratios
        self.cv = cv
        self.scoring = scoring
        self.refit = refit
        self.fit_intercept = fit_intercept
        self.bounds = bounds
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.verbose = verbose
        self.solver = solver
        self.dual = dual
        self.intercept_scaling = intercept_scaling
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.use_legacy_attributes = use_legacy_attributes

    @tear_down_callbacks
    @prefix_nan_errors
    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, **params: Any
    ) -> Self:
        """Fit the model. With routing, `params` go to the splitter, scorer and callbacks."""
        check_parameters(self)
        self.alphas_, self.Cs_, self.l1_ratios_ = self._read_grid()
        dataset, spec, weights = self._read_training_data(X, y, sample_weight, offset)
        routed = self._route_metadata("fit", params, weights)
        hooks = self._make_hooks(X, y, weights, routed)
        scorer = scoring.FoldScorer(
            None if self.scoring == _LOG_LOSS else self._get_scorer(),
            self.classes_,
            dataset.y.astype(np.intp),
            _get_scorer_arguments(routed, weights),
        )
        # With weights, even of 1, the fit of all rows shares the folds' compiled program.
        weights = dataset.row_weights if weights is None else weights
        splitter_arguments = {} if routed is None else routed.splitter.get("split", {})
        folds = self._make_folds(dataset, spec, scorer.codes, weights, splitter_arguments)
        shape = len(folds), len(self.l1_ratios_), len(self.alphas_)
        context = self._init_callback_context(max_subtasks=shape[0] * shape[1])
        hooks.begin_task(context, None)

        paths: list[PathResult] = []
        with open_progress_bar(
            bool(self.verbose), desc="jaxlr", unit=" fits", total=math.prod(shape)
        ) as bar:
            for fold, l1_ratio in product(folds, self.l1_ratios_):
                hooks.begin_task(path_context := context.subcontext(task_name="path"), None)
                paths.append(self._fit_path(dataset, spec, weights, fold, l1_ratio, scorer, bar))
                hooks.end_task(path_context, None)

        self.scores_ = np.reshape([path.scores for path in paths], shape)
        self.n_iter_ = np.reshape([path.step_counts for path in paths], shape)
        thetas = np.array([path.theta_matrices for path in paths])
        thetas = thetas.reshape(shape + thetas.shape[2:])
        intercepts, self.coefs_paths_ = LAYOUT.split_parameters(thetas)
        if self.fit_intercept:  # scikit-learn stores the intercept last.
            self.coefs_paths_ = np.concatenate([self.coefs_paths_, intercepts[..., None]], axis=-1)
        self._select_model(thetas, dataset, spec, weights)
        if self.use_legacy_attributes and not is_unset(self.use_legacy_attributes):
            self.__dict__.update(self._get_attributes_by_class())
        hooks.end_task(context, lambda: make_offset_attributes(X, offset))
        return self

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, **score_params: Any
    ) -> float:
        """Return the `scoring` of the predictions: by default the negative log loss."""
        check_not_masked(y=y, sample_weight=sample_weight)
        routed = self._route_metadata("score", score_params, sample_weight)
        arguments = _get_scorer_arguments(routed, sample_weight)
        return self._get_scorer()(self._bind_offset(X, offset), X, y, **arguments)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the routing of metadata to the splitter, the scorer and the callbacks."""
        scoring = MethodMapping().add(caller="fit", callee="score")
        return (
            super()
            .get_metadata_routing()
            .add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
            .add(
                scorer=self._get_scorer(),
                method_mapping=scoring.add(caller="score", callee="score"),
            )
        )

    def _get_scorer(self) -> Any:
        # "warn" is the default of scikit-learn's estimator, where it means accuracy.
        return get_scorer("accuracy" if self.scoring in (None, "warn") else self.scoring)

    def _read_grid(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the values of alpha, of C and of l1_ratio."""
        if is_unset(self.Cs):
            is_count = isinstance(self.alphas, Integral)
            alphas = read_alphas(np.logspace(4, -4, self.alphas) if is_count else self.alphas)
            Cs = _compute_reciprocal(alphas)
        elif np.asarray(self.alphas).tolist() != _DEFAULT_ALPHA_COUNT:
            raise ValueError("alphas and Cs both set the penalties. Set only one.")
        else:
            is_count = isinstance(self.Cs, Integral)
            Cs = np.logspace(-4, 4, self.Cs) if is_count else np.array(self.Cs, float)
            if Cs.ndim != 1 or not len(Cs) or not np.all(Cs > 0):
                raise ValueError(f"Cs must list positive numbers, not {reprlib.repr(self.Cs)}.")
            alphas = read_alphas(_compute_reciprocal(Cs))
        l1_ratios = np.array(read_vector("l1_ratios", self.l1_ratios))
        is_in_range = np.all((l1_ratios >= 0) & (l1_ratios <= 1))
        if l1_ratios.ndim != 1 or not len(l1_ratios) or not is_in_range:
            raise ValueError(
                f"l1_ratios must list numbers from 0 to 1, not {reprlib.repr(self.l1_ratios)}."
            )
        return alphas, Cs, l1_ratios

    def _make_folds(
        self,
        dataset: Dataset,
        spec: ModelSpec,
        codes: IndexArray,
        weights: FloatArray,
        arguments: dict[str, Any],
    ) -> list[Fold]:
        rows = np.arange(dataset.X.row_count)
        if isinstance(self.cv, str):
            scoring.check_leave_one_out(dataset, spec, weights)
            return [Fold(np.ones_like(rows), None)]
        # Stratified splitting requires a class with at least one row for each fold.
        default_count = int(np.clip(np.bincount(codes).max(), 2, 5))
        splitter = check_cv(default_count if self.cv is None else self.cv, codes, classifier=True)
        folds: list[Fold] = []
        for train, test in splitter.split(dataset.X.values, codes, **arguments):
            if not (weights[train].any() and weights[test].any()):
                raise ValueError(
                    f"Fold {len(folds)} of cv has no weight in its training or test rows. Drop the "
                    "rows whose sample_weight or class_weight is 0, or shuffle."
                )
            folds.append(Fold(np.bincount(rows[train], minlength=len(rows)), rows[test]))
        if not folds:
            raise ValueError("cv gave no folds. Pass a splitter, or a list of (train, test) pairs.")
        return folds

    def _fit_path(
        self,
        dataset: InMemoryDataset,
        spec: ModelSpec,
        weights: FloatArray,
        fold: Fold,
        l1_ratio: float,
        scorer: scoring.FoldScorer,
        bar: Any,
    ) -> PathResult:
        alphas, weights = self.alphas_, weights * fold.train_counts
        models: list[Model] = []
        if (theta_matrix := solve_single_class(dataset, spec, weights)) is not None:
            thetas, step_counts = [theta_matrix] * len(alphas), [0] * len(alphas)
        else:
            train, spec = apply_weights_and_penalties(dataset, spec, weights, 1.0, l1_ratio)
            models = fit_alphas(train, spec, self._make_solver_options(dataset), alphas, bar)
            thetas = [self._build_theta_matrix(model) for model in models]
            step_counts = [model.steps for model in models]

        parameters = {name: getattr(self, name) for name in _SHARED_PARAMETERS}
        name, penalties = ("alpha", alphas) if is_unset(self.Cs) else ("C", self.Cs_)
        path = [
            scoring.PathModel(theta, parameters | {name: penalty, "l1_ratio": float(l1_ratio)})
            for theta, penalty in zip(thetas, penalties.tolist(), strict=True)
        ]
        if fold.test_rows is None:
            scores = scoring.score_leave_one_out(scorer, train, spec, path, models, alphas)
        else:
            scores = scoring.score_test_fold(scorer, dataset, path, fold.test_rows)
        return PathResult(thetas, scores, step_counts)

    def _select_model(
        self, thetas: FloatArray, dataset: InMemoryDataset, spec: ModelSpec, weights: FloatArray
    ) -> None:
        """Set the penalty and the coefficients. Of equal scores, the first alpha is selected."""
        scores = np.nan_to_num(self.scores_.swapaxes(1, 2), nan=-np.inf, neginf=-np.inf)
        scores = scores.sum(axis=0, keepdims=True) if self.refit else scores
        best_indices = scores.reshape(len(scores), -1).argmax(axis=1)
        alpha_indices, ratio_indices = np.unravel_index(best_indices, scores.shape[1:])
        self.l1_ratio_ = float(self.l1_ratios_[ratio_indices].mean())
        if is_unset(self.Cs):
            self.alpha_ = float(self.alphas_[alpha_indices].mean())
            self.C_ = float(_compute_reciprocal(self.alpha_))
        else:
            self.C_ = float(self.Cs_[alpha_indices].mean())
            self.alpha_ = 1 / self.C_
        best_thetas = thetas[np.arange(len(thetas)), ratio_indices, alpha_indices]
        theta_matrix = average_theta_matrices(best_thetas)
        if self.refit and solve_single_class(dataset, spec, weights) is None:
            train, spec = apply_weights_and_penalties(
                dataset, spec, weights, self.alpha_, self.l1_ratio_
            )
            if np.isfinite(best_thetas).all():
                spec = spec._replace(init=theta_matrix.reshape(spec.theta_shape))
            model = fit_dataset(train, spec, self._make_solver_options(dataset))
            theta_matrix = self._build_theta_matrix(model)
        self._set_theta_matrix(theta_matrix)

    def _get_attributes_by_class(self) -> dict[str, Any]:
        """Return the attributes in the layout of `use_legacy_attributes=True`."""
        labels = self.classes_[-len(self.coef_) :]
        paths = self.coefs_paths_.transpose(3, 0, 2, 1, 4)
        return {
            "scores_": {label: self.scores_.swapaxes(1, 2).copy() for label in labels},
            "coefs_paths_": dict(zip(labels, paths, strict=True)),
            "n_iter_": self.n_iter_.swapaxes(1, 2)[None],
            "alpha_": np.full(len(labels), self.alpha_),
            "C_": np.full(len(labels), self.C_),
            "l1_ratio_": np.full(len(labels), self.l1_ratio_),
        }


def _get_scorer_arguments(routed: Any, weights: Any) -> dict[str, Any]:
    if routed is not None:
        return routed.scorer.score
    return {} if weights is None else {"sample_weight": weights}


def _compute_reciprocal(values: Any) -> Any:
    with np.errstate(divide="ignore"):
        return 1 / np.asarray(values, float)
