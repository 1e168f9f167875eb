"""The Hessian of J: `jax.hessian` of each row's loss in z, assembled by matrix products."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxlr.core.arrays import dot
from jaxlr.core.derivatives import compute_l2_hessian_diagonal, make_loss_gradient
from jaxlr.core.families.base import BaseFamily
from jaxlr.core.matrices.base import BlockUsage
from jaxlr.core.matrices.block_reduction import reduce_blocks
from jaxlr.core.matrices.blocks import GramOptions
from jaxlr.core.matrices.row_blocks import get_full_block
from jaxlr.core.objective import RowBlock, compute_block_loss, compute_linear_predictor
from jaxlr.core.problem import Problem

# (a row block, its z) -> the new sum.
type AccumulateHessian = Callable[[Array, RowBlock, Array], Array]


def compute_autodiff_hessian(
    problem: Problem,
    theta: Array,
    basis: Array | None = None,
    *,
    at_reference_predictor: Array | bool = False,
) -> Array:
    """Return `jax.hessian` of J, or basis' H basis if there is a `basis`.

    With `at_reference_predictor`, z is the family's reference, where every row has curvature.
    """
    theta = jnp.where(at_reference_predictor, 0, theta)

    def accumulate(hessian: Array, rows: RowBlock) -> Array:
        rows = rows.reset_offsets(at_reference_predictor, problem.family)

        def compute_loss(shift: Array) -> Array:
            shifted = theta + (shift if basis is None else dot(basis, shift))
            return compute_block_loss(problem.unflatten_parameters(shifted), rows, problem.family)

        return hessian + jax.hessian(compute_loss)(jnp.zeros_like(theta))

    hessian = reduce_blocks(problem, accumulate, jnp.zeros(2 * theta.shape, theta.dtype))
    return hessian + compute_l2_hessian(compute_l2_hessian_diagonal(problem, theta), basis)


def compute_hessian(
    problem: Problem,
    theta: Array,
    basis: Array | None = None,
    *,
    sampled: Array | bool = False,
    is_partial: Array | bool = False,
    at_reference_predictor: Array | bool = False,
    floor: Array | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Return the same matrix as X' D X, which takes one matrix product instead of two.

    Args:
        sampled, is_partial: The rows to use, as in `reduce_blocks`.
        floor: A lower bound on each row's curvature, relative to its loss gradient. A row far on
            the wrong side has a gradient but no curvature, which can give an extremely long step.
        dtype: A narrower dtype for the matrix product.
    """
    family, size = problem.family, problem.parameter_count
    theta = jnp.where(at_reference_predictor, 0, theta)
    parameters, zeros = problem.unflatten_parameters(theta), jnp.zeros((size, size), theta.dtype)

    def reduce(
        accumulate: AccumulateHessian, initial: Array, usage: BlockUsage = BlockUsage.DENSE
    ) -> Array:
        def accumulate_block(hessian: Array, rows: RowBlock) -> Array:
            rows = rows.reset_offsets(at_reference_predictor, family)
            z = compute_linear_predictor(parameters, rows, family.layout)
            return accumulate(hessian, rows, z)

        return reduce_blocks(
            problem, accumulate_block, initial, sampled, is_partial=is_partial, usage=usage
        )

    usage = BlockUsage.GRAM if basis is None else BlockUsage.DENSE
    is_sparse = usage.selects_sparse_blocks(problem.costs)
    if not family.predictor_shape:
        accumulate = partial(_add_scalar_hessian, problem, basis, floor, dtype)
        hessian = reduce(accumulate, zeros, usage)
        if is_sparse:
            hessian = mirror_lower_triangle(hessian)
    elif basis is not None:  # A basis mixes the entries of z, so D has no block structure.
        hessian = dot(reduce(partial(_add_basis_products, problem, theta, basis), zeros), basis)
    elif family.score_count:
        count = family.predictor_count
        blocks = zeros.reshape(count, count, size // count, size // count)
        blocks = reduce(
            partial(_add_class_pair_hessians, family, floor, dtype, is_sparse), blocks, usage
        )
        hessian = mirror_lower_triangle(blocks.transpose(0, 2, 1, 3).reshape(size, size))
    else:
        hessian = reduce(partial(_add_threshold_hessian, problem, floor, dtype), zeros, usage)
        if is_sparse:
            hessian = mirror_lower_triangle(hessian)
    return hessian + compute_l2_hessian(compute_l2_hessian_diagonal(problem, theta), basis)


def compute_l2_hessian(diagonal: Array, basis: Array | None) -> Array:
    return jnp.diag(diagonal) if basis is None else dot(basis.T * diagonal[None], basis)


def compute_hessian_diagonal(problem: Problem, theta: Array) -> Array:
    family, parameters = problem.family, problem.unflatten_parameters(theta)

    def accumulate(diagonal: Array, rows: RowBlock) -> Array:
        z = compute_linear_predictor(parameters, rows, family.layout)
        curvature = compute_row_curvature(family, z, rows)
        coef_part = rows.X.compute_gram_diagonal(curvature)
        if curvature.shape == z.shape:
            intercept_part = jnp.sum(curvature, axis=0)
        else:
            intercept_part = jnp.diagonal(_sum_tridiagonal_hessians(family, z, rows))
        return (
            diagonal + jnp.abs(family.layout.join_parameters(intercept_part, coef_part.T)).ravel()
        )

    zeros = jnp.zeros_like(theta)
    if full_block := get_full_block(problem):
        diagonal = accumulate(zeros, full_block)
    else:
        diagonal = reduce_blocks(problem, accumulate, zeros, usage=BlockUsage.MATVEC)
    return diagonal + compute_l2_hessian_diagonal(problem, theta)


def linearize_loss_gradient(
    family: BaseFamily, z: Array, rows: RowBlock
) -> tuple[Array, Callable[[Array], Array]]:
    """Return each row's unweighted loss gradient in z, and the product with its Hessian."""
    return jax.linearize(lambda z: jax.vmap(jax.grad(family.compute_loss))(z, rows.y), z)


def compute_row_curvature(family: BaseFamily, z: Array, rows: RowBlock) -> Array:
    """Return the second derivative of each row's weighted loss in each entry of X @ coef."""
    if not family.predictor_shape:
        return rows.weights * jax.vmap(jax.hessian(family.compute_loss))(z, rows.y)
    multiply = linearize_loss_gradient(family, z, rows)[1]
    if not family.score_count:
        return rows.weights * jnp.sum(multiply(jnp.ones_like(z)), axis=1)

    def compute_class_curvature(index: Array) -> Array:
        return rows.weights * multiply(_make_unit_vectors(index, z))[:, index]

    return lax.map(compute_class_curvature, jnp.arange(family.predictor_count)).T


def compute_weighted_gram(
    problem: Problem, rows: RowBlock, weights: Array, basis: Array | None, dtype: DTypeLike | None
) -> Array:
    """Return A' diag(weights) A for A = design @ basis. A `dtype` allows reduced precision."""
    return rows.X.compute_gram(weights, GramOptions(basis, dtype, problem.data.config.uses_tf32))


def _apply_floor(curvature: Array, floor: Array, loss_gradient: Array, rows: RowBlock) -> Array:
    return jnp.maximum(curvature, floor * rows.weights * jnp.minimum(jnp.abs(loss_gradient), 1))


def _add_scalar_hessian(
    problem: Problem,
    basis: Array | None,
    floor: Array | None,
    dtype: DTypeLike | None,
    hessian: Array,
    rows: RowBlock,
    z: Array,
) -> Array:
    curvature = compute_row_curvature(problem.family, z, rows)
    if floor is not None:
        loss_gradient = jax.vmap(jax.grad(problem.family.compute_loss))(z, rows.y)
        curvature = _apply_floor(curvature, floor, loss_gradient, rows)
    options = GramOptions(basis, dtype, problem.data.config.uses_tf32)
    return rows.X.compute_gram(curvature, options, hessian)


def _add_basis_products(
    problem: Problem, theta: Array, basis: Array, products: Array, rows: RowBlock, _: Array
) -> Array:
    """Add (H basis)', from a Hessian-vector product for each column of `basis`."""
    return products + lax.map(jax.linearize(make_loss_gradient(problem, rows), theta)[1], basis.T)


def _add_class_pair_hessians(
    family: BaseFamily,
    floor: Array | None,
    dtype: DTypeLike | None,
    is_sparse: bool,
    blocks: Array,
    rows: RowBlock,
    z: Array,
) -> Array:
    """Add X' D[k, j] X to block (k, j), for each pair of classes with j <= k."""
    design = None if is_sparse else rows.design.astype(dtype or z.dtype)
    loss_gradient, multiply = linearize_loss_gradient(family, z, rows)

    def add_class(k: Array, blocks: Array) -> Array:
        curvature = multiply(_make_unit_vectors(k, z))
        if floor is not None:
            curvature += floor * loss_gradient[:, k, None] * loss_gradient
        curvature = (rows.weights[:, None] * curvature).T.astype(
            (z if design is None else design).dtype
        )

        def add_pair(j: Array, blocks: Array) -> Array:
            if design is None:
                block = mirror_lower_triangle(rows.X.compute_gram(curvature[j], GramOptions()))
            else:
                block = dot(design.T * curvature[j][None], design)
            return blocks.at[k, j].add(block.astype(blocks.dtype))

        return lax.fori_loop(0, k + 1, add_pair, blocks)

    return lax.fori_loop(0, family.predictor_count, add_class, blocks)


def _add_threshold_hessian(
    problem: Problem,
    floor: Array | None,
    dtype: DTypeLike | None,
    hessian: Array,
    rows: RowBlock,
    z: Array,
) -> Array:
    """Add the Hessian of a model in which all entries of z share one coefficient vector."""
    family, join = problem.family, problem.layout.join_parameters
    loss_gradient, multiply = linearize_loss_gradient(family, z, rows)
    mixed_curvature = rows.weights[:, None] * multiply(jnp.ones_like(z))
    curvature = jnp.sum(mixed_curvature, axis=1)
    intercept_block = _sum_tridiagonal_hessians(family, z, rows)
    if floor is not None:
        floored = _apply_floor(curvature, floor, jnp.sum(loss_gradient, axis=1), rows)
        intercept_block += jnp.diag(jnp.full_like(z[0], jnp.sum(floored - curvature)))
        curvature = floored
    coef_block = compute_weighted_gram(problem, rows, curvature, None, dtype)[1:, 1:]
    mixed_block = rows.X.multiply_transpose(mixed_curvature).T
    return hessian + join(join(intercept_block, mixed_block).T, join(mixed_block.T, coef_block).T)


def _sum_tridiagonal_hessians(family: BaseFamily, z: Array, rows: RowBlock) -> Array:
    """Sum the rows' weighted Hessians in z, given that a loss depends on two adjacent entries.

    Columns that are 3 apart share no row of a tridiagonal matrix, so 3 products determine it.
    """
    multiply, indices = linearize_loss_gradient(family, z, rows)[1], jnp.arange(z.shape[1])

    def sum_products(residue: Array) -> Array:
        probe = jnp.broadcast_to(indices % 3 == residue, z.shape).astype(z.dtype)
        return dot(rows.weights, multiply(probe))

    sums = lax.map(sum_products, jnp.arange(3))
    return jnp.where(jnp.abs(indices[:, None] - indices[None]) <= 1, sums[indices % 3], 0)


def mirror_lower_triangle(matrix: Array) -> Array:
    return jnp.tril(matrix) + jnp.tril(matrix, -1).T


def _make_unit_vectors(index: Array, template: Array) -> Array:
    is_selected = jnp.arange(template.shape[1]) == index
    return jnp.broadcast_to(is_selected, template.shape).astype(template.dtype)
