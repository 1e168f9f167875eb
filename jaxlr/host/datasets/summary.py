"""The properties of all partitions that a fit needs before it starts, in bounded memory."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlr.core.families.base import ResponseType
from jaxlr.core.families.registry import BINOMIAL
from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.core.shape_validation import check_intercept
from jaxlr.core.size_limits import MAX_HESSIAN_SIZE
from jaxlr.host.datasets.base import PartitionTotals
from jaxlr.host.datasets.batch import (
    Batch,
    PartitionEncoding,
    align_columns,
    build_column_template,
    concatenate_batches,
)
from jaxlr.host.errors import format_items
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.devices import get_default_device
from jaxlr.host.validation.column_values import read_penalty
from jaxlr.host.validation.features import FeatureMatrix
from jaxlr.host.validation.fit_arguments import ModelArguments, read_model_spec
from jaxlr.host.validation.memory import check_memory
from jaxlr.host.validation.rank import compute_column_rank
from jaxlr.host.validation.response import GAUSSIAN_REMEDY, RawResponse, is_sorted
from jaxlr.host.validation.response_encoders import LABEL_ENCODER, get_response_encoder
from jaxlr.host.validation.weights import compute_weight_scale

_RANK_ELEMENTS_PER_PENDING_ENTRY = 8  # The pending rows take less memory than the test does.


@dataclass
class DatasetSummary:
    """Mergeable counts, labels and rank. It holds no `Family`, so that it can be pickled.

    Attributes:
        row_count: Of positive weight.
        min_curvature_weight: The smallest positive value of `estimate_curvature_weights`.
        labels: Each class, or the extremes of a continuous y and one of its non-integer values.
        level_orders: The distinct `Batch.levels`, with () for a y that is not categorical.
        spanning_rows: Rows on which the unpenalized columns have the rank that they have on all.
        pending_rows, pending_size: Sparse rows whose rank is not yet tested, and their size in
            entries. The test is dense, and costs as much for a small batch as for a large one.
    """

    column_template: FeatureMatrix | None = None
    row_count: int = 0
    total_weight: float = 0.0
    max_weight: float = 0.0
    min_curvature_weight: float = np.inf
    max_curvature_weight: float = 0.0
    labels: NDArray[Any] | None = None
    level_orders: set[tuple[Any, ...]] = field(default_factory=set)
    is_ordered: bool = True
    spanning_rows: Batch | None = None
    is_full_rank: bool = False
    pending_rows: list[Batch] = field(default_factory=list)
    pending_size: int = 0

    def add_batch(self, batch: Batch, arguments: ModelArguments) -> None:
        """`batch` must have rows, and its columns must be in the order of the first batch."""
        self.column_template = self.column_template or build_column_template(batch.X)
        if (active_mask := batch.weights > 0).any():
            is_present = np.bincount(batch.codes[active_mask], minlength=len(batch.labels)) > 0
            self._add_labels(batch.labels[is_present], arguments)
            self.level_orders.add(batch.levels or ())
            self.is_ordered &= batch.is_ordered
            self._add_spanning_rows(batch, arguments)
            self._add_curvature_weights(batch, arguments)
        self.row_count += int(active_mask.sum())
        with np.errstate(over="ignore"):  # `resolve_model` reports an infinite total.
            self.total_weight += float(batch.weights.sum())
        self.max_weight = max(self.max_weight, float(batch.weights.max()))

    def merge(self, other: DatasetSummary, arguments: ModelArguments) -> None:
        if other.spanning_rows is not None and other.labels is not None:
            self.column_template = self.column_template or other.column_template
            assert self.column_template is not None
            spanning_rows = align_columns(self.column_template, other.spanning_rows)
            self._add_spanning_rows(spanning_rows, arguments)
            self._add_labels(other.labels, arguments)
        self.row_count += other.row_count
        self.total_weight += other.total_weight
        self.max_weight = max(self.max_weight, other.max_weight)
        self.min_curvature_weight = min(self.min_curvature_weight, other.min_curvature_weight)
        self.max_curvature_weight = max(self.max_curvature_weight, other.max_curvature_weight)
        self.level_orders |= other.level_orders
        self.is_ordered &= other.is_ordered

    def resolve_model(self, arguments: ModelArguments) -> tuple[PartitionEncoding, ModelSpec]:
        """Validate the labels and `arguments`, after every partition has been added."""
        if self.labels is None or self.column_template is None or not self.total_weight < np.inf:
            raise ValueError(
                "The data have no rows of positive weight, or the weights overflow. Check their "
                "source."
            )
        self._test_pending_rows(arguments)
        encoder, labels = get_response_encoder(arguments.family), self.labels
        is_discrete = labels.dtype.kind != "f" or not np.any(labels % 1)
        if arguments.family is None and is_discrete and self.row_count >= 2 * len(labels):
            encoder = LABEL_ENCODER  # The default would take len(labels) for the row count.
        levels = self._get_level_order() if encoder.has_classes else None
        y = RawResponse(labels, levels, self.is_ordered, format_location=lambda index: "")
        classes = encoder.encode_response(y, None).classes
        weight_scale = float(compute_weight_scale(np.array([self.max_weight])))
        spec = read_model_spec(arguments, self.column_template, classes, weight_scale)
        is_binary = spec.family.response_type == ResponseType.BINARY
        has_proportions = is_binary and np.array_equal(np.asarray(classes), [0, 1])
        return PartitionEncoding(classes, has_proportions, weight_scale, get_default_device()), spec

    def get_totals(self) -> PartitionTotals:
        assert self.spanning_rows is not None
        min_weight, max_weight = self.min_curvature_weight, self.max_curvature_weight
        ratio = min_weight / max_weight if max_weight else 1.0
        return PartitionTotals(self.row_count, self.total_weight, self.spanning_rows.X, ratio)

    def _get_level_order(self) -> tuple[Any, ...] | None:
        if len(self.level_orders) == 1:
            return next(iter(self.level_orders)) or None
        # Categories that each partition infers from its own rows are sorted, as plain labels are.
        if unsorted_orders := [order for order in self.level_orders if not is_sorted(order)]:
            raise ValueError(
                f"y has the {format_items('level', unsorted_orders[0])} in some partitions but not "
                "in all, so the order of the classes is ambiguous. Give y one categorical type "
                "throughout."
            )
        return None

    def _add_labels(self, labels: NDArray[Any], arguments: ModelArguments) -> None:
        is_numeric = labels.dtype.kind in "biuf"
        if self.labels is not None:
            if (self.labels.dtype.kind in "biuf") != is_numeric:
                raise TypeError(
                    "y holds numbers in some partitions and text in others. Use one type."
                )
            labels = np.concatenate([self.labels, labels])
        encoder = get_response_encoder(arguments.family)
        is_ordinal = encoder.family.response_type == ResponseType.ORDINAL
        if is_numeric and not is_ordinal and (not encoder.has_classes or np.any(labels % 1)):
            labels = labels[[labels.argmin(), labels.argmax(), np.argmax(labels % 1)]]
        self.labels = np.unique(labels)
        if len(self.labels) > MAX_HESSIAN_SIZE:
            raise ValueError(
                f"y has over {MAX_HESSIAN_SIZE} classes, which is too many for a batched or "
                f"distributed fit. {GAUSSIAN_REMEDY}"
            )

    def _add_curvature_weights(self, batch: Batch, arguments: ModelArguments) -> None:
        weights: Any = batch.weights
        if batch.labels.dtype.kind in "biuf":
            family = get_response_encoder(arguments.family).family
            with np.errstate(all="ignore"):  # `resolve_model` reports an invalid y.
                weights = family.estimate_curvature_weights(batch.labels[batch.codes], weights)
        min_weight = float(weights.min(where=weights > 0, initial=np.inf))
        self.min_curvature_weight = min(self.min_curvature_weight, min_weight)
        self.max_curvature_weight = max(self.max_curvature_weight, float(weights.max()))

    def _add_spanning_rows(self, batch: Batch, arguments: ModelArguments) -> None:
        if self.is_full_rank:
            return
        if self.spanning_rows is None or not is_sparse(batch.X.values):
            self._test_rank(batch, arguments)
            return
        self.pending_rows.append(batch.take_rows(np.flatnonzero(batch.weights > 0)))
        self.pending_size += batch.X.values.nnz + batch.X.row_count
        if (
            self.pending_size
            > self.spanning_rows.X.row_count**2 // _RANK_ELEMENTS_PER_PENDING_ENTRY
        ):
            self._test_pending_rows(arguments)

    def _test_pending_rows(self, arguments: ModelArguments) -> None:
        if self.pending_rows and not self.is_full_rank:
            self._test_rank(concatenate_batches(self.pending_rows), arguments)
        self.pending_rows, self.pending_size = [], 0

    def _test_rank(self, batch: Batch, arguments: ModelArguments) -> None:
        rows, self.is_full_rank = _select_spanning_rows(batch, arguments)
        if self.spanning_rows is not None:
            candidates = concatenate_batches([self.spanning_rows, rows])
            rows, self.is_full_rank = _select_spanning_rows(candidates, arguments)
        self.spanning_rows = rows


def _select_spanning_rows(batch: Batch, arguments: ModelArguments) -> tuple[Batch, bool]:
    """Return at least one row, and whether the unpenalized columns have full rank."""
    X, intercept = batch.X, arguments.intercept
    l2, l1 = read_penalty("l2", arguments.l2, X), read_penalty("l1", arguments.l1, X)
    unpenalized_mask, active_mask = (l2 == 0) & (l1 == 0), batch.weights > 0
    # The class count is not yet known, and the rank test is that of a family with a scalar z.
    check_intercept(intercept, X.column_count, BINOMIAL)
    check_memory(unpenalized_mask, "auto", BINOMIAL)
    aliased, rows = compute_column_rank(X, np.flatnonzero(unpenalized_mask), intercept, active_mask)
    rows = rows if len(rows) else np.flatnonzero(active_mask)[:1]
    return batch.take_rows(rows), len(aliased) == 0
