"""Finding the missing values that no term of a formula imputes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlr.formula.evaluation import can_impute
from jaxlr.formula.expressions import Expression
from jaxlr.formula.recipe import Factor
from jaxlr.host.errors import format_items

type MissingMasks = dict[str, NDArray[np.bool_]]


def find_missing_values(frame: Any) -> MissingMasks:
    """Return a row mask for each column that has a missing value."""
    is_missing = frame.isna().to_numpy()
    return {frame.columns[j]: is_missing[:, j] for j in np.flatnonzero(is_missing.any(axis=0))}


def find_unimputed_values(
    frame: Any, expressions: Mapping[Factor, Expression], compute_mask: Callable[[Factor], Any]
) -> MissingMasks:
    """Return the missing values that propagate to a factor's rows in `compute_mask(factor)`."""
    masks = find_missing_values(frame)
    unimputed: MissingMasks = {}
    for factor, expression in expressions.items():
        if names := [name for name in expression.variables if name in masks]:
            factor_mask = compute_mask(factor) if can_impute(expression) else True
            for name in names:
                unimputed[name] = unimputed.get(name, False) | (masks[name] & factor_mask)
    return {name: mask for name, mask in unimputed.items() if mask.any()}


def check_complete(masks: MissingMasks, remedy: str) -> None:
    if masks:
        is_incomplete = np.any(list(masks.values()), axis=0)
        rows = np.flatnonzero(is_incomplete).tolist()
        raise ValueError(
            f"The data have missing values in {format_items('column', list(masks))}, in "
            f"{len(rows)} of {len(is_incomplete)} rows ({format_items('row', rows)}). {remedy}"
        )
