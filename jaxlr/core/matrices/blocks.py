"""Rows of X in the solver's coordinates, as operands of products."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxlr.core.arrays import dot
from jaxlr.core.matrices.tf32 import compute_tf32_gram, multiply_tf32


class GramOptions(NamedTuple):
    """The form of a Gram matrix.

    Attributes:
        basis: A matrix by which the design is multiplied on the right first.
        dtype: A narrower dtype that the matrix product may use.
        uses_tf32: Whether a product in that dtype uses tensor cores.
    """

    basis: Array | None = None
    dtype: DTypeLike | None = None
    uses_tf32: bool = False


class MatrixBlock(ABC):
    """Some or all rows of X. The product with the transpose is the VJP of `matvec`.

    The defaults use `to_dense`. A sparse block overrides what its `BlockUsage` calls.
    """

    @abstractmethod
    def matvec(self, coef: Array) -> Array:
        """Return X @ coef, for a vector or a matrix `coef`."""

    def to_dense(self) -> Array:
        raise TypeError(f"{type(self).__name__} has no dense form. Use BlockUsage.DENSE.")

    def multiply_absolute(self, coef: Array) -> Array:
        """Return abs(X) @ coef."""
        return dot(jnp.abs(self.to_dense()), coef)

    def multiply_transpose(self, values: Array) -> Array:
        """Return X' @ values."""
        return dot(values.T, self.to_dense()).T

    def build_design(self) -> Array:
        """Return X after a column of ones."""
        return jnp.pad(self.to_dense(), ((0, 0), (1, 0)), constant_values=1)

    def compute_gram(
        self, weights: Array, options: GramOptions, initial: Array | None = None
    ) -> Array:
        """Return `initial` + A' diag(weights) A, where A is the design times `options.basis`.

        A sparse block updates `initial` in place, and computes only the lower triangle.
        """
        design = self.build_design()
        design = design if options.basis is None else dot(design, options.basis)
        if options.dtype is None:
            gram = dot(design.T * weights[None], design)
        else:
            # Scaling both factors by the square root keeps them in the range of a narrower dtype.
            scaled = (jnp.sqrt(weights)[:, None] * design).astype(options.dtype)
            if options.uses_tf32:
                gram = compute_tf32_gram(scaled, design.dtype)
            else:
                gram = dot(scaled.T, scaled).astype(design.dtype)
        return gram if initial is None else initial + gram

    def compute_gram_diagonal(self, weights: Array) -> Array:
        """Return (X * X)' @ weights, which has no entry for the intercept."""
        return dot(jnp.square(self.to_dense()).T, weights)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseBlock(MatrixBlock):
    values: Array

    def matvec(self, coef: Array) -> Array:
        return dot(self.values, coef)

    def to_dense(self) -> Array:
        return self.values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FusedBlock(DenseBlock):
    """A dense block whose products are reductions. They take vectors only.

    XLA fuses the standardization of X into a reduction. For a `dot` it would store the result.
    """

    def matvec(self, coef: Array) -> Array:
        return jnp.sum(self.values * coef[None], axis=1)

    def compute_gram_diagonal(self, weights: Array) -> Array:
        return jnp.sum(jnp.square(self.values) * weights[:, None], axis=0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TF32Matrix(DenseBlock):
    """A float32 block whose products use tensor cores. It is accurate enough for curvature only."""

    def matvec(self, coef: Array) -> Array:
        return multiply_tf32(self.values, coef)


def multiply_fused(X: Array, coef: Array) -> Array:
    """Return X @ coef in the dtype of `coef`, with no converted copy of X if that is a vector."""
    block_type = FusedBlock if coef.ndim == 1 else DenseBlock
    return block_type(X.astype(coef.dtype)).matvec(coef)
