"""The Newton system of a many-class fit on a dense X.

H is the sum over rows of D_i (x) x_i x_i', where D_i is the Hessian of the row's loss in its
scores. The preconditioner replaces D_i by a weight for the row times a scale for each class, so
one factor of size (columns, columns) serves all classes. Products with H use float32.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlr.core import derivatives, hessians
from jaxlr.core.arrays import dot
from jaxlr.core.linalg.cholesky import (
    TYPICAL_FLOAT32_HESSIAN_ERROR,
    factorize_hessian,
    refine_factorization,
)
from jaxlr.core.linalg.conjugate_gradients import LinearSystem
from jaxlr.core.matrices import block_reduction, row_blocks
from jaxlr.core.matrices.blocks import TF32Matrix
from jaxlr.core.matrices.tf32 import TF32_HESSIAN_ERROR, round_to_tf32
from jaxlr.core.objective import RowBlock, compute_block_loss, compute_linear_predictor
from jaxlr.core.problem import Problem
from jaxlr.core.size_limits import MAX_AUTO_HESSIAN_SIZE
from jaxlr.core.subsampling import draw_uniform

MAX_AGE = 0.3  # Of the factors, as in `PreconditionerCache`.
_PROBE_COUNT = 2
_MEAN_PROBE_DISTANCE = 0.6  # Of an entry of a probe from a weighted mean of the other entries.
_MIN_CLASS_SCALE = 1e-12  # Relative to the mean over classes.


class KroneckerFactors(NamedTuple):
    """The preconditioner.

    Attributes:
        basis: In it, the Hessian of a mean class, with the penalty, is the identity.
        diagonal: The diagonal of that Hessian, in the solver's basis.
        class_sums: The total curvature of each class.
    """

    basis: Array
    diagonal: Array
    class_sums: Array
    is_float32_accurate: Array


def is_applicable(problem: Problem) -> bool:
    """Return whether the factor fits in memory, and costs no more than a few products with H."""
    costs = problem.costs
    is_dense = not (costs.is_sparse or costs.is_streamed)
    is_tall = costs.column_count <= min(2 * costs.row_count, MAX_AUTO_HESSIAN_SIZE)
    has_classes = problem.family.predictor_count > 1
    return is_dense and is_tall and has_classes and problem.constants.l1 is None


def attach_float32_rows(problem: Problem) -> Problem:
    """Copy X for the products, if this system applies and the copy is not too large."""
    data = problem.data
    copy_bytes = 4 * len(data.y) * data.X.column_count
    if not is_applicable(problem) or copy_bytes > data.config.max_copy_bytes:
        return problem
    rows = row_blocks.read_all_rows(problem, jnp.float32)
    return replace(problem, constants=problem.constants._replace(float32_rows=rows))


def allocate_factors(problem: Problem) -> KroneckerFactors:
    size, zeros = problem.data.X.column_count + 1, partial(jnp.zeros, dtype=problem.data.y.dtype)
    class_sums = zeros(problem.family.score_count)
    return KroneckerFactors(zeros((size, size)), zeros(size), class_sums, jnp.zeros((), bool))


def compute_factors(problem: Problem, theta: Array) -> KroneckerFactors:
    family, dtype = problem.family, theta.dtype
    free_mask = problem.unflatten_parameters(problem.constants.free_mask).max(axis=0)
    l2_diagonal = derivatives.compute_l2_hessian_diagonal(problem, theta)
    l2_diagonal = problem.unflatten_parameters(l2_diagonal)[0]

    def sum_curvature(basis: Array | None, gram_dtype: jnp.dtype | None) -> tuple[Array, Array]:
        """Return the Hessian of a mean class, and the sum of the curvature of each class."""

        def accumulate(sums: tuple[Array, Array], rows: RowBlock) -> tuple[Array, Array]:
            curvature = _estimate_class_curvature(problem, theta, rows)
            weights = jnp.mean(curvature, axis=1)
            gram = hessians.compute_weighted_gram(problem, rows, weights, basis, gram_dtype)
            return sums[0] + gram, sums[1] + jnp.sum(curvature, axis=0)

        penalty = hessians.compute_l2_hessian(l2_diagonal, basis)
        return block_reduction.reduce_blocks(
            problem, accumulate, (penalty, jnp.zeros(family.score_count, dtype))
        )

    hessian, class_sums = sum_curvature(None, jnp.dtype(jnp.float32))
    uses_tf32 = problem.data.config.uses_tf32
    relative_error = TF32_HESSIAN_ERROR if uses_tf32 else TYPICAL_FLOAT32_HESSIAN_ERROR
    initial = factorize_hessian(hessian, free_mask, relative_error)
    refined = refine_factorization(initial, lambda basis: sum_curvature(basis, None)[0], free_mask)
    return KroneckerFactors(
        refined.inverse_factor, initial.diagonal, class_sums, initial.is_positive_definite
    )


def build_system(problem: Problem, theta: Array, factors: KroneckerFactors) -> LinearSystem:
    family, basis, class_sums = problem.family, factors.basis, factors.class_sums
    l2_diagonal = derivatives.compute_l2_hessian_diagonal(problem, theta)
    l2_diagonal = problem.unflatten_parameters(l2_diagonal)[0]
    class_scales = jnp.fmax(class_sums / jnp.mean(class_sums), _MIN_CLASS_SCALE)
    # A class that is masked in every row has no curvature, and no gradient but rounding error.
    class_scales = jnp.where(class_sums > 0, class_scales, 1)[:, None]
    penalty_fractions = jnp.minimum(jnp.sum(l2_diagonal[:, None] * basis * basis, axis=0), 1)[None]
    scales = class_scales * (1 - penalty_fractions) + penalty_fractions

    def precondition(vector: Array) -> Array:
        class_rows = dot(_expand_classes(problem, vector), basis) / scales
        return _reduce_classes(problem, dot(class_rows, basis.T))

    loss_diagonal = jnp.maximum(factors.diagonal - l2_diagonal, 0)[None]
    diagonal = (class_scales[-family.predictor_count :] * loss_diagonal + l2_diagonal[None]).ravel()
    diagonal = jnp.where((diagonal > 0) & jnp.isfinite(diagonal), diagonal, 1)
    return LinearSystem(
        # Linearizing here would store a float64 copy of X at each step, for a rare product.
        matvec=lambda vector: derivatives.make_hessian_matvec(problem, theta)(vector),
        diagonal=diagonal,
        precondition=precondition,
        scale=diagonal,
        fast_matvec=_build_float32_product(problem, theta),
        is_fast_accurate=factors.is_float32_accurate,
    )


def _expand_classes(problem: Problem, vector: Array) -> Array:
    """Return a row for each class. The map preserves the Euclidean norm."""
    class_rows = problem.family.expand_scores(problem.unflatten_parameters(vector).T).T
    is_reduced = problem.family.predictor_count < problem.family.score_count
    return class_rows - jnp.mean(class_rows, axis=0, keepdims=True) if is_reduced else class_rows


def _reduce_classes(problem: Problem, class_rows: Array) -> Array:
    """Apply the transpose of `_expand_classes`."""
    return problem.family.reduce_scores(class_rows.T).T.ravel()


def _compute_scores(problem: Problem, theta: Array, rows: RowBlock) -> Array:
    z = compute_linear_predictor(problem.unflatten_parameters(theta), rows, problem.layout)
    return problem.family.expand_scores(z)


def _estimate_class_curvature(problem: Problem, theta: Array, rows: RowBlock) -> Array:
    """Estimate the diagonal of each row's weighted Hessian in its scores, to a small factor.

    The exact diagonal would take a Hessian-vector product for each class.
    """
    scores = _compute_scores(problem, theta, rows)
    gradient = jax.vmap(jax.grad(problem.family.compute_loss))
    multiply = jax.linearize(lambda scores: gradient(scores, rows.y), scores)[1]
    probes = 2 * draw_uniform((_PROBE_COUNT, *scores.shape), scores.dtype) - 1
    total = sum(jnp.abs(multiply(probe)) for probe in probes)
    return rows.weights[:, None] * total / (_PROBE_COUNT * _MEAN_PROBE_DISTANCE)


def _build_float32_product(problem: Problem, theta: Array) -> Callable[[Array], Array] | None:
    """Return the map from v to about H v, or None if there is no float32 copy of X."""
    data, rows = problem.data, problem.constants.float32_rows
    if rows is None:
        return None
    to_float32 = partial(jax.tree.map, lambda part: part.astype(jnp.float32))
    # The curvature is taken at z in full float32 precision. Only the tangent uses TF32.
    scores = _compute_scores(problem, to_float32(theta), rows)
    X = TF32Matrix(round_to_tf32(rows.dense_X)) if data.config.uses_tf32 else rows.X
    rows = rows._replace(X=X, offset=scores)
    zeros = jnp.zeros(problem.family.get_theta_shape(data.X.column_count), jnp.float32)
    loss = partial(compute_block_loss, rows=rows, family=problem.family)
    multiply = jax.linearize(jax.grad(loss), zeros)[1]
    l2_diagonal = derivatives.compute_l2_hessian_diagonal(problem, theta)

    def multiply_flat(vector: Array) -> Array:
        size = jnp.max(jnp.abs(vector)) + jnp.finfo(vector.dtype).tiny  # Avoids underflow.
        product = multiply(to_float32(_expand_classes(problem, vector / size)))
        return size * _reduce_classes(problem, product.astype(vector.dtype)) + l2_diagonal * vector

    return multiply_flat
