"""The base class of the estimators: scikit-learn's input conventions, and prediction."""

import copy
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.callback import CallbackSupportMixin
from sklearn.utils import check_X_y
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxlr.api.model import Model
from jaxlr.core.families.registry import BINOMIAL
from jaxlr.core.parameters import ParameterLayout
from jaxlr.core.shape_validation import check_row_values
from jaxlr.core.solvers.solver_selection import select_tolerance
from jaxlr.estimators.absent_classes import apply_weights, clip_infinite_scores
from jaxlr.estimators.callbacks import HookArguments
from jaxlr.estimators.messages import PARAMETER_NAMES, ConvergenceWarning
from jaxlr.formula.new_rows import read_new_rows
from jaxlr.host import prediction
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.in_memory import InMemoryDataset, read_in_memory
from jaxlr.host.errors import format_value
from jaxlr.host.fitting.solver_driver import SolverOptions
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.validation.arrays import FloatArray, read_vector
from jaxlr.host.validation.categories import (
    encode_new_frame,
    encode_training_frame,
    find_categorical_frame,
)
from jaxlr.host.validation.column_values import check_not_negative
from jaxlr.host.validation.features import FeatureMatrix, read_features
from jaxlr.host.validation.fit_arguments import ModelArguments
from jaxlr.host.validation.frame_encoding import FrameEncoding
from jaxlr.host.validation.response_encoders import LABEL_ENCODER

LAYOUT = ParameterLayout()
# A check for NaN would be an extra pass over X. The fit and the prediction detect it.
_VALIDATION_OPTIONS = {"accept_sparse": "csr", "ensure_all_finite": False}


