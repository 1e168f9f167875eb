"""A model of a stream's Hessian whose products read no batch, for a fit with many coefficients.

An exact product would take a pass. The model is the sample's Hessian, shrunk toward the diagonal
of all rows in the columns that the sample does not determine, with limited-memory BFGS updates.
Each step then takes one pass for the gradient. The optimum is exact, because the gradient is.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core import derivatives, hessians
from jaxlr.core.arrays import dot, get_epsilon, select_tree
from jaxlr.core.linalg.conjugate_gradients import LinearSystem, estimate_min_eigenvalue
from jaxlr.core.precision import estimate_gradient_noise
from jaxlr.core.problem import Problem
from jaxlr.core.solvers.hessian_systems import build_hessian_system
from jaxlr.core.solvers.line_search import Iterate
from jaxlr.core.solvers.solver_state import SolverState

_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 4, 12
_MAX_HISTORY_ELEMENT_COUNT = 2**23
_MAX_DIAGONAL_AGE = 2  # The sum of `max_relative_change` after which it is computed again.
_MAX_DIAGONAL_RATIO = 2  # Between the sample's and that of all rows, in either direction.
_NOISE_SAFETY_FACTOR = 100
# Each digit takes several passes, and a well-conditioned H needs fewer than a solve in memory uses.
_MIN_RELAXED_EIGENVALUE, _MAX_RELAXATION = 1e-6, 100


class SampleHessianState(NamedTuple):
    """The information from all rows that the model uses.

    Attributes:
        steps, gradient_changes: The BFGS pairs, oldest first. An unused pair is 0.
        diagonal: That of the loss's Hessian, at a recent theta.
        diagonal_age: The sum of the sizes of the steps since that theta.
        min_eigenvalue: That of the exact Hessian on the parameters with no effective penalty, or
            NaN until it is estimated near the optimum.
    """

    steps: Array
    gradient_changes: Array
    diagonal: Array
    diagonal_age: Array
    min_eigenvalue: Array


def init_state(problem: Problem) -> SampleHessianState:
    size, dtype = problem.parameter_count, problem.data.y.dtype
    pair_count = min(max(_MAX_HISTORY_ELEMENT_COUNT // size, _MIN_PAIR_COUNT), _MAX_PAIR_COUNT)
    pairs = jnp.zeros((pair_count, size), dtype)
    age, min_eigenvalue = jnp.full((), jnp.inf, dtype), jnp.full((), jnp.nan, dtype)
    return SampleHessianState(pairs, pairs, pairs[0], age, min_eigenvalue)


def update_state(
    problem: Problem, model: SampleHessianState, state: SolverState, iterate: Iterate
) -> SampleHessianState:
    """Record the step from `state` to `iterate`. A new diagonal takes one pass."""
    assert problem.data.stream is not None
    theta, previous = iterate.theta, state.iterate
    step, gradient_change = theta - previous.theta, iterate.gradient - previous.gradient
    appended = model._replace(
        steps=jnp.vstack([model.steps[1:], step]),
        gradient_changes=jnp.vstack([model.gradient_changes[1:], gradient_change]),
    )
    # The Hessian of a complete sample is exact, and an update would only add error.
    is_useful = (dot(step, gradient_change) > 0) & ~problem.data.stream.is_sample_complete
    model = select_tree(is_useful, appended, model)
    age = model.diagonal_age + iterate.max_relative_change
    is_outdated = (state.steps < 0) | (age > _MAX_DIAGONAL_AGE)
    diagonal = lax.cond(
        is_outdated & iterate.is_finite & ~problem.data.stream.is_sample_complete,
        lambda: _compute_loss_diagonal(problem, theta),
        lambda: model.diagonal,
    )
    # After a restart, the pairs belong to a distant theta.
    steps, gradient_changes = (jnp.where(state.steps < 0, 0, pairs) for pairs in model[:2])
    age = jnp.where(is_outdated, 0, age)
    return SampleHessianState(steps, gradient_changes, diagonal, age, model.min_eigenvalue)


def build_system(problem: Problem, theta: Array, model: SampleHessianState) -> LinearSystem:
    base = _build_shrunk_system(problem, theta, model.diagonal)
    multiplier = _estimate_curvature_ratio(base, model.steps[-1], model.gradient_changes[-1])

    # BFGS adds the outer product of a row of `added`, and subtracts that of a row of `removed`.
    def multiply(factors: tuple[Array, Array], vector: Array) -> Array:
        added, removed = factors
        correction = dot(dot(added, vector), added) - dot(dot(removed, vector), removed)
        return multiplier * base.matvec(vector) + correction

    def apply_pair(index: Array, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        step, measured = model.steps[index], model.gradient_changes[index]
        expected = multiply(factors, step)
        curvatures = dot(step, measured), dot(step, expected)
        is_valid = (curvatures[0] > 0) & (curvatures[1] > 0)
        added, removed = (
            factor.at[index].set(jnp.where(is_valid, change * lax.rsqrt(curvature), 0))
            for factor, change, curvature in zip(
                factors, (measured, expected), curvatures, strict=True
            )
        )
        return added, removed

    zeros, unused_count = jnp.zeros_like(model.steps), jnp.sum(~jnp.any(model.steps != 0, axis=1))
    factors = lax.fori_loop(unused_count, len(zeros), apply_pair, (zeros, zeros))
    return base._replace(matvec=lambda vector: multiply(factors, vector))


def estimate_unpenalized_eigenvalue(
    problem: Problem,
    theta: Array,
    system: LinearSystem,
    model: SampleHessianState,
    is_near: Array,
    max_iterations: int,
) -> SampleHessianState:
    """Set `min_eigenvalue`, by exact products: shrinkage can hide nearly dependent columns."""
    l2_diagonal = derivatives.compute_l2_hessian_diagonal(problem, theta)
    mask = (problem.constants.free_mask > 0) & (
        l2_diagonal <= get_epsilon(theta) ** 0.6 * system.diagonal
    )
    if (l1_weights := problem.l1_weights) is not None:
        mask &= l1_weights == 0
    exact = system._replace(matvec=derivatives.make_hessian_matvec(problem, theta))
    estimate = lax.cond(
        is_near & jnp.isnan(model.min_eigenvalue) & jnp.any(mask & problem.coefficient_mask),
        lambda: estimate_min_eigenvalue(exact, mask, max_iterations),
        lambda: model.min_eigenvalue,
    )
    return model._replace(min_eigenvalue=estimate)


def is_gradient_negligible(
    problem: Problem,
    system: LinearSystem,
    iterate: Iterate,
    step: Array,
    tolerance: Array,
    min_eigenvalue: Array,
) -> Array:
    """Return whether the gradient that `step` cancels is within the tolerance of an exact solve.

    Until then the step does not estimate the error, as the model can overestimate a curvature.
    """
    gradient = jnp.where(step != 0, system.matvec(step), 0)
    tolerance *= jnp.clip(jnp.sqrt(min_eigenvalue / _MIN_RELAXED_EIGENVALUE), 1, _MAX_RELAXATION)
    noise = _NOISE_SAFETY_FACTOR * estimate_gradient_noise(problem, iterate.cost)
    return dot(gradient, gradient / system.diagonal) <= jnp.maximum(tolerance, noise) ** 2


def _estimate_curvature_ratio(system: LinearSystem, step: Array, gradient_change: Array) -> Array:
    """Return the factor by which `system` underestimates large curvatures, and at least 1.

    This is the initial scaling of L-BFGS. A step that overshoots would cost another pass.
    """

    def estimate_curvature(change: Array) -> Array:
        return dot(change, system.precondition(change)) / dot(step, change)

    ratio = estimate_curvature(gradient_change) / estimate_curvature(system.matvec(step))
    return jnp.where(jnp.isfinite(ratio), jnp.maximum(ratio, 1), 1)


def _compute_loss_diagonal(problem: Problem, theta: Array) -> Array:
    constants = problem.constants._replace(l2=jnp.zeros_like(problem.constants.l2))
    return hessians.compute_hessian_diagonal(replace(problem, constants=constants), theta)


def _build_shrunk_system(problem: Problem, theta: Array, full_diagonal: Array) -> LinearSystem:
    """Scale down the sample's columns, and add the curvature that they lack to the diagonal."""
    stream, constants = problem.data.stream, problem.constants
    assert stream is not None

    def average_predictors(values: Array) -> Array:
        coefficients = problem.layout.get_coefficients(problem.unflatten_parameters(values))
        return jnp.atleast_2d(coefficients).mean(axis=0)

    sample = replace(problem, data=problem.data._replace(stream=None))
    sample_diagonal = _compute_loss_diagonal(sample, theta)
    full_diagonal = jnp.where(stream.is_sample_complete, sample_diagonal, full_diagonal)
    ratio = average_predictors(full_diagonal) / average_predictors(sample_diagonal)
    shares = jnp.fmin(stream.sample_reliability, _MAX_DIAGONAL_RATIO * ratio)
    shares = jnp.where(stream.is_sample_complete, 1, shares)
    entry_shares = jnp.where(problem.coefficient_mask, problem.expand_column_values(shares), 1)
    shrunk_diagonal = entry_shares * sample_diagonal
    missing = jnp.maximum(
        (1 - entry_shares) * full_diagonal, full_diagonal - _MAX_DIAGONAL_RATIO * shrunk_diagonal
    )

    # As a penalty, the mean over the predictors of the missing curvature enters the preconditioner.
    inverse_scale = constants.standardization.inverse_scale * jnp.sqrt(shares)
    mean_missing = average_predictors(missing)
    shrunk_constants = constants._replace(
        standardization=constants.standardization._replace(inverse_scale=inverse_scale),
        l2=constants.l2 + mean_missing,
    )
    shrunk = replace(sample, constants=shrunk_constants)
    # This theta gives the shrunk columns the same z, and so each row the same curvature.
    shrunk_theta = jnp.where(entry_shares > 0, theta * lax.rsqrt(entry_shares), 0)
    multiply = derivatives.make_hessian_matvec(shrunk, shrunk_theta)
    precondition = build_hessian_system(shrunk, shrunk_theta).precondition
    remainder = missing - problem.expand_column_values(mean_missing)
    diagonal = shrunk_diagonal + missing + derivatives.compute_l2_hessian_diagonal(problem, theta)
    scale = jnp.sqrt(jnp.where(diagonal > 0, jnp.maximum(1 - remainder / diagonal, 1e-6), 1))
    diagonal = jnp.where(diagonal > 0, diagonal, 1)
    return LinearSystem(
        matvec=lambda vector: multiply(vector) + remainder * vector,
        diagonal=diagonal,
        precondition=lambda vector: scale * precondition(scale * vector),
        scale=diagonal,
    )
