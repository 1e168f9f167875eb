"""Limits on the size of square matrices, which the storages, the solvers and the host share."""

MAX_AUTO_HESSIAN_SIZE = 2048  # With more coefficients, method="auto" starts without a Hessian.
MAX_HESSIAN_SIZE = 4096  # The maximum side of any square matrix.
