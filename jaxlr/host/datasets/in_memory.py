"""`InMemoryDataset`, and reading one from the arguments of a fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.core.shape_validation import check_feature_shape, check_row_values
from jaxlr.host.datasets.base import Dataset, SpanningRows, get_dataset_fields
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.device_transfer import (
    DeviceMatrix,
    MatrixOptions,
    RowValues,
    build_device_dataset,
    build_device_matrix,
    select_matrix_device,
)
from jaxlr.host.runtime.devices import get_device, is_sharded
from jaxlr.host.validation.arrays import (
    BoolArray,
    FloatArray,
    check_aligned,
    is_pandas,
    read_offset,
)
from jaxlr.host.validation.categories import encode_training_frame, find_categorical_frame
from jaxlr.host.validation.device_inputs import read_device_row_values
from jaxlr.host.validation.features import FeatureMatrix, read_features
from jaxlr.host.validation.fit_arguments import (
    ModelArguments,
    check_class_offset,
    find_active_rows,
    read_model_spec,
    read_weights,
)
from jaxlr.host.validation.response import Response, drop_empty_classes, read_raw_response
from jaxlr.host.validation.response_encoders import ResponseEncoder, get_response_encoder
from jaxlr.host.validation.weights import rescale_weights


class MatrixCache:
    """The last `DeviceMatrix` that was built for any of the datasets that share this cache."""

    def __init__(self) -> None:
        self._source: Any = None
        self._key: tuple[Any, MatrixOptions] | None = None
        self._matrix: DeviceMatrix | None = None

    def get_matrix(self, X: Any, device: Any, options: MatrixOptions) -> DeviceMatrix:
        if self._matrix is None or self._source is not X or self._key != (device, options):
            self._matrix = None  # Release the device's memory first.
            self._matrix = build_device_matrix(X, device, options)
            self._source, self._key = X, (device, options)
        return self._matrix


@dataclass(frozen=True, eq=False, kw_only=True)
class InMemoryDataset(Dataset):
    """A dataset with a single partition. Datasets that are derived from it share `matrix_cache`."""

    matrix_cache: MatrixCache | None = field(default_factory=MatrixCache)

    is_partitioned = False

    @property
    def row_count(self) -> int:
        mask = self.active_mask
        return self.X.row_count if mask is None else int(np.count_nonzero(mask))

    @property
    def total_weight(self) -> float:
        weights = self.row_values.weights
        return float(self.X.row_count if weights is None else weights.sum())

    def map_partitions[T](self, function: Callable[[Dataset], T]) -> Iterator[T]:
        return iter([function(self)])

    def get_spanning_rows(self) -> SpanningRows:
        return SpanningRows(self.X, self.active_mask)

    def to_device(self, spec: ModelSpec, preserves_columns: bool = False) -> DeviceDataset:
        X, cache = self.X.values, self.matrix_cache or MatrixCache()
        device = select_matrix_device(X, self.device, spec.theta_shape)
        options = MatrixOptions(
            centers_sparse=not preserves_columns and spec.intercept and is_sparse(X),
            pads_columns=not preserves_columns,
            predictor_count=spec.family.predictor_count,
            predictor_size=max(spec.family.predictor_count, spec.family.predictor_size),
        )
        matrix = cache.get_matrix(X, device, options)
        return build_device_dataset(matrix, self.row_values)

    def with_matrix_cache(self, is_enabled: bool = True) -> Self:
        return replace(self, matrix_cache=MatrixCache() if is_enabled else None)

    def with_weights(self, weights: FloatArray) -> InMemoryDataset:
        """Set weights in the user's units. A class with no positive weight is dropped."""
        assert self.classes is not None
        active_mask = find_active_rows(weights)
        y, classes = drop_empty_classes(Response(self.y, self.classes), active_mask)
        if (offset := self.offset) is not None and offset.ndim == 2:
            offset = offset.compress(np.isin(self.classes, np.asarray(classes)), axis=1)
        weights, weight_scale = rescale_weights(weights)
        return replace(
            self,
            row_values=RowValues(y, weights, offset),
            classes=classes,
            active_mask=active_mask,
            weight_scale=weight_scale,
        )


def replace_features(dataset: Dataset, X: FeatureMatrix) -> InMemoryDataset:
    """Return the rows in memory with other columns, and with a separate cache."""
    fields: dict[str, Any] = get_dataset_fields(dataset) | {"X": X}
    return InMemoryDataset(**fields)


