"""The entry point of separation detection, for a dataset of any kind."""

from dataclasses import replace

import numpy as np

from jaxlr.host.datasets.base import Dataset
from jaxlr.host.diagnostics.in_memory_separation import find_in_memory_separation
from jaxlr.host.diagnostics.margin_constraints import (
    build_margin_constraints,
    has_margin_constraints,
)
from jaxlr.host.diagnostics.partitioned_separation import find_partitioned_separation
from jaxlr.host.diagnostics.separation_report import SeparationReport, build_separation_report
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.validation.arrays import FloatArray, IndexArray


def can_be_separated(spec: ModelSpec, columns: IndexArray) -> bool:
    """Return whether `find_separation` applies to a model with these unpenalized `columns`."""
    return has_margin_constraints(spec.family) and len(columns) > 0 and not spec.family.is_firth


def find_separation(
    dataset: Dataset,
    spec: ModelSpec,
    columns: IndexArray,
    theta: FloatArray,
    step: FloatArray,
    max_parameter_count: int,
) -> SeparationReport | None:
    """Search the intercept and `columns` for a recession direction of the cost.

    `theta` and `step`, the solver's iterate and next step in the user's units, only guide the
    search. No linear program has more than about `max_parameter_count` variables.
    """
    if dataset.is_partitioned:
        return find_partitioned_separation(dataset, spec, columns, theta, step, max_parameter_count)
    constraints = build_margin_constraints(dataset, spec.family)
    # A multinomial direction can meet a one-sided bound by adding a constant to every class.
    if spec.bounds is not None and not spec.family.score_count:
        signs = 1.0 * np.isfinite(spec.bounds.lower) - np.isfinite(spec.bounds.upper)
        constraints = replace(constraints, coef_signs=signs)
    separation = find_in_memory_separation(
        dataset, spec, constraints, columns, theta, step, max_parameter_count
    )
    if separation is None:
        return None
    return build_separation_report(separation.columns, constraints, separation.has_positive_margin)
