"""The search for separation in rows that are in memory: which columns a linear program gets.

The first program has only the columns that the solver's step changes most.
"""

import numpy as np

from jaxlr.host.datasets.base import Dataset
from jaxlr.host.diagnostics.margin_constraints import (
    Direction,
    MarginConstraints,
    estimate_margin_errors,
    read_direction,
)
from jaxlr.host.diagnostics.separation_program import Separation, find_recession_directions
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.validation.arrays import BoolArray, FloatArray, IndexArray, iterate_row_chunks
from jaxlr.host.validation.standardized_design import (
    estimate_standardized_design,
    sample_active_rows,
)

SMALL_PARAMETER_COUNT_THRESHOLD = 32  # A linear program of this size takes negligible time.
_SMALL_WORK_THRESHOLD = 1e8  # constraint_count * parameter_count ** 2
_MAX_DIVERGING_SAMPLE_SIZE = 200
# Both are relative to the result of `_estimate_step_scale`.
_MIN_DIVERGING_MARGIN = 0.3
_MIN_COLUMN_EFFECT = 0.01


def find_in_memory_separation(
    dataset: Dataset,
    spec: ModelSpec,
    constraints: MarginConstraints,
    columns: IndexArray,
    theta: FloatArray,
    step: FloatArray,
    max_parameter_count: int,
) -> Separation | None:
    """Implement `find_separation` for the rows in memory, whose constraints are given."""
    small_column_count = max(SMALL_PARAMETER_COUNT_THRESHOLD // constraints.vector_count, 1)
    max_column_count = max(max_parameter_count // constraints.vector_count, 1)
    direction = read_direction(step, spec.family)
    step_margins = constraints.evaluate_direction(dataset.X, direction)
    step_scale = _estimate_step_scale(step_margins)
    is_diverging = step_margins > _MIN_DIVERGING_MARGIN * step_scale
    sample = _sample_rows(dataset, is_diverging, 2 * min(len(columns), max_column_count) + 50)

    ranges = np.ptp(dataset.X.get_dense_block(sample, columns).astype(np.float64), axis=0)
    effects = np.abs(direction.coef[:, columns]).max(axis=0) * ranges
    order = np.argsort(-effects, kind="stable")
    ranked_columns, is_constant = columns[order], ranges[order] == 0

    def search_leading_columns(count: int) -> Separation:
        selected = ranked_columns[:count]
        extra_rows = _find_differing_rows(dataset, selected[is_constant[:count]], int(sample[0]))
        rows = np.union1d(sample, extra_rows)
        design = estimate_standardized_design(dataset.X, selected, spec.intercept, rows)
        return find_recession_directions(design, constraints, rows)

    count = min(int(np.sum(effects > _MIN_COLUMN_EFFECT * step_scale)), small_column_count)
    best, is_small = search_leading_columns(count), len(columns) <= small_column_count
    if best.positive_margin_count < max(int(is_diverging.sum()), 1):
        for candidate in () if is_small else (read_direction(theta, spec.family), direction):
            if complete := _verify_complete_separation(dataset, constraints, columns, candidate):
                return complete
        if len(columns) > max_column_count:
            return None
        if count < len(columns):
            count, best = len(columns), search_leading_columns(len(columns))
    if best.positive_margin_count == 0:
        return None

    # The step need not change every separated row yet, so try all columns if that is cheap.
    work = is_diverging.size * (len(columns) * constraints.vector_count) ** 2
    is_complete = best.positive_margin_count == np.count_nonzero(constraints.is_active)
    if (is_small or work < _SMALL_WORK_THRESHOLD) and count < len(columns) and not is_complete:
        result = search_leading_columns(len(columns))
        if result.positive_margin_count > best.positive_margin_count:
            count, best = len(columns), result

    # If one column separates the rows with a gap, any other column can have a non-zero coefficient
    # too. Bisect for the fewest leading columns that give as many positive margins.
    insufficient_count = 0
    while insufficient_count + 1 < count <= small_column_count:
        middle = (insufficient_count + count) // 2
        result = search_leading_columns(middle)
        if result.positive_margin_count >= best.positive_margin_count:
            count, best = middle, result
        else:
            insufficient_count = middle
    return best


def _estimate_step_scale(step_margins: FloatArray) -> float:
    """Return the change in a separated row's z that is expected of one Newton step.

    It is about 1 for a logit or a log link, 1 / z for probit, and exp(-z) for cloglog with y = 1.
    """
    return min(float(step_margins.max(initial=0)), 1) or 1


def _sample_rows(dataset: Dataset, is_diverging: BoolArray, count: int) -> IndexArray:
    """Return about `count` active rows, and a sample of the rows with a diverging margin."""
    diverging_rows = np.flatnonzero(is_diverging.any(axis=1))
    stride = len(diverging_rows) // _MAX_DIVERGING_SAMPLE_SIZE + 1
    sample = sample_active_rows(dataset.X, dataset.active_mask, count)
    return np.union1d(sample, diverging_rows[::stride])


def _find_differing_rows(dataset: Dataset, columns: IndexArray, reference_row: int) -> IndexArray:
    """Return for each column an active row that differs from `reference_row`, to give its scale."""
    result, has_weight = np.full(len(columns), reference_row), dataset.row_weights > 0
    reference = dataset.X.get_dense_block(np.array([reference_row]), columns)
    for rows in iterate_row_chunks(len(has_weight), len(columns)) if len(columns) else ():
        differs = (dataset.X.get_dense_block(rows, columns) != reference) & has_weight[rows, None]
        result = np.where(differs.any(axis=0), rows.start + differs.argmax(axis=0), result)
    return result


def _verify_complete_separation(
    dataset: Dataset, constraints: MarginConstraints, columns: IndexArray, candidate: Direction
) -> Separation | None:
    """Test whether `candidate`, restricted to `columns`, makes every margin positive.

    If it does, a large linear program is unnecessary.
    """
    is_selected = np.isin(np.arange(dataset.X.column_count), columns)
    if constraints.coef_signs is not None:
        is_selected &= constraints.coef_signs * candidate.coef[0] >= 0
    direction = candidate._replace(coef=candidate.coef * is_selected)
    margins = constraints.evaluate_direction(dataset.X, direction)
    margins[~constraints.is_active] = np.inf
    if margins.min() > 0 and (margins > estimate_margin_errors(dataset.X, direction)).all():
        return Separation(columns, constraints.is_active, [direction])
    return None
