"""The search for separation in a dataset that is read one partition at a time.

Each round searches a working set of rows in memory, and evaluates the resulting directions on all
rows. Rows that violate a constraint are added to the working set.
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.in_memory import InMemoryDataset
from jaxlr.host.diagnostics.in_memory_separation import find_in_memory_separation
from jaxlr.host.diagnostics.margin_constraints import (
    Direction,
    build_margin_constraints,
    estimate_margin_errors,
    read_direction,
)
from jaxlr.host.diagnostics.separation_report import SeparationReport, build_separation_report
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.device_transfer import RowValues
from jaxlr.host.validation.arrays import FloatArray, IndexArray
from jaxlr.host.validation.features import FeatureMatrix
from jaxlr.host.validation.standardized_design import sample_active_rows

_MAX_ROUNDS = 12
_MAX_REPORTED_ROWS = 100_000


class WorkingSet(NamedTuple):
    """Copies of active rows. `offset` is 0 if the dataset has none."""

    X: FloatArray
    y: FloatArray
    offset: FloatArray
    priority: FloatArray

    def merge_rows(self, other: WorkingSet, max_row_count: int | None = None) -> WorkingSet:
        """Return the rows of both sets in order of decreasing priority, up to `max_row_count`."""
        merged = WorkingSet(*map(np.concatenate, zip(self, other, strict=True)))
        order = np.argsort(-merged.priority, kind="stable")[:max_row_count]
        return WorkingSet(*(values[order] for values in merged))


class DirectionEvaluation(NamedTuple):
    """The effect of a sequence of directions on `row_count` consecutive rows."""

    separated_rows: WorkingSet
    violating_rows: WorkingSet
    report: SeparationReport
    row_count: int

    def append_rows(self, other: DirectionEvaluation, max_row_count: int) -> DirectionEvaluation:
        first, second = self.report, other.report
        report = SeparationReport(
            first.columns,
            np.append(first.rows, self.row_count + second.rows)[:_MAX_REPORTED_ROWS],
            first.separated_row_count + second.separated_row_count,
            first.predicted_row_count + second.predicted_row_count,
        )
        return DirectionEvaluation(
            self.separated_rows.merge_rows(other.separated_rows, max_row_count),
            self.violating_rows.merge_rows(other.violating_rows, max_row_count),
            report,
            self.row_count + other.row_count,
        )


def find_partitioned_separation(
    dataset: Dataset,
    spec: ModelSpec,
    columns: IndexArray,
    theta: FloatArray,
    step: FloatArray,
    max_parameter_count: int,
) -> SeparationReport | None:
    """Implement `find_separation` with one pass over the partitions in each round."""
    max_row_count = 4 * theta.size + 200
    sample = sample_active_rows(dataset.X, dataset.active_mask, max_row_count)
    working_set = _copy_rows(dataset, sample, np.zeros(len(sample)))
    directions, separation = [read_direction(step, spec.family)], None
    for _ in range(_MAX_ROUNDS):
        evaluate = partial(_evaluate_partition, spec, directions, max_row_count)
        append = partial(DirectionEvaluation.append_rows, max_row_count=max_row_count)
        total = reduce(append, dataset.map_partitions(evaluate))
        if separation is not None and len(total.violating_rows.y) == 0:
            report = total.report._replace(columns=separation.columns)
            return report if report.separated_row_count else None
        working_set = working_set.merge_rows(total.violating_rows).merge_rows(total.separated_rows)
        subset = _build_dataset(working_set, dataset)
        constraints = build_margin_constraints(subset, spec.family)
        separation = find_in_memory_separation(
            subset, spec, constraints, columns, theta, step, max_parameter_count
        )
        if separation is None:
            return None
        directions = separation.directions
    return None


def _evaluate_partition(
    spec: ModelSpec, directions: list[Direction], max_row_count: int, partition: Dataset
) -> DirectionEvaluation:
    X, constraints = partition.X, build_margin_constraints(partition, spec.family)
    has_positive_margin = np.zeros(constraints.is_active.shape, bool)
    max_margins, max_violations = np.zeros(X.row_count), np.zeros(X.row_count)
    for direction in directions:
        margins = constraints.evaluate_direction(X, direction)
        margins[has_positive_margin | (np.abs(margins) <= estimate_margin_errors(X, direction))] = 0
        max_margins = np.maximum(max_margins, margins.max(axis=1))
        max_violations = np.maximum(max_violations, -margins.min(axis=1))
        has_positive_margin |= margins > 0
    report = build_separation_report(np.empty(0, np.intp), constraints, has_positive_margin)
    return DirectionEvaluation(
        _select_rows(partition, max_margins, max_row_count),
        _select_rows(partition, max_violations, max_row_count),
        report._replace(rows=report.rows[:_MAX_REPORTED_ROWS]),
        X.row_count,
    )


def _select_rows(dataset: Dataset, priority: FloatArray, max_row_count: int) -> WorkingSet:
    """Return up to `max_row_count` rows of positive priority, starting with the highest.

    Rows of equal priority are often duplicates, so all but one of them get the lowest priority.
    """
    candidates = np.flatnonzero(priority)
    distinct = candidates[np.unique(-priority[candidates], return_index=True)[1]]
    tied = np.setdiff1d(candidates, distinct, assume_unique=True)
    tied = tied[:: len(tied) // max_row_count + 1]
    priorities = np.append(priority[distinct], np.zeros(len(tied)))
    return _copy_rows(
        dataset, np.append(distinct, tied)[:max_row_count], priorities[:max_row_count]
    )


def _copy_rows(dataset: Dataset, rows: IndexArray, priority: FloatArray) -> WorkingSet:
    X = dataset.X.get_dense_block(rows).astype(np.float64)
    offset = np.zeros(len(rows)) if dataset.offset is None else dataset.offset[rows]
    return WorkingSet(X, dataset.y[rows], offset, priority)


def _build_dataset(rows: WorkingSet, source: Dataset) -> InMemoryDataset:
    return InMemoryDataset(
        X=FeatureMatrix(rows.X, None),
        row_values=RowValues(rows.y, None, rows.offset if source.has_offset else None),
        classes=source.classes,
        device=source.device,
    )
