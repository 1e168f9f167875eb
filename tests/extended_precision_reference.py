"""Reference solutions for the cases in `ill_conditioned_problems`.

The loss and gradient are evaluated in `np.longdouble` on standardized columns. The Hessian enters
only through a float64 QR factor: its rounding error can slow convergence, but does not change the
point where the gradient is zero. Rows of weight zero are removed first.
"""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import linprog

from tests.ill_conditioned_problems import Array, Case

_RANK_TOLERANCE = 1e-11
_STEP_TOLERANCE = 1e-10
_MAX_STEPS = 300
_MAX_HALVINGS = 200


def _compute_softplus(z: Array) -> Array:
    return np.logaddexp(np.longdouble(0), z)


def _compute_sigmoid(z: Array) -> Array:
    odds = np.exp(-np.abs(z))
    return np.where(z >= 0, 1, odds) / (1 + odds)


def _select_positive_weight_rows(case: Case) -> tuple[Array, Array, Array, Array]:
    """Return X, the labels as -1 or +1, weights and offsets of rows with positive weight."""
    row_count = len(case.y)
    weight = np.ones(row_count) if case.sample_weight is None else case.sample_weight
    offset = np.zeros(row_count) if case.offset is None else case.offset
    arrays = (case.X, case.y, weight, offset)
    X, y, weight, offset = (array[weight > 0].astype(np.longdouble) for array in arrays)
    return X, 2 * y - 1, weight, offset


def _standardize_columns(X: Array) -> tuple[Array, Array, Array]:
    """Return [1, (X - center) / scale], center and scale. Medians are robust to outliers."""
    center = np.median(X, axis=0)
    distances = np.abs(X - center).T
    scale = np.array([np.median(d[d > 0]) if d.any() else 1 for d in distances], np.longdouble)
    design = np.column_stack([np.ones(len(X), dtype=np.longdouble), (X - center) / scale])
    return design, center, scale


def _compute_column_basis(design: Array) -> tuple[list[int], Array]:
    """Return the indices of the columns independent of earlier ones, and an orthonormal basis."""
    independent_columns: list[int] = []
    Q = np.empty((len(design), 0), dtype=np.longdouble)
    for j, column in enumerate(design.T):
        residual = column - Q @ (Q.T @ column)
        residual -= Q @ (Q.T @ residual)  # Reorthogonalize to remove rounding error.
        if np.linalg.norm(residual) > _RANK_TOLERANCE * np.linalg.norm(column):
            independent_columns.append(j)
            Q = np.column_stack([Q, residual / np.linalg.norm(residual)])
    return independent_columns, Q


def _minimize_loss(design: Array, sign: Array, weight: Array, offset: Array, l2: Array) -> Array:
    """Run damped Newton until no step in a logit z exceeds _STEP_TOLERANCE * (1 + |z|)."""

    def compute_loss(theta: Array) -> np.floating:
        return weight @ _compute_softplus(-sign * (design @ theta + offset)) + l2 @ theta**2 / 2

    theta = np.zeros(design.shape[1], dtype=np.longdouble)
    theta[0] = -np.median(offset)
    loss = compute_loss(theta)
    float64_design, sqrt_l2 = design.astype(np.float64), np.diag(np.sqrt(l2).astype(np.float64))
    for _ in range(_MAX_STEPS):
        z = design @ theta + offset
        residual = -sign * _compute_sigmoid(-sign * z)
        gradient = l2 * theta + design.T @ (weight * residual)
        sqrt_odds = np.exp(-np.abs(z.astype(np.float64)) / 2)  # Only the Hessian uses float64.
        sqrt_curvature = np.sqrt(weight).astype(np.float64) * sqrt_odds / (1 + sqrt_odds**2)
        stacked = np.vstack([sqrt_curvature[:, None] * float64_design, sqrt_l2])
        R = np.linalg.qr(stacked, mode="r")  # Hessian = R'R.
        step = -solve_triangular(R, solve_triangular(R, gradient.astype(np.float64), trans="T"))
        if np.all(np.abs(design @ step) <= _STEP_TOLERANCE * (1 + np.abs(z))):
            return theta + step
        max_loss = loss * (1 + np.longdouble(1e-13))  # Allow for rounding error.
        for _ in range(_MAX_HALVINGS):
            loss = compute_loss(theta + step)
            if loss <= max_loss + 1e-4 * (gradient @ step):
                break
            step /= 2
        else:
            raise RuntimeError(f"The line search failed after {_MAX_HALVINGS} halvings.")
        theta += step
    raise RuntimeError(f"Newton's method did not converge in {_MAX_STEPS} steps.")


def solve_case(case: Case) -> tuple[float, Array]:
    """Return the minimizer as (intercept, coef).

    If it is not unique, a column that depends on earlier ones gets coefficient 0.
    """
    if case.expected_outcome == "separation":
        raise ValueError("The case is separated, so its loss has no minimizer.")
    X, sign, weight, offset = _select_positive_weight_rows(case)
    design, center, scale = _standardize_columns(X)
    l2 = np.append(0, case.l2 / scale**2)
    indices = list(range(len(l2))) if case.l2 > 0 else _compute_column_basis(design)[0]
    theta = np.zeros(len(l2), dtype=np.longdouble)
    theta[indices] = _minimize_loss(design[:, indices], sign, weight, offset, l2[indices])
    coef = theta[1:] / scale
    return float(theta[0] - center @ coef), coef.astype(np.float64)


def compute_logits(case: Case, intercept: float, coef: Array) -> Array:
    """Return the linear predictor of every row in extended precision."""
    z = case.X.astype(np.longdouble) @ coef.astype(np.longdouble) + np.longdouble(intercept)
    return z if case.offset is None else z + case.offset


def compute_probabilities(case: Case, intercept: float, coef: Array) -> Array:
    """Return P(y = 1) for every row under the given parameters."""
    return _compute_sigmoid(compute_logits(case, intercept, coef)).astype(np.float64)


def compute_optimal_probabilities(case: Case) -> Array:
    """Return P(y = 1) at the optimum. It is unique on rows of positive weight, even if aliased."""
    return compute_probabilities(case, *solve_case(case))


def is_aliased(case: Case) -> bool:
    """Return whether the intercept and columns are linearly dependent, ignoring `l2`."""
    design = _standardize_columns(_select_positive_weight_rows(case)[0])[0]
    return len(_compute_column_basis(design)[0]) < design.shape[1]


def is_separated(case: Case) -> bool:
    """Return whether the data are completely or quasi-completely separated, ignoring `l2`.

    They are when some direction gives every row a margin >= 0 and one row a
    margin > 0. Maximizing the sum of margins confined to [0, 1] therefore makes
    the largest margin 1 if they are separated and 0 if not. Positive row scaling
    and a change of column basis do not change the result.
    """
    X, sign, _, _ = _select_positive_weight_rows(case)
    design = _standardize_columns(X)[0]
    Q = _compute_column_basis(design / np.linalg.norm(design, axis=1, keepdims=True))[1]
    A = (sign[:, None] * Q / np.linalg.norm(Q, axis=1, keepdims=True)).astype(np.float64)
    upper_bounds = np.repeat([0.0, 1.0], len(A))
    result = linprog(
        -A.sum(axis=0), A_ub=np.vstack([-A, A]), b_ub=upper_bounds, bounds=(None, None)
    )
    if not result.success:
        raise RuntimeError(f"The linear program failed: {result.message}")
    return bool(np.max(A @ result.x) > 0.5)
