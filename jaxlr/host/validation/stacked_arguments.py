"""The arguments of `fit_many`, each of which is shared or stacked on a leading axis of fits."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.core.shape_validation import check_feature_shape, check_row_values
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.devices import enable_float64, is_device_resident, is_on_one_accelerator
from jaxlr.host.validation.arrays import (
    FloatArray,
    IndexArray,
    check_aligned,
    is_pandas,
    make_nonfinite_error,
    to_numbers,
    to_numpy,
)
from jaxlr.host.validation.column_values import (
    check_column_labels,
    check_not_negative,
    read_penalty,
)
from jaxlr.host.validation.device_inputs import (
    compute_ranges,
    get_encoded_classes,
    is_encoded_response,
)
from jaxlr.host.validation.features import FeatureMatrix, read_features
from jaxlr.host.validation.fit_arguments import ModelArguments, read_model_spec
from jaxlr.host.validation.rank import compute_column_rank
from jaxlr.host.validation.response import (
    RawResponse,
    Response,
    get_category_order,
    merge_level_orders,
)
from jaxlr.host.validation.response_encoders import ResponseEncoder, get_response_encoder
from jaxlr.host.validation.weights import compute_max_penalty, compute_weight_scale, rescale_penalty

Arrays = dict[str, NDArray[Any]]


class StackedArguments(NamedTuple):
    """`varying` and `shared` are the arguments of `solve_stacked_fits`."""

    varying: Arrays
    shared: Arrays
    fit_count: int
    feature_names: list[Hashable] | None
    classes: NDArray[Any] | None

    @property
    def arrays(self) -> Arrays:
        return self.shared | self.varying

    def check_values(self, fit_index: int, encoder: ResponseEncoder) -> None:
        """Raise with the location of any invalid value in the active rows of one fit."""
        with enable_float64():
            arrays = self.shared | {name: each[fit_index] for name, each in self.varying.items()}
        arrays = jax.device_get(arrays)
        weights = arrays.get("weights", np.ones(len(arrays["y"])))
        check_not_negative(f"weights of fit {fit_index}", weights)
        prefix = f" in fit {fit_index}, row"
        for name in ("weights", "X", "scan", "y", "offset"):
            for row, *columns in np.argwhere(~np.isfinite(arrays.get(name, []))):
                if name == "weights" or weights[row] > 0:
                    location = f"{prefix} {row}" + "".join(f", column {j}" for j in columns)
                    raise make_nonfinite_error(name, arrays[name][row, *columns], location)
        y = np.where(weights > 0, arrays["y"], 0)
        encoder.check_values(RawResponse(y, format_location=lambda row: f"{prefix} {row}"))

    def find_aliased_columns(self, spec: ModelSpec) -> IndexArray:
        """Return the columns of a shared X that are aliased in every fit."""
        arrays, no_columns = self.arrays, np.empty(0, np.intp)
        if "X" not in self.shared or not spec.unpenalized_mask.any():
            return no_columns
        X = jax.device_get(arrays["X"])
        if "weights" in arrays:
            X = X[np.atleast_2d(arrays["weights"] > 0).any(axis=0)]
        if X.size == 0 or not np.isfinite(X).all():  # `check_values` reports the location.
            return no_columns
        columns = np.flatnonzero(spec.unpenalized_mask[: X.shape[1]])
        aliased = compute_column_rank(FeatureMatrix(X, None), columns, spec.intercept, None).aliased
        return aliased if len(aliased) < len(arrays["init"]) else no_columns

    def drop_columns(self, columns: IndexArray, intercept: bool) -> StackedArguments:
        """Remove columns of a shared X, with their penalties and initial values."""
        if len(columns) == 0:
            return self
        shared = self.shared | {"init": np.delete(self.shared["init"], columns + intercept)}
        for name in shared.keys() & {"X", "l2", "l1"}:
            shared[name] = np.delete(jax.device_get(shared[name]), columns, axis=-1)
        return self._replace(shared=shared)

    def rescale_weights(self) -> tuple[StackedArguments, FloatArray]:
        """Divide each fit's weights and penalties by its weight scale, and return the scales."""
        weights = self.arrays.get("weights")
        if weights is None or weights.dtype.kind != "f":
            return self, np.ones(self.fit_count)
        # XLA would flush float32 subnormals in the conversion to float64.
        weights = weights.astype(np.float64, copy=False)
        scale, rescaled = compute_weight_scale(weights)[..., None], {"weights": weights}
        if np.any(scale != 1):
            rescaled["weights"] = weights / scale
            max_penalty = compute_max_penalty(rescaled["weights"].sum(axis=-1, keepdims=True))
            for name in self.shared.keys() & {"l2", "l1"}:
                rescaled[name] = np.minimum(rescale_penalty(self.shared[name], scale), max_penalty)
        shared = {name: values for name, values in self.shared.items() if name not in rescaled}
        if weights.ndim == 1:
            result = self._replace(shared=shared | rescaled)
        else:
            result = self._replace(shared=shared, varying=self.varying | rescaled)
        return result, np.broadcast_to(scale[..., 0], self.fit_count)


