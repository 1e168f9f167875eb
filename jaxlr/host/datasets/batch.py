"""One partition of a dataset, validated without reference to the other partitions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import scipy.sparse

from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.core.shape_validation import check_feature_shape, check_row_values
from jaxlr.host.datasets.in_memory import InMemoryDataset
from jaxlr.host.errors import format_items
from jaxlr.host.runtime.device_transfer import RowValues
from jaxlr.host.validation.arrays import (
    FloatArray,
    IndexArray,
    as_table,
    check_aligned,
    is_pandas,
    read_offset,
)
from jaxlr.host.validation.features import FeatureMatrix, read_features
from jaxlr.host.validation.fit_arguments import check_class_offset, read_weights
from jaxlr.host.validation.response import Response, factorize_labels, read_raw_response
from jaxlr.host.validation.response_encoders import ResponseEncoder


class PartitionEncoding(NamedTuple):
    """The properties of the whole dataset that encoding one partition requires."""

    classes: NDArray[Any] | None
    has_proportions: bool  # Whether y is the proportion of the second class.
    weight_scale: float
    device: Any


class Batch(NamedTuple):
    """Rows whose y is `labels[codes]`, and whose weights are in the user's units.

    Attributes:
        levels, is_ordered: As in `RawResponse`.
        owns_memory: Whether X was allocated here, so that the source cannot change it.
        offset_names: The column names of an offset that is a data frame.
    """

    X: FeatureMatrix
    labels: NDArray[Any]
    codes: IndexArray
    weights: FloatArray
    offset: FloatArray | None = None
    levels: tuple[Any, ...] | None = None
    is_ordered: bool = False
    owns_memory: bool = False
    offset_names: list[Any] | None = None

    def take_rows(self, rows: IndexArray) -> Batch:
        """Return a float64 copy of `rows`, with one label for each. A sparse X stays sparse."""
        X = self.X.take_rows(rows)
        X = X._replace(values=X.values.astype(np.float64, copy=False))
        offset = None if self.offset is None else self.offset[rows]
        labels = self.labels[self.codes[rows]]
        return Batch(X, labels, np.arange(len(rows)), self.weights[rows], offset)

    def to_dataset(self, encoding: PartitionEncoding) -> InMemoryDataset:
        """Return the rows with the classes and the weight scale of all partitions."""
        if encoding.classes is None or encoding.has_proportions:
            values = self.labels.astype(np.float64)
        else:
            indices = {label: index for index, label in enumerate(encoding.classes.tolist())}
            # Only a row of weight 0 can have another label.
            values = np.array([indices.get(label, 0) for label in self.labels.tolist()], np.intp)
        weights = self.weights / encoding.weight_scale  # A copy, which can outlive the batch.
        return InMemoryDataset(
            X=self.X,
            row_values=RowValues(values[self.codes], weights, self.offset),
            classes=encoding.classes,
            device=encoding.device,
            active_mask=self.weights > 0,
            weight_scale=encoding.weight_scale,
        )


def concatenate_batches(batches: list[Batch]) -> Batch:
    """Concatenate results of `Batch.take_rows`."""
    matrices = [batch.X.values for batch in batches]
    if any(map(is_sparse, matrices)):
        values = scipy.sparse.vstack([*map(scipy.sparse.csr_array, matrices)], "csr")
    else:
        values = np.concatenate(matrices)
    X = batches[0].X._replace(values=values)
    labels = np.concatenate([batch.labels for batch in batches])
    weights = np.concatenate([batch.weights for batch in batches])
    offsets = [batch.offset for batch in batches if batch.offset is not None]
    # Processes whose offsets are inconsistent merge their rows before they report that.
    has_offset = len(offsets) == len(batches) and len({each.shape[1:] for each in offsets}) == 1
    offset = np.concatenate(offsets) if has_offset else None
    return Batch(X, labels, np.arange(len(labels)), weights, offset)


def check_batch_class_offset(batch: Batch, encoding: PartitionEncoding) -> None:
    """Validate an offset with a column for each class, once the classes are known."""
    if batch.offset is None or batch.offset.ndim == 1:
        return
    classes, names = np.asarray(encoding.classes).tolist(), batch.offset_names
    if names is not None and set(names) == set(classes) and names != classes:
        raise ValueError(
            f"The columns of offset are not in the order of y's {format_items('label', classes)}. "
            "Reorder them, or pass offset.to_numpy() to match them by position."
        )
    partition = batch.to_dataset(encoding)
    response = Response(partition.y, partition.classes)
    check_class_offset(None, batch.offset, response, partition.active_mask)


def read_batch(
    encoder: ResponseEncoder,
    X: Any,
    y: Any,
    weights: Any = None,
    offset: Any = None,
    *,
    features: FeatureMatrix | None = None,
) -> Batch:
    """`features` is the conversion of X, if the caller has encoded its categorical columns."""
    if is_pandas(X) and len(X) == 0:  # pandas gives the columns of an empty file no numeric type.
        features = FeatureMatrix(np.empty(X.shape), None)
    features, response = features or read_features(X), read_raw_response(y)
    if response.values.ndim == 2:
        raise ValueError(
            f"y has shape {response.values.shape}, but a batched or distributed fit needs one "
            "label for each row. For class proportions, repeat the row for each class, with its "
            "proportion as the weight."
        )
    if not is_sparse(features.values):
        features = features._replace(values=np.asarray(features.values))
    if features.values.shape[:1] == (0,):
        check_row_values("y", response.values, 0)
        return Batch(features, response.values, np.empty(0, np.intp), np.empty(0))
    check_feature_shape(features.values.shape)
    encoder.check_shape(response.values, features.row_count)
    row_weights = read_weights(weights, features.row_count)
    check_aligned(X=X, y=y, weights=weights, offset=offset)
    encoder.check_values(response)
    # Any container, even an immutable or read-only one, can be a view of a mutable buffer. Only
    # the conversion of a frame is known to allocate: `__array__` may return the source's own array.
    is_dense_frame = features.names is not None and isinstance(features.values, np.ndarray)
    row_offset = None if offset is None else read_offset(offset)
    offset_frame = None if row_offset is None or row_offset.ndim < 2 else as_table("offset", offset)
    return Batch(
        features,
        *factorize_labels(response.values),
        weights=np.ones(features.row_count) if row_weights is None else row_weights,
        offset=row_offset,
        levels=response.levels,
        is_ordered=response.is_ordered,
        owns_memory=is_dense_frame and features.values.flags.owndata,
        offset_names=None if offset_frame is None else list(offset_frame.columns),
    )


def build_column_template(X: FeatureMatrix) -> FeatureMatrix:
    """Return a matrix with the columns of X and no rows."""
    return FeatureMatrix(np.empty((0, X.column_count)), X.names, X.encoding)


def align_columns(template: FeatureMatrix, batch: Batch) -> Batch:
    """Reorder the batch's columns to match `template`, or raise if they are other columns."""
    X = batch.X
    if X.names is template.names and X.column_count == template.column_count:
        return batch
    differing_names = sorted(set(X.names or ()) ^ set(template.names or ()), key=str)
    if X.column_count != template.column_count or differing_names:
        detail = f" Only one has {format_items('column', differing_names)}."
        raise ValueError(
            f"X has {X.column_count} columns here and {template.column_count} in the first "
            f"partition.{detail if differing_names else ''} Give every partition the same columns."
        )
    if X.names is None or template.names is None or X.names == template.names:
        return batch
    values = X.values[:, [*map(X.names.index, template.names)]]
    return batch._replace(X=FeatureMatrix(values, template.names))