class Classifier(CallbackSupportMixin, ClassifierMixin, BaseEstimator):
    bounds: Any = None  # An earlier pickle lacks it.
    _has_offset = False
    _encoding: FrameEncoding | None = None
    # An X and its offset, for scorers and callbacks, which call predict(X) with no other argument.
    _bound_offset: tuple[Any, Any] | None = None

    def decision_function(self, X: Any, *, offset: Any = None) -> FloatArray:
        """Return the second class's logit, or with more classes a score for each.

        `offset` is a scalar or a value for each row, and is required if the fit had one.
        """
        check_is_fitted(self)
        if offset is None and self._bound_offset is not None and self._bound_offset[0] is X:
            offset = self._bound_offset[1]
        intercept, coef = LAYOUT.split_parameters(self._get_theta())
        # Validation dominates the time for one row, and such an array always passes it.
        is_plain = type(X) is np.ndarray and X.dtype == np.float64 and X.size > 0
        if self._encoding is not None:
            validate_data(self, X, reset=False, skip_check_array=True)
        elif not is_plain or X.shape[1:] != coef.shape[-1:] or hasattr(self, "feature_names_in_"):
            check_not_masked(X=X)
            with _abbreviate_arrays():
                X = validate_data(self, X, reset=False, **_VALIDATION_OPTIONS)
        class_count = len(coef) if coef.ndim == 2 else 0
        features, offset = read_new_rows(
            None,
            None,
            X,
            offset,
            encoding=self._encoding,
            has_offset=self._has_offset,
            class_count=class_count,
        )
        z = prediction.predict_scores(features, coef, intercept, offset)
        return clip_infinite_scores(z, intercept)  # scikit-learn's metrics reject infinity.

    def predict(self, X: Any, *, offset: Any = None) -> NDArray[Any]:
        """Return the most probable class of each row."""
        z = self.decision_function(X, offset=offset)
        return self.classes_[(z > 0).astype(np.intp) if z.ndim == 1 else np.argmax(z, axis=1)]

    def predict_proba(self, X: Any, *, offset: Any = None) -> FloatArray:
        """Return each row's probability of each of `classes_`."""
        return prediction.compute_class_probabilities(self.decision_function(X, offset=offset))

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> FloatArray:
        """Return the logarithms of `predict_proba`."""
        return prediction.compute_log_probabilities(self.decision_function(X, offset=offset))

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return the accuracy of the predictions."""
        check_not_masked(y=y, sample_weight=sample_weight)
        return ClassifierMixin.score(self._bind_offset(X, offset), X, y, sample_weight)

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse array."""
        check_is_fitted(self)
        self.coef_: Any = scipy.sparse.csr_array(self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as a NumPy array."""
        check_is_fitted(self)
        self.coef_ = self.coef_.toarray() if scipy.sparse.issparse(self.coef_) else self.coef_
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _bind_offset(self, X: Any, offset: Any) -> Self:
        """Return a shallow copy whose predictions for the object `X` include `offset`."""
        if offset is None:
            return self
        estimator = copy.copy(self)
        estimator._bound_offset = (X, offset)
        return estimator

    def _route_metadata(self, method: str, metadata: dict[str, Any], weights: Any) -> Any:
        """Return `process_routing`'s result, or None if metadata routing is disabled."""
        if get_config()["enable_metadata_routing"]:
            return process_routing(self, method, sample_weight=weights, **metadata)
        if metadata:
            raise ValueError(
                f"Passing {sorted(metadata)} to {type(self).__name__}.{method} is only supported "
                "if enable_metadata_routing=True. Check the names, or enable metadata routing "
                "with sklearn.set_config."
            )
        return None

    def _make_hooks(self, X: Any, y: Any, weights: FloatArray | None, routed: Any) -> HookArguments:
        if routed is None:
            metadata = {} if weights is None else {"sample_weight": weights}
            return HookArguments(self, X, y, metadata, metadata)
        return HookArguments(
            self, X, y, routed.callback.on_fit_task_begin, routed.callback.on_fit_task_end
        )

    def _read_training_data(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, reset: bool = True
    ) -> tuple[InMemoryDataset, ModelSpec, FloatArray | None]:
        """Return an unweighted dataset, an unpenalized spec, and the weight of each row."""
        check_not_masked(X=X, y=y)
        features, y = self._read_features(X, y, reset)
        if y.dtype.kind == "O" or (y.dtype.kind == "f" and np.any(y != np.rint(y))):
            check_classification_targets(y)
        arguments = ModelArguments(intercept=self.fit_intercept, bounds=self.bounds)
        dataset, spec = read_in_memory(features, y, arguments, offset=offset, encoder=LABEL_ENCODER)
        classes = np.asarray(dataset.classes).astype(y.dtype)
        if reset:
            self.classes_, self.solver_, self._has_offset = classes, "newton", offset is not None
        weights = None if sample_weight is None else _read_sample_weight(sample_weight, len(y))
        if self.class_weight is not None:
            class_weights = _read_class_weight(self.class_weight, classes, y, weights)
            weights = _multiply_weights(class_weights[dataset.y.astype(np.intp)], weights)
        if weights is not None:
            features.check_finite(np.flatnonzero(weights == 0))
        return dataset, spec, weights

    def _read_features(self, X: Any, y: Any, reset: bool) -> tuple[FeatureMatrix, NDArray[Any]]:
        """Return the columns to fit, and y as an array."""
        if not reset and self._encoding is not None:
            features = encode_new_frame(X, self._encoding)
            y = _read_labels(y, features.row_count)
        elif (frame := find_categorical_frame(X)) is not None:
            validate_data(self, X, y, reset=reset, skip_check_array=True)
            y = _read_labels(y, len(frame))
            penalized_mask = np.full(frame.shape[1], self._is_penalized())
            features = encode_training_frame(frame, lambda _: penalized_mask, self.fit_intercept)
        else:
            # scikit-learn's conversion takes a quarter of a small fit's time.
            options = _VALIDATION_OPTIONS | {"skip_check_array": _needs_no_conversion(X, y)}
            with _abbreviate_arrays():
                X, y = validate_data(self, X, y, reset=reset, **options)
            names = getattr(self, "feature_names_in_", None)
            features = read_features(X)._replace(names=None if names is None else names.tolist())
        if reset:
            self._encoding = features.encoding
            self.coef_names_ = None if features.names is None else np.array(features.names, object)
        return features, y

    def _is_penalized(self) -> bool:
        """Return whether every level of a categorical column gets a coefficient."""
        return True

    def _make_solver_options(self, dataset: Dataset) -> SolverOptions:
        # On small data an extra step is cheap, and scikit-learn's checks compare to 1e-7.
        default_tol = select_tolerance(BINOMIAL, "auto", np.float64, is_small_fit=dataset.is_small)
        tol = default_tol if self.tol is None else self.tol
        return SolverOptions(
            "auto",
            tol,
            self.max_iter,
            allows_separation=True,
            convergence_warning_type=ConvergenceWarning,
            parameter_names=PARAMETER_NAMES,
        )

    def _build_theta_matrix(self, model: Model) -> FloatArray:
        """Return [intercept, *coef] for each row of `coef_`. An absent class has intercept -inf."""
        theta, class_count = np.atleast_2d(model.theta), len(self.classes_)
        if len(theta) in (1, class_count):
            return theta
        coef = np.zeros((class_count, model.coef.shape[-1]))
        theta_matrix = LAYOUT.expand_column_values(coef, -np.inf)
        theta_matrix[np.isin(self.classes_, np.asarray(model.classes))] = theta
        return theta_matrix

    def _set_theta_matrix(self, theta_matrix: FloatArray) -> None:
        self.intercept_, self.coef_ = map(np.copy, LAYOUT.split_parameters(theta_matrix))

    def _get_theta(self) -> FloatArray:
        """Return the fitted attributes as jaxlr's theta. Callers may have assigned to them."""
        coef = self.coef_.toarray() if scipy.sparse.issparse(self.coef_) else self.coef_
        theta_matrix = np.column_stack([np.broadcast_to(self.intercept_, len(coef)), coef])
        return theta_matrix[0] if len(theta_matrix) == 1 else theta_matrix


def _read_sample_weight(sample_weight: Any, row_count: int) -> FloatArray:
    weights = read_vector("sample_weight", sample_weight)
    weights = np.full(row_count, weights) if weights.ndim == 0 else weights
    check_row_values("sample_weight", weights, row_count)
    check_not_negative("sample_weight", weights)
    if not weights.any():
        raise ValueError("sample_weight is zero for all rows. At least one must be positive.")
    return weights


def _read_class_weight(
    class_weight: Any, classes: NDArray[Any], y: NDArray[Any], sample_weight: FloatArray | None
) -> FloatArray:
    """Return each class's weight. With "balanced", it is infinite for a class of no weight."""
    with np.errstate(divide="ignore"):
        weights = compute_class_weight(
            class_weight, classes=classes, y=y, sample_weight=sample_weight
        )
    if not np.all(weights >= 0) or (sample_weight is None and np.isinf(weights).any()):
        raise ValueError(
            f"class_weight={format_value(class_weight)} must hold finite numbers of at least 0."
        )
    return weights


def _multiply_weights(
    row_class_weights: FloatArray, sample_weight: FloatArray | None
) -> FloatArray:
    weights = row_class_weights
    if sample_weight is not None:
        weights = np.where(sample_weight > 0, weights, 0) * sample_weight  # Avoids inf * 0.
    if not weights.any():
        raise ValueError("class_weight is zero for all rows. At least one must be positive.")
    return weights


def check_not_masked(**arguments: Any) -> None:
    """Raise for a masked entry, whose underlying value scikit-learn's validation would use."""
    for name, values in arguments.items():
        parts = values if isinstance(values, list | tuple) else [values]
        if any(np.ma.isMaskedArray(part) and np.ma.is_masked(part) for part in parts):
            raise ValueError(
                f"{name} has masked entries, which are missing values like NaN. Impute them, or "
                "drop their rows."
            )


def make_offset_attributes(X: Any, offset: Any) -> dict[str, Any]:
    """Return the attributes that bind `offset` to `X` in a callback's `fitted_estimator`."""
    return {} if offset is None else {"_bound_offset": (X, offset)}


def _abbreviate_arrays() -> Any:
    """Return a context in which scikit-learn's errors show at most 6 values of a vector."""
    return np.printoptions(threshold=6, edgeitems=3)


def apply_weights_and_penalties(
    dataset: InMemoryDataset,
    spec: ModelSpec,
    weights: FloatArray | None,
    alpha: float,
    l1_ratio: float,
) -> tuple[Dataset, ModelSpec]:
    """Return the dataset and the spec of one fit. The dataset shares X on the device."""
    weighted_dataset, spec = apply_weights(dataset, spec, weights)
    alphas = np.full(spec.column_count, float(alpha))
    l2, l1 = (1 - l1_ratio) * alphas, l1_ratio * alphas
    return weighted_dataset, spec.with_penalties(l2, l1, weighted_dataset.weight_scale)


def _read_labels(y: Any, row_count: int) -> Any:
    """Validate y as `validate_data` would."""
    with _abbreviate_arrays():
        return check_X_y(np.empty((row_count, 1)), y, ensure_all_finite=False)[1]


def _needs_no_conversion(X: Any, y: Any) -> bool:
    """Return whether scikit-learn's `check_X_y` would return X and y unchanged."""
    if type(X) is not np.ndarray or type(y) is not np.ndarray:
        return False
    has_valid_shapes = X.ndim == 2 and X.size > 0 and y.shape == X.shape[:1]
    has_valid_dtypes = X.dtype in (np.float64, np.float32) and y.dtype.kind in "biuf"
    return has_valid_shapes and has_valid_dtypes and bool(np.isfinite(y).all())
