"""Validators of the arguments that all entry points share."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlr.core.families.custom import Family
from jaxlr.core.families.registry import check_firth, resolve_family
from jaxlr.core.shape_validation import (
    check_intercept,
    check_parameter_shape,
    check_row_values,
)
from jaxlr.host.errors import format_value
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.devices import enable_float64
from jaxlr.host.validation.arrays import BoolArray, FloatArray, as_table, read_vector
from jaxlr.host.validation.column_values import (
    check_column_labels,
    check_not_negative,
    read_bounds,
    read_penalty,
)
from jaxlr.host.validation.features import FeatureMatrix
from jaxlr.host.validation.response import Response


class ModelArguments(NamedTuple):
    """The arguments of a fit that do not vary by row, as the caller gave them."""

    family: Any = None
    l2: Any = 0.0
    l1: Any = 0.0
    intercept: bool = True
    init: Any = None
    firth: bool = False
    bounds: Any = None

    def find_penalized_columns(self, X: FeatureMatrix) -> BoolArray:
        return (read_penalty("l2", self.l2, X) > 0) | (read_penalty("l1", self.l1, X) > 0)


def read_model_spec(
    arguments: ModelArguments,
    X: FeatureMatrix,
    classes: NDArray[Any] | None,
    weight_scale: float = 1.0,
) -> ModelSpec:
    """Validate `arguments` for the columns of X. With family=None the class count selects it."""
    class_count, column_count = 0 if classes is None else len(classes), X.column_count
    l2, l1 = read_penalty("l2", arguments.l2, X), read_penalty("l1", arguments.l1, X)
    family, intercept = arguments.family, arguments.intercept
    if family is None:
        family = "multinomial" if class_count > 2 else "binomial"
    bounds = read_bounds(arguments.bounds, X)
    check_firth(arguments.firth, family, bool(l2.any() or l1.any() or bounds))
    family = resolve_family(family, class_count, firth=arguments.firth)
    if isinstance(family, Family):
        with enable_float64():
            family = family.freeze(np.float64)
    check_intercept(intercept, column_count, family)
    spec = ModelSpec(family, class_count, l2, None, bool(intercept), bounds=bounds)
    if arguments.init is not None:
        spec = spec._replace(init=_read_init(arguments.init, spec, X.names))
    return spec.with_penalties(l2, l1, weight_scale)


def _read_init(init: Any, spec: ModelSpec, column_names: list[Hashable] | None) -> FloatArray:
    theta = read_vector("init", init)
    check_parameter_shape("init", theta, spec.column_count, spec.family, spec.intercept)
    check_column_labels(column_names, "init", init)
    if not spec.has_ordered_thresholds(theta):
        thresholds = format_value(spec.layout.get_thresholds(theta).tolist())
        raise ValueError(
            f"init must start with strictly increasing thresholds, but they are {thresholds}. "
            f"Pass {spec.layout.description}."
        )
    return spec.layout.insert_zero_intercept(theta, spec.intercept)


def read_weights(weights: Any, row_count: int) -> FloatArray | None:
    if weights is None:
        return None
    values = read_vector("weights", weights)
    check_row_values("weights", values, row_count)
    check_not_negative("weights", values)
    return values


def find_active_rows(weights: FloatArray) -> BoolArray | None:
    """Return the mask of the positive weights, or None if all are positive."""
    active_mask = weights > 0
    if not active_mask.any():
        raise ValueError("weights sum to 0. Give at least one row a positive weight.")
    return None if active_mask.all() else active_mask


def check_class_offset(
    given_offset: Any, offset: FloatArray, response: Response, active_mask: BoolArray | None
) -> None:
    """Validate an offset with a column for each class. `given_offset` can be a data frame."""
    frame, classes = as_table("offset", given_offset), np.asarray(response.classes).tolist()
    if frame is not None and set(frame.columns) == set(classes) and frame.columns != classes:
        raise ValueError(
            "The columns of offset are the classes of y in a different order. Put them in the "
            "order of the classes, or pass offset.to_numpy() to match them by position."
        )
    rows, masked_classes = np.nonzero(np.isneginf(offset))
    y = response.values
    is_observed = y[rows] == masked_classes if y.ndim == 1 else y[rows, masked_classes] > 0
    if len(rows := rows[is_observed if active_mask is None else is_observed & active_mask[rows]]):
        raise ValueError(
            f"offset is -inf for the class that y has in row {rows[0]}, so the cost is infinite. "
            "Unmask that class, or drop the row."
        )
