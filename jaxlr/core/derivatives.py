"""J, its gradient and its Hessian-vector products: JAX's derivatives, summed over row blocks."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import broadcast_rows
from jaxlr.core.matrices.base import BlockUsage
from jaxlr.core.matrices.block_reduction import reduce_blocks
from jaxlr.core.matrices.block_sources import Combiner
from jaxlr.core.matrices.row_blocks import materialize_full_block
from jaxlr.core.objective import (
    RowBlock,
    apply_coefficients,
    compute_block_loss,
    compute_linear_predictor,
    compute_objective,
)
from jaxlr.core.penalties import compute_l2_penalty
from jaxlr.core.problem import ObjectiveSums, Problem, ProblemConstants
from jaxlr.core.solvers.line_search import Iterate

_MIN_RECESSION_CHANGE = 1e-3  # A smaller step is no evidence of a recession direction.
_SUM_COMBINERS = ObjectiveSums._make([Combiner.SUM, Combiner.SUM, Combiner.MAX, Combiner.MAX])


def evaluate_iterate(
    problem: Problem,
    recession_tolerance: Array,
    theta: Array,
    step: Array,
    sampled: Array | bool = False,
) -> Iterate:
    """Return the iterate at theta + step, reading X once. Its gradient omits the L1 penalty."""
    constants, precomputed = problem.constants, problem.precomputed_evaluation
    reduce = partial(
        reduce_blocks, problem, sampled=sampled, usage=BlockUsage.MATVEC, combiners=_SUM_COMBINERS
    )
    compute_sums = partial(compute_objective_sums, problem, theta, step, reduce)
    if precomputed is None:
        sums = compute_sums()
    else:
        is_known = precomputed.matches(theta, step) & ~jnp.asarray(sampled)
        sums = lax.cond(is_known, lambda: precomputed.sums, compute_sums)
    theta = theta + step
    cost, gradient = _add_penalties(
        problem, theta, sums.loss, sums.gradient, constants.l2, constants.l1
    )
    is_recession = _is_recession_direction(problem, theta, step, sums, recession_tolerance)
    return Iterate(theta, cost, gradient, sums.max_relative_change, is_recession)


def compute_objective_sums(
    problem: Problem, theta: Array, step: Array, reduce: Callable[..., ObjectiveSums]
) -> ObjectiveSums:
    """Sum the loss and its gradient at theta + step over the rows that `reduce` visits."""
    family, parameters = problem.family, problem.unflatten_parameters(theta + step)

    def accumulate(sums: ObjectiveSums, rows: RowBlock) -> ObjectiveSums:
        loss, gradient = jax.value_and_grad(compute_block_loss)(parameters, rows, family)
        change = apply_coefficients(problem.unflatten_parameters(step), rows.X, family.layout)
        change = jnp.where(broadcast_rows(rows.weights > 0, change), change, 0)
        previous_z = compute_linear_predictor(parameters, rows, family.layout) - change
        metrics = family.compute_step_metrics(
            previous_z, change, rows.y, problem.constants.predictor_scale
        )
        return ObjectiveSums(
            sums.loss + loss,
            sums.gradient + gradient.ravel(),
            jnp.maximum(sums.max_relative_change, jnp.max(metrics.relative_change)),
            jnp.maximum(sums.recession_violation, jnp.max(metrics.recession_violation)),
        )

    zero = jnp.zeros((), theta.dtype)
    return reduce(accumulate, ObjectiveSums(zero, jnp.zeros_like(theta), zero, zero))


def update_iterate_penalties(
    problem: Problem, previous: ProblemConstants, iterate: Iterate
) -> Iterate:
    """Convert an iterate from the `previous` penalties to the problem's. J is linear in them."""
    constants = problem.constants
    l2, l1 = jax.tree.map(jnp.subtract, (constants.l2, constants.l1), (previous.l2, previous.l1))
    cost, gradient = _add_penalties(problem, iterate.theta, iterate.cost, iterate.gradient, l2, l1)
    return iterate._replace(cost=cost, gradient=gradient)


def _add_penalties(
    problem: Problem, theta: Array, loss: Array, gradient: Array, l2: Array, l1: Array | None
) -> tuple[Array, Array]:
    """Return J, and the gradient of its smooth part on the free parameters."""
    parameters = problem.unflatten_parameters(theta)
    gradient += jax.grad(compute_l2_penalty)(parameters, l2, problem.layout).ravel()
    cost = compute_objective(loss, parameters, l2, l1, problem.layout)
    return cost, gradient * problem.constants.free_mask


def _is_recession_direction(
    problem: Problem, theta: Array, step: Array, sums: ObjectiveSums, tolerance: Array
) -> Array:
    """Return whether the step is large, increases no row's loss, and can continue without limit."""
    # With an extreme outlier the step is tiny and changes only that row, so bound both sizes.
    slack = tolerance * jnp.minimum(sums.max_relative_change, jnp.max(jnp.abs(step)))
    is_stationary = (jnp.abs(step) <= slack) & (theta * step <= tolerance * theta * theta)
    is_limited = problem.penalized_mask
    if (bounds := problem.bounds) is not None:
        is_limited |= jnp.isfinite(jnp.where(step > 0, bounds.upper, bounds.lower))
    return (
        (sums.max_relative_change > _MIN_RECESSION_CHANGE)
        & (sums.recession_violation < slack)
        & jnp.all(is_stationary | ~is_limited)
    )


def make_loss_gradient(problem: Problem, rows: RowBlock) -> Callable[[Array], Array]:
    """Return the gradient of a block's loss, as a function of a flat theta."""
    return jax.grad(
        lambda theta: compute_block_loss(problem.unflatten_parameters(theta), rows, problem.family)
    )


def make_hessian_matvec(problem: Problem, theta: Array) -> Callable[[Array], Array]:
    """Return the map from v to H v."""
    l2_diagonal = compute_l2_hessian_diagonal(problem, theta)
    if full_block := materialize_full_block(problem):
        multiply = jax.linearize(make_loss_gradient(problem, full_block), theta)[1]
        return lambda vector: multiply(vector) + l2_diagonal * vector

    def multiply_by_blocks(vector: Array) -> Array:
        def accumulate(product: Array, rows: RowBlock) -> Array:
            return product + jax.jvp(make_loss_gradient(problem, rows), (theta,), (vector,))[1]

        zeros = jnp.zeros_like(theta)
        product = reduce_blocks(problem, accumulate, zeros, usage=BlockUsage.HESSIAN_MATVEC)
        return product + l2_diagonal * vector

    return multiply_by_blocks


def compute_l2_hessian_diagonal(problem: Problem, theta: Array) -> Array:
    """The penalty is separable, so its Hessian times a vector of ones is its diagonal."""
    gradient = partial(jax.grad(compute_l2_penalty), l2=problem.constants.l2, layout=problem.layout)
    parameters = problem.unflatten_parameters(theta)
    return jax.jvp(gradient, (parameters,), (jnp.ones_like(parameters),))[1].ravel()