def read_stacked_arguments(
    X: Any, y: Any, arguments: ModelArguments, row_arguments: dict[str, Any]
) -> tuple[StackedArguments, ModelSpec]:
    """`row_arguments` holds weights, offset and scan, any of which can be None."""
    features, encoder = read_features(X), get_response_encoder(arguments.family)
    row_arguments = {name: values for name, values in row_arguments.items() if values is not None}
    if is_sparse(features.values):
        raise TypeError("X is sparse, which fit_many does not take. Call jaxlr.fit in a loop.")
    is_encoded = is_on_one_accelerator(y) and is_encoded_response(y, compute_ranges(y)[0], encoder)
    arrays = {"X": features.values, "y": y if is_encoded else to_numpy("y", y)}
    for name, values in row_arguments.items():
        stays_on_device = name in ("scan", "offset") and is_device_resident(values)
        arrays[name] = values if stays_on_device else to_numbers(name, to_numpy(name, values))
    stacked_names = [name for name, values in arrays.items() if values.ndim == 2 + (name == "X")]
    has_scan = "scan" in arrays
    fit_count = _count_fits({name: len(arrays[name]) for name in stacked_names}, has_scan)
    column_count = _check_shapes(arrays, stacked_names) + has_scan
    _check_indexes(X, row_arguments | {"y": y})

    l2, l1 = (
        _expand_mapping(name, getattr(arguments, name), features, has_scan) for name in ("l2", "l1")
    )
    columns = FeatureMatrix(np.empty((0, column_count)), None)
    spec = read_model_spec(arguments._replace(l2=l2, l1=l1), columns, None)
    for name, values in (("l2", arguments.l2), ("l1", arguments.l1), ("init", arguments.init)):
        has_scan_entry = has_scan and is_pandas(values)
        check_column_labels(features.names, name, values.iloc[:-1] if has_scan_entry else values)

    if is_encoded:
        classes = get_encoded_classes(y, encoder)
    elif encoder.has_classes:
        arrays["y"], classes = _encode_labels(encoder, y, arrays["y"], arrays.get("weights"))
    else:
        arrays["y"], classes = to_numbers("y", arrays["y"]), None
    varying = {name: arrays.pop(name) for name in stacked_names}
    init = spec.build_initial_theta()
    arrays["init"] = init if spec.intercept else spec.layout.get_coefficients(init)
    arrays |= {"l2": spec.l2} if spec.l1 is None else {"l2": spec.l2, "l1": spec.l1}
    names = _append_scan_name(features.names) if has_scan else features.names
    return StackedArguments(varying, arrays, fit_count, names, classes), spec


