"""The check that a fit's square matrices can be allocated."""

import numpy as np
from numpy.typing import NDArray

from jaxlr.core.families.base import BaseFamily
from jaxlr.core.size_limits import MAX_AUTO_HESSIAN_SIZE, MAX_HESSIAN_SIZE
from jaxlr.core.solvers.solver_selection import Method, requires_hessian

MAX_COEFFICIENT_COUNT = 2**26  # A fit holds about 20 vectors of this length, which take 11 GB.
_MAX_LIVE_MATRIX_COUNT = 12  # Of square matrices, during a fit.
_SMALL_BYTES_THRESHOLD = 2**20


def check_memory(
    unpenalized_mask: NDArray[np.bool_],
    method: Method,
    family: BaseFamily,
    positive_l2: str = "l2 > 0",
) -> None:
    """Raise MemoryError if the Hessian or the rank test is too large, before either is formed.

    `positive_l2` is the way to request a ridge penalty from the caller's entry point.
    """
    column_count = len(unpenalized_mask)
    matrix_size = column_count * family.predictor_count
    if matrix_size > MAX_COEFFICIENT_COUNT:
        class_clause = f" for each of {family.score_count} classes" if family.score_count else ""
        raise MemoryError(
            f"X has {column_count} columns{class_clause}, but the limit is "
            f"{MAX_COEFFICIENT_COUNT:,} coefficients. Use fewer columns or classes."
        )
    if requires_hessian(column_count, family, method):
        class_clause = ", for each class," if family.predictor_count > 1 else ""
        subject = f"The Hessian of X's {column_count} columns{class_clause}"
        remedy = "Use fewer columns, or free some memory."
        if matrix_size > MAX_AUTO_HESSIAN_SIZE and not family.is_firth:
            remedy = 'Use method="auto", which forms no Hessian this large.'
    else:
        matrix_size = int(np.count_nonzero(unpenalized_mask))
        subject = f"The rank test of X's {matrix_size} unpenalized columns"
        remedy = f"Set {positive_l2}, which needs no such test."
    matrix_bytes = 8 * matrix_size**2
    total_bytes = _MAX_LIVE_MATRIX_COUNT * matrix_bytes
    if total_bytes < _SMALL_BYTES_THRESHOLD:
        return
    cause = f"{subject} needs about {total_bytes / 1e9:.3g} GB ({matrix_bytes / 1e9:.3g} GB a copy)"
    if matrix_size > MAX_HESSIAN_SIZE:
        raise MemoryError(f"{cause}, and the limit is {MAX_HESSIAN_SIZE} columns. {remedy}")
    try:
        np.empty(total_bytes, np.uint8)  # No page is written, so this only tests the allocator.
    except MemoryError:
        raise MemoryError(f"{cause}, which is not available. {remedy}") from None
