"""Every storage of X and source of blocks gives the same reductions as NumPy."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.sharding import AbstractMesh
from numpy.testing import assert_allclose

from jaxlr.core.families.ordinal import Ordinal
from jaxlr.core.families.registry import BINOMIAL
from jaxlr.core.matrices.base import BlockUsage, DesignMatrix
from jaxlr.core.matrices.block_reduction import reduce_blocks
from jaxlr.core.matrices.block_sources import Combiner
from jaxlr.core.matrices.blocks import DenseBlock, GramOptions
from jaxlr.core.matrices.dense import DenseMatrix
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.matrices.row_blocks import choose_block_size
from jaxlr.core.matrices.sharded import ShardedMatrix
from jaxlr.core.matrices.sparse_packing import pack_sparse_matrix
from jaxlr.core.matrices.zero_copy import view_matrix
from jaxlr.core.platform_config import CPU_CONFIG
from jaxlr.core.problem import build_problem

pytestmark = pytest.mark.usefixtures("x64")

ROW_COUNT, COLUMN_COUNT = 100, 4
CODES = np.random.default_rng(0).integers(0, COLUMN_COUNT, ROW_COUNT)
X, WEIGHTS = np.eye(COLUMN_COUNT)[CODES], np.linspace(1, 2, ROW_COUNT)
CONFIG = replace(CPU_CONFIG, block_bytes=600, sparse_block_row_count=30)  # The last blocks overlap.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IndicatorMatrix(DesignMatrix):
    """A storage that implements only the abstract methods."""

    codes: jax.Array

    column_count = COLUMN_COUNT
    min_row_count = ROW_COUNT

    def take_rows(self, indices):
        return jax.nn.one_hot(self.codes[indices], COLUMN_COUNT)

    def to_block(self, center, inverse_scale):
        rows = self.take_rows(jnp.arange(ROW_COUNT))
        return DenseBlock(self.standardize_rows(rows, center, inverse_scale))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SingleDeviceShardedMatrix(ShardedMatrix):
    def _shard_rows(self, values):
        return values


STORAGES = {
    "dense": lambda: DenseMatrix(X),
    "row-major view": lambda: view_matrix(X, 90),
    "column-major view": lambda: view_matrix(np.asfortranarray(X), 90),
    "sparse": lambda: pack_sparse_matrix(scipy.sparse.csr_array(X), np.float64, False),
    "sharded": lambda: SingleDeviceShardedMatrix(X, AbstractMesh((2,), ("rows",))),
    "custom": lambda: IndicatorMatrix(CODES),
}


def build_test_problem(matrix, family=BINOMIAL):
    y, row_count = jnp.zeros(ROW_COUNT), jnp.array(ROW_COUNT)
    data = DeviceDataset(matrix, y, jnp.array(WEIGHTS), None, row_count, config=CONFIG)
    free_mask = jnp.ones(family.count_parameters(COLUMN_COUNT), bool)
    return build_problem(data, family, jnp.zeros(COLUMN_COUNT), None, free_mask, standardize=False)


@pytest.mark.parametrize("make_storage", STORAGES.values(), ids=STORAGES)
def test_sums_and_maxima_match_numpy(make_storage):
    coef = -np.arange(1.0, COLUMN_COUNT + 1)  # The maximum is negative, so 0 is no valid default.

    def accumulate(accumulator, rows):
        gram, diagonal, maximum = accumulator
        products = rows.X.matvec(jnp.array(coef))
        return (
            rows.X.compute_gram(rows.weights, GramOptions(), gram),
            diagonal + rows.X.compute_gram_diagonal(rows.weights),
            jnp.maximum(maximum, jnp.max(products, where=rows.weights > 0, initial=-jnp.inf)),
        )

    @jax.jit
    def reduce_rows(matrix):
        initial = (jnp.eye(COLUMN_COUNT + 1), jnp.ones(COLUMN_COUNT), jnp.array(-jnp.inf))
        combiners = (Combiner.SUM, Combiner.SUM, Combiner.MAX)
        problem = build_test_problem(matrix)
        return reduce_blocks(
            problem, accumulate, initial, usage=BlockUsage.GRAM, combiners=combiners
        )

    gram, diagonal, maximum = reduce_rows(make_storage())
    design = np.column_stack([np.ones(ROW_COUNT), X])
    expected = design.T @ np.diag(WEIGHTS / WEIGHTS.sum()) @ design + np.eye(COLUMN_COUNT + 1)
    assert_allclose(np.tril(gram), np.tril(expected), rtol=1e-13)
    assert_allclose(diagonal, np.diag(expected)[1:], rtol=1e-13)
    assert maximum == np.max(X @ coef)


def test_block_size_decreases_with_ordinal_class_count():
    def get_block_size(family):
        problem = jax.eval_shape(lambda: build_test_problem(DenseMatrix(X), family))
        return choose_block_size(problem, ROW_COUNT)

    assert get_block_size(Ordinal(9)) < get_block_size(Ordinal(3)) < get_block_size(BINOMIAL)
