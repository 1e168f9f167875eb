"""The differentiable optimum of a regression, from validated arguments."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import broadcast_rows, dot, get_epsilon
from jaxlr.core.bounds import Bounds
from jaxlr.core.families.base import BaseFamily
from jaxlr.core.hessians import compute_row_curvature
from jaxlr.core.matrices.base import DesignMatrix, standardize_columns
from jaxlr.core.matrices.blocks import DenseBlock
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.matrices.sharded import wrap_dense_matrix
from jaxlr.core.objective import (
    RowBlock,
    compute_block_loss,
    compute_linear_predictor,
    compute_objective,
)
from jaxlr.core.penalties import compute_jeffreys_penalty, compute_log_determinant
from jaxlr.core.platform_config import PlatformConfig
from jaxlr.core.problem import Problem
from jaxlr.core.solution import ModelInfo, Solution, build_solution
from jaxlr.core.solvers import convergence, methods, newton_loop
from jaxlr.core.solvers.direction_solver import DirectionSolver
from jaxlr.core.solvers.implicit_differentiation import attach_implicit_derivatives
from jaxlr.core.solvers.methods import InitialValues
from jaxlr.core.solvers.solver_selection import (
    Method,
    SelectionOptions,
    describe_shape,
    select_solver,
)
from jaxlr.core.solvers.solver_state import SolverState, StoppingCriteria, extract_solution
from jaxlr.core.standardization import Standardization, make_identity_standardization
from jaxlr.core.validation import SolveArguments, replace_invalid_with_nan


class SolveOptions(NamedTuple):
    """The static arguments of a fit."""

    family: BaseFamily
    intercept: bool
    method: Method


class Optimum(NamedTuple):
    solution: Solution
    arguments: SolveArguments
    problem: Problem  # It carries no derivatives.
    theta: Array  # Flat, and in the solver's coordinates.
    compute_cost: Callable[[Array], Array]  # J as a function of such a theta.


def compute_cost(
    theta: Array,
    arguments: SolveArguments,
    family: BaseFamily,
    intercept: bool,
    standardization: Standardization | None = None,
    absent_classes: Array | None = None,
) -> Array:
    """Return J over all rows in one expression, which JAX can differentiate in every argument."""
    layout, total_weight = family.layout, arguments.total_weight
    rows = _build_row_block(arguments, family, standardization, absent_classes)
    standardization = standardization or _make_identity(arguments, family)
    l2, l1 = standardization.scale_penalties(arguments.l2, arguments.l1, total_weight)
    cost = compute_objective(compute_block_loss(theta, rows, family), theta, l2, l1, layout)
    if not family.is_firth:
        return cost
    free_mask = layout.expand_column_values(jnp.ones_like(l2), intercept)
    curvature = compute_row_curvature(family, compute_linear_predictor(theta, rows, layout), rows)
    information = dot(rows.design.T * curvature[None], rows.design)
    log_determinant = compute_log_determinant(information, free_mask)
    return cost + compute_jeffreys_penalty(
        log_determinant, standardization.inverse_scale, free_mask, total_weight, layout
    )


def _build_row_block(
    arguments: SolveArguments,
    family: BaseFamily,
    standardization: Standardization | None,
    absent_classes: Array | None,
) -> RowBlock:
    X, y, weights, offset = arguments.X, arguments.y, arguments.weights, arguments.offset
    center, inverse_scale, offset_center = standardization or _make_identity(arguments, family)
    if isinstance(X, DesignMatrix):
        X = X.to_block(center, inverse_scale)
    else:
        X = DenseBlock(
            X if standardization is None else standardize_columns(X, center, inverse_scale)
        )
    if weights is None:
        weights = jnp.ones(len(y), y.dtype)
    else:  # A padding row can hold an invalid label, or mask every class.
        y, offset = jax.tree.map(partial(_zero_invalid_padding, weights == 0), (y, offset))
    targets, offset = family.encode_targets(y, offset, offset_center, absent_classes)
    return RowBlock(X, targets, weights / arguments.total_weight, offset)


def _make_identity(arguments: SolveArguments, family: BaseFamily) -> Standardization:
    return make_identity_standardization(
        jnp.zeros(arguments.column_count, arguments.y.dtype), family
    )


def _zero_invalid_padding(is_padding: Array, values: Array) -> Array:
    has_finite_value = jnp.isfinite(values).reshape(len(values), -1).any(axis=1)
    return jnp.where(broadcast_rows(is_padding & ~has_finite_value, values), 0, values)


def find_optimum(
    arguments: SolveArguments,
    init: Array | None,
    tol: Array,
    max_steps: Array,
    options: SolveOptions,
    platform: PlatformConfig,
) -> Optimum:
    """Minimize J, and attach the derivatives that the implicit function theorem gives."""
    family, intercept, _ = options
    detached_arguments, init, tol = lax.stop_gradient((arguments, init, tol))
    options = options._replace(family=options.family.detach())
    problem, solver, state = minimize_cost(
        detached_arguments, init, tol, max_steps, options, platform
    )
    minimizer = extract_solution(state)
    bound_changes = _compute_bound_changes(problem, arguments.bounds, minimizer)
    problem = problem.restrict_to_active_set(minimizer)
    constants, layout = problem.constants, problem.layout

    def compute_flat_cost(theta: Array) -> Array:
        theta = jnp.where(constants.free_mask > 0, theta, minimizer + bound_changes)
        theta = problem.unflatten_parameters(theta)
        return compute_cost(
            theta, arguments, family, intercept, constants.standardization, constants.absent_classes
        )

    theta, cost = attach_implicit_derivatives(
        compute_flat_cost, state, partial(solver.solve_hessian_system, problem)
    )
    user_theta = problem.to_user(theta + bound_changes)
    if constants.absent_classes is not None:
        intercepts, coef = layout.split_parameters(user_theta)
        shifts = _compute_absent_intercept_shifts(problem, detached_arguments, minimizer)
        shifted = lax.stop_gradient(intercepts) + shifts
        intercepts = jnp.where(constants.absent_classes, shifted, intercepts)
        user_theta = layout.join_parameters(intercepts, coef)
    model_info = ModelInfo(family.argument, arguments.offset is not None)
    solution = build_solution(
        user_theta, cost, state.steps, state.status, layout, intercept, model_info
    )
    return Optimum(solution, arguments, problem, theta, compute_flat_cost)


def _compute_bound_changes(problem: Problem, bounds: Bounds | None, theta: Array) -> Array | float:
    """Return zeros that carry the derivative of the bound at which each entry of theta lies."""
    if bounds is None:
        return 0.0
    lower, upper = (
        problem.convert_limits(jnp.where(jnp.isfinite(limit), limit - lax.stop_gradient(limit), 0))
        for limit in bounds
    )
    limits, theta = problem.bounds, problem.project(theta)
    assert limits is not None
    return jnp.where(theta == limits.lower, lower, jnp.where(theta == limits.upper, upper, 0))


def _compute_absent_intercept_shifts(
    problem: Problem, arguments: SolveArguments, theta: Array
) -> Array:
    """Return the shifts that bring each absent class's probabilities below the dtype's epsilon.

    The optimal intercept is -inf, which would make a cross-entropy of the scores NaN.
    """
    family, absent = problem.family, problem.constants.absent_classes
    assert absent is not None

    def compute_shifts() -> Array:
        rows = _build_row_block(arguments, family, problem.constants.standardization, None)
        scores = family.expand_scores(
            compute_linear_predictor(problem.unflatten_parameters(theta), rows, family.layout)
        )
        scores = scores if rows.y.offset is None else scores + rows.y.offset
        gaps = scores - jnp.max(scores, 1, keepdims=True, where=~absent[None], initial=-jnp.inf)
        is_active = broadcast_rows(rows.weights > 0, gaps)
        return math.log(get_epsilon(theta)) - jnp.max(gaps, 0, where=is_active, initial=0)

    return lax.cond(absent.any(), compute_shifts, lambda: jnp.zeros(len(absent), theta.dtype))


def _find_absent_classes(arguments: SolveArguments) -> Array:
    """Mark the classes with no weight, if only their intercepts keep J from having a minimum."""
    _, y, l2, l1, weights, *_ = arguments
    is_positive = y > 0 if weights is None else (y > 0) & (weights > 0)[:, None]
    return ~is_positive.any(axis=0) & jnp.all(l2 > 0 if l1 is None else l2 + l1 > 0)


class Minimization(NamedTuple):
    problem: Problem
    solver: DirectionSolver
    state: SolverState


def minimize_cost(
    arguments: SolveArguments,
    init: Array | None,
    tol: Array,
    max_steps: Array,
    options: SolveOptions,
    platform: PlatformConfig,
) -> Minimization:
    """Run the solver until it has a status. Values that are out of range give NONFINITE."""
    family, intercept, method = options
    X, y, l2, l1, weights, offset, bounds = replace_invalid_with_nan(arguments, family)
    matrix = X if isinstance(X, DesignMatrix) else wrap_dense_matrix(X)
    column_count, layout = matrix.column_count, family.layout
    has_support = family.has_required_classes(y, jnp.ones_like(y) if weights is None else weights)
    y = jnp.where(has_support, y, jnp.nan)
    theta = jnp.zeros(family.get_theta_shape(column_count), y.dtype)
    theta = theta if init is None else layout.insert_zero_intercept(init, intercept)
    is_warm_start, absent_classes = jnp.any(theta != 0), None
    if family.score_count and intercept:
        absent_classes = _find_absent_classes(arguments)
        is_warm_start &= ~absent_classes.any()
    initial_values = InitialValues(
        theta=theta,
        l2=jnp.broadcast_to(l2, (column_count,)),
        l1=None if l1 is None else jnp.broadcast_to(l1, (column_count,)),
        free_mask=layout.expand_column_values(jnp.ones(column_count, bool), intercept),
        is_warm_start=is_warm_start,
        is_full_rank=jnp.zeros((), bool),
        absent_classes=absent_classes,
        bounds=bounds,
    )
    criteria = StoppingCriteria(
        tol=jnp.asarray(tol, y.dtype),
        max_steps=jnp.asarray(max_steps, jnp.int32),
        recession_tolerance=jnp.asarray(get_epsilon(y) ** (2 / 3), y.dtype),
    )
    data = DeviceDataset(matrix, y, weights, offset, jnp.asarray(len(y), int), config=platform)
    selection_options = SelectionOptions(family, method, has_l1=l1 is not None)
    config = select_solver(describe_shape(data, family, len(y)), selection_options, platform)
    problem, state = methods.initialize_fit(data, initial_values, family, config)
    state = newton_loop.run_loop(partial(methods.take_step, problem, config, criteria), state).state
    state = convergence.apply_precision_test(problem, state)
    return Minimization(problem, methods.build_solver(config), state)