def replace_row_values(dataset: Dataset, **row_values: Any) -> Dataset:
    """Replace an encoded `y`, scaled `weights` or the `offset` of a dataset with one partition."""
    assert not dataset.is_partitioned
    active_mask = dataset.active_mask
    if "weights" in row_values:
        active_mask = None if row_values["weights"] is None else row_values["weights"] > 0
    values = dataset.row_values._replace(**row_values)
    return replace(dataset, row_values=values, active_mask=active_mask)


def read_in_memory(
    X: Any,
    y: Any,
    arguments: ModelArguments,
    weights: Any = None,
    offset: Any = None,
    *,
    encoder: ResponseEncoder | None = None,
    sharding: Any = None,
    find_penalized: Callable[[FeatureMatrix], BoolArray] | None = None,
) -> tuple[InMemoryDataset, ModelSpec]:
    """Validate the arguments of a fit.

    Args:
        encoder: Overrides the encoder of `arguments.family`.
        sharding: Splits the rows among devices. By default they go to the device of X or y.
        find_penalized: Overrides `arguments.find_penalized_columns`, which decides how a
            categorical column is encoded.
    """
    encoder = encoder or get_response_encoder(arguments.family)
    if sharding is None and (on_device := read_device_row_values(X, y, weights, offset, encoder)):
        row_values, classes = on_device
        dataset = InMemoryDataset(
            X=FeatureMatrix(X, None), row_values=row_values, classes=classes, device=get_device(X)
        )
    else:
        find_penalized = find_penalized or arguments.find_penalized_columns
        features = _read_training_features(X, weights, find_penalized, arguments.intercept)
        dataset = _read_host_rows(features, X, RowValues(y, weights, offset), encoder, sharding)
    spec = read_model_spec(arguments, dataset.X, dataset.classes, dataset.weight_scale)
    score_count = spec.family.score_count
    check_row_values("offset", dataset.row_values.offset, dataset.X.row_count, score_count)
    if score_count and (class_offset := dataset.offset) is not None:
        response = Response(dataset.y, dataset.classes)
        check_class_offset(offset, class_offset, response, dataset.active_mask)
    return dataset, spec


def _read_training_features(
    X: Any, weights: Any, find_penalized: Callable[[FeatureMatrix], BoolArray], has_intercept: bool
) -> FeatureMatrix:
    if (frame := find_categorical_frame(X)) is None:
        return X if isinstance(X, FeatureMatrix) else read_features(X)
    row_weights = read_weights(weights, len(frame))
    active_mask = None if row_weights is None else find_active_rows(row_weights)
    return encode_training_frame(frame, find_penalized, has_intercept, active_mask)


def _read_host_rows(
    features: FeatureMatrix, X: Any, row_values: RowValues, encoder: ResponseEncoder, sharding: Any
) -> InMemoryDataset:
    """`X` and `row_values` are as the caller gave them."""
    y, weights, offset = row_values
    raw_response = read_raw_response(y)
    check_feature_shape(features.values.shape)
    encoder.check_shape(raw_response.values, features.row_count)
    row_weights = read_weights(weights, features.row_count)
    row_offset = None if offset is None else read_offset(offset)
    check_aligned(X=X, y=y, weights=weights, offset=offset)

    active_mask, weight_scale = None, 1.0
    if row_weights is not None:
        active_mask = find_active_rows(row_weights)
        row_weights, weight_scale = rescale_weights(row_weights)
    if is_sparse(features.values):
        if sharding is not None:
            raise ValueError("A sparse X cannot be split among devices. Omit devices.")
        features.check_finite()
    elif active_mask is not None:
        features.check_finite(np.flatnonzero(~active_mask))  # The solver ignores these rows.
    response = encoder.encode_response(raw_response, active_mask)
    if sharding is None and is_sharded(features.values):
        sharding = features.values.sharding
    return InMemoryDataset(
        X=features,
        row_values=RowValues(response.values, row_weights, row_offset),
        classes=response.classes,
        active_mask=active_mask,
        weight_scale=weight_scale,
        device=get_device(X, y) if sharding is None else sharding,
        index=next((values.index for values in (X, y, weights, offset) if is_pandas(values)), None),
    )
