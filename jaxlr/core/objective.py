"""The cost J, written once. Every derivative in jaxlr is JAX's derivative of these functions.

theta has the family's `ParameterLayout`, and for the multinomial family a leading axis of scores.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlr.core.arrays import dot
from jaxlr.core.families.base import BaseFamily
from jaxlr.core.matrices.blocks import MatrixBlock
from jaxlr.core.parameters import ParameterLayout
from jaxlr.core.penalties import compute_l1_penalty, compute_l2_penalty


class RowBlock(NamedTuple):
    """Some or all rows of a dataset. Over all rows, the weights sum to 1."""

    X: MatrixBlock
    y: Any  # From `BaseFamily.encode_targets`.
    weights: Array
    offset: Array

    @property
    def dense_X(self) -> Array:
        return self.X.to_dense()

    @property
    def design(self) -> Array:
        """X after a column of ones."""
        return self.X.build_design()

    def reset_offsets(self, condition: Array | bool, family: BaseFamily) -> RowBlock:
        """Where `condition` holds, make theta = 0 give the family's reference predictor."""
        reference = family.get_reference_predictor(self.offset.dtype)
        targets = family.clear_target_offsets(self.y, condition)
        return self._replace(y=targets, offset=jnp.where(condition, reference[None], self.offset))


def apply_coefficients(theta: Array, X: Array | MatrixBlock, layout: ParameterLayout) -> Array:
    """Return intercept + X @ coef."""
    intercept, coef = layout.split_parameters(theta)
    product = X.matvec(coef.T) if isinstance(X, MatrixBlock) else dot(X, coef.T)
    return intercept[None] + layout.expand_row_values(product)


def compute_linear_predictor(theta: Array, rows: RowBlock, layout: ParameterLayout) -> Array:
    return apply_coefficients(theta, rows.X, layout) + rows.offset


def compute_block_loss(theta: Array, rows: RowBlock, family: BaseFamily) -> Array:
    """Return the weighted loss of a block. Its sum over all blocks is the mean loss."""
    z = compute_linear_predictor(theta, rows, family.layout)
    return jnp.sum(rows.weights * family.compute_loss(z, rows.y))


def compute_objective(
    mean_loss: Array, theta: Array, l2: Array, l1: Array | None, layout: ParameterLayout
) -> Array:
    """Return J, apart from Firth's term. The penalties are divided by the total weight."""
    cost = mean_loss + compute_l2_penalty(theta, l2, layout)
    return cost if l1 is None else cost + compute_l1_penalty(theta, l1, layout)
