"""The linear program that finds recession directions, solved by constraint generation.

A program with the constraints of all rows would be slow. It starts with a working set of them,
and adds those that its solution violates.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import linprog

from jaxlr.host.diagnostics.margin_constraints import Direction, MarginConstraints
from jaxlr.host.validation.arrays import BoolArray, FloatArray, IndexArray, iterate_row_chunks
from jaxlr.host.validation.standardized_design import StandardizedDesign

# Both apply to a standardized design, and to a direction in the unit box.
_FEASIBILITY_TOLERANCE = 1e-11
_MIN_POSITIVE_MARGIN = 1e-8


class Separation(NamedTuple):
    """Recession directions, and their effect.

    Attributes:
        columns: The columns with a non-zero coefficient in some direction.
        has_positive_margin: For each constraint, whether some direction satisfies it strictly.
        directions: In the user's units. Each can violate only constraints that an earlier one
            satisfies strictly.
    """

    columns: IndexArray
    has_positive_margin: BoolArray
    directions: list[Direction]

    @property
    def positive_margin_count(self) -> int:
        return int(np.count_nonzero(self.has_positive_margin))


def find_recession_directions(
    design: StandardizedDesign, constraints: MarginConstraints, initial_rows: IndexArray
) -> Separation:
    """Find every constraint that a recession direction in `design.columns` satisfies strictly.

    Strictly satisfied constraints are removed from the next linear program, because a large
    enough multiple of their direction compensates for any later violation.
    """
    is_remaining, is_used = constraints.is_active.copy(), np.zeros(len(design.columns), bool)
    working_set, directions = constraints.get_indices(initial_rows), []
    while (is_remaining & ~constraints.is_equality).any():
        working_set = working_set[is_remaining.flat[working_set]]
        direction, margins, working_set = _maximize_margin_sum(
            design, constraints, is_remaining, working_set
        )
        if margins.min() < -_FEASIBILITY_TOLERANCE or margins.max() <= _MIN_POSITIVE_MARGIN:
            break
        is_remaining &= margins <= _MIN_POSITIVE_MARGIN
        directions.append(_convert_to_user_units(design, direction))
        is_used |= np.abs(direction.coef).max(axis=0) > _MIN_POSITIVE_MARGIN
    has_positive_margin = constraints.is_active & ~is_remaining
    return Separation(np.sort(design.columns[is_used]), has_positive_margin, directions)


def _maximize_margin_sum(
    design: StandardizedDesign,
    constraints: MarginConstraints,
    mask: BoolArray,
    working_set: IndexArray,
) -> tuple[Direction, FloatArray, IndexArray]:
    """Solve the program for the constraints in `mask`. Return (direction, margins, working set)."""
    chunks = list(iterate_row_chunks(len(mask), len(design.columns) + 1))
    is_inequality = mask & ~constraints.is_equality
    objective = np.sum(
        [
            constraints.sum_gradients(is_inequality, rows, design.get_rows(rows)[0])
            for rows in chunks
        ],
        axis=0,
    )
    signs = np.zeros(objective.shape)
    if constraints.coef_signs is not None:
        signs[:, constraints.intercept_count :] = constraints.coef_signs[design.columns]
    while True:
        working_rows = design.get_rows(working_set // constraints.count_per_row)[0]
        gradients = constraints.compute_gradients(working_set, working_rows)
        solution = _solve_linear_program(
            objective.ravel(),
            gradients.reshape(-1, objective.size),
            constraints.is_equality.flat[working_set],
            signs.ravel(),
        )
        table = solution.reshape(objective.shape)
        direction = Direction(*np.hsplit(table, [constraints.intercept_count]))
        margins = np.where(mask, _compute_margins(design, constraints, direction, chunks), 0)
        violated = np.flatnonzero(margins < -_FEASIBILITY_TOLERANCE)
        violated = np.setdiff1d(violated, working_set, assume_unique=True)
        if len(violated) == 0:
            return direction, margins, working_set
        violated, count = violated[np.argsort(margins.flat[violated])], objective.size + 20
        # The largest violations are often duplicates, so also add a sample of the others.
        added = np.append(violated[:count], violated[:: len(violated) // count + 1])
        working_set = np.union1d(working_set, added)


def _compute_margins(
    design: StandardizedDesign,
    constraints: MarginConstraints,
    direction: Direction,
    chunks: list[slice],
) -> FloatArray:
    row_count = design.X.row_count
    scores, intercept_column = np.empty((row_count, len(direction.coef))), np.empty((row_count, 1))
    for rows in chunks:
        block = design.get_rows(rows)[0]
        scores[rows], intercept_column[rows] = block[:, 1:] @ direction.coef.T, block[:, :1]
    return constraints.compute_margins(scores, direction.intercepts, intercept_column)


def _solve_linear_program(
    objective: FloatArray, gradients: FloatArray, is_equality: BoolArray, signs: FloatArray
) -> FloatArray:
    """Maximize objective @ x in the unit box:  gradients @ x >= 0 (or = 0) and signs * x >= 0."""
    inequalities = np.vstack([-gradients, gradients[is_equality]])
    is_involved = (objective != 0) | inequalities.any(axis=0)  # Other variables are fixed at 0.
    result = linprog(
        -objective,
        A_ub=1e3 * inequalities,  # HiGHS's tolerances are absolute, so this tightens them.
        b_ub=np.zeros(len(inequalities)),
        bounds=np.outer(is_involved, [-1, 1]) * np.column_stack([signs <= 0, signs >= 0]),
        options={"primal_feasibility_tolerance": 1e-9},
    )
    return result.x if result.success else np.zeros_like(objective)


def _convert_to_user_units(design: StandardizedDesign, direction: Direction) -> Direction:
    shifts, coef = np.hsplit(design.to_user_units(np.pad(direction.coef, ((0, 0), (1, 0)))), [1])
    return Direction(direction.intercepts + shifts, coef)