def _count_fits(lengths: dict[str, int], has_scan: bool) -> int:
    if not lengths or (has_scan and "scan" not in lengths):
        raise ValueError(
            "fit_many needs a leading axis of fits: X of shape (fits, rows, columns), or y, "
            "weights or offset of shape (fits, rows), as scan must have. For one fit use jaxlr.fit."
        )
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        raise ValueError(
            f"The leading axes must have the same number of fits, at least 1, but have lengths "
            f"{lengths}. A shared y, weights or offset must be a vector."
        )
    return next(iter(lengths.values()))


def _check_shapes(arrays: Arrays, stacked_names: list[str]) -> int:
    """Validate the shapes of one fit, and return the column count of X."""
    shapes = {name: values.shape[name in stacked_names :] for name, values in arrays.items()}
    feature_shape = shapes.pop("X")
    try:
        check_feature_shape(feature_shape)
        for name, shape in shapes.items():
            check_row_values(name, np.broadcast_to(0.0, shape), feature_shape[0])
    except ValueError as error:
        actual = ", ".join(f"{name} {values.shape}" for name, values in arrays.items())
        raise ValueError(
            f"In each fit, {error} The fits go on the first axis; the shapes are {actual}."
        ) from None
    return feature_shape[1]


def _check_indexes(X: Any, row_arguments: dict[str, Any]) -> None:
    """Raise if pandas arguments differ in their labels of rows, or in their labels of fits."""
    # A stacked frame has a row for each fit, and a column for each row of X.
    frames = {name: v for name, v in row_arguments.items() if is_pandas(v) and v.ndim == 2}
    vectors = row_arguments | {name: frame.iloc[0] for name, frame in frames.items()}
    for name, values in row_arguments.items():
        if isinstance(values, list | tuple) and is_pandas(values[0]):
            vectors[name] = dict(enumerate(values))
    check_aligned(X=X, **vectors)
    check_aligned(**frames)


def _append_scan_name(names: list[Hashable] | None) -> list[Hashable] | None:
    if names is None:
        return None
    scan_name = "scan"
    while scan_name in names:
        scan_name += "_"
    return [*names, scan_name]


def _get_level_order(y: Any) -> list[Any] | None:
    """Return the order of the levels of y, which can be a sequence of categorical vectors."""
    if not (isinstance(y, list | tuple) and hasattr(y[0], "__len__") and np.ndim(y[0]) == 1):
        return get_category_order(y)
    orders = [order for order in map(get_category_order, y) if order is not None]
    return merge_level_orders(orders) if orders else None


def _encode_labels(
    encoder: ResponseEncoder, y: Any, labels: NDArray[Any], weights: NDArray[Any] | None
) -> Response:
    """Encode the labels of all fits together. A row of weight 0 can hold any value."""
    if weights is not None:
        is_active = weights != 0
        is_active = is_active.any(axis=0) if is_active.ndim > labels.ndim else is_active
        is_active = np.broadcast_to(is_active, labels.shape)
        labels = np.where(is_active, labels, labels.flat[np.argmax(is_active)])

    def format_location(index: int) -> str:
        fit_index, row = divmod(index, labels.shape[-1])
        return f" in fit {fit_index}, row {row}" if labels.ndim == 2 else f" in row {row}"

    levels = _get_level_order(y)
    flat_y = RawResponse(labels.ravel(), (*levels,) if levels else None, False, format_location)
    values, classes = encoder.encode_response(flat_y, None)
    return Response(values.reshape(labels.shape), classes)


def _expand_mapping(name: str, penalty: Any, X: FeatureMatrix, has_scan: bool) -> Any:
    """Convert a penalty by column name, in which the scanned column is "scan", to an array."""
    if X.names is None or not isinstance(penalty, Mapping):
        return penalty
    names = [*X.names, "scan"] if has_scan else X.names
    return read_penalty(name, penalty, FeatureMatrix(np.empty((0, len(names))), names))
