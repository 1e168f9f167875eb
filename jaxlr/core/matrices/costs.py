"""The static properties of a storage on which the choice of a solver depends."""

from typing import NamedTuple


class StorageCosts(NamedTuple):
    """What it costs to read X. All values are known at trace time.

    Attributes:
        row_count: A lower bound on the row count, which is equal within a shape bucket.
        element_count: The number of stored elements that a product with a vector reads.
        is_sparse: Whether a product with a vector skips zeros, which a dense block does not.
        has_sparse_gram: Whether X' D X skips zeros too, so that it costs only a few passes.
        is_single_array: Whether all rows are one dense array, which needs no copy to be read whole.
        is_partitionable: Whether threads can speed up a pass by reading disjoint row ranges.
        is_streamed: Whether each pass reads the rows from the host. The counts are then those of
            the sample that is in memory.
    """

    row_count: int
    column_count: int
    element_count: int
    is_sparse: bool = False
    has_sparse_gram: bool = False
    is_single_array: bool = False
    is_partitionable: bool = False
    is_streamed: bool = False
