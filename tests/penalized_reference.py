"""The optimum of any family with L1 and L2 penalties, in extended precision.

The cost and the gradient use ``np.longdouble``. The Hessian enters only through a float64 QR
factor, whose rounding can slow the iteration but cannot move the optimum. An L1 penalty is handled
by Newton's method on one orthant at a time. Parameters have shape (predictors, 1 + columns).
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

_LONG = np.longdouble
_MAX_STEPS = 500
_MAX_HALVINGS = 200
_DAMPING = 1e-14  # Of the factor, so 1e-28 of the Hessian. It covers exactly dependent columns.
_MOVE_TOLERANCE = 1e-7


@dataclass(frozen=True)
class Regression:
    """For the multinomial family, y holds class indices."""

    family: str
    X: np.ndarray
    y: np.ndarray
    l2: float = 0.0
    l1: float = 0.0
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None

    @property
    def predictor_count(self):
        return int(self.y.max()) + 1 if self.family == "multinomial" else 1

    def compute_means(self, theta):
        """Return probabilities, or gaussian means, with shape (rows, predictors)."""
        table = np.atleast_2d(theta).astype(_LONG)
        return self.apply_inverse_link(self.X.astype(_LONG) @ table[:, 1:].T + table[:, 0])[0]

    def apply_inverse_link(self, z):
        """Return the means, the row losses and their gradients, after adding the offset to z."""
        z = z if self.offset is None else z + self.offset.reshape(z.shape)
        y = self.y[:, None]
        if self.family == "gaussian":
            return z, ((z - y) ** 2)[:, 0] / 2, z - y
        scores = np.column_stack([0 * z, z]) if self.family == "binomial" else z
        is_label = y == np.arange(scores.shape[1])
        scores = scores - scores[is_label][:, None]
        losses = np.logaddexp.reduce(scores, axis=1)
        means = np.exp(scores - losses[:, None])
        others = np.where(is_label, 0, means)
        gradients = others - is_label * others.sum(axis=1, keepdims=True)
        return means[:, -z.shape[1] :], losses, gradients[:, -z.shape[1] :]

    def compute_curvature_roots(self, means, gradients):
        """Return S with shape (rows, predictors, predictors), such that S' S is the curvature."""
        if self.family == "gaussian":
            return np.ones((len(means), 1, 1))
        complements = np.where(gradients < 0, -gradients, 1 - means)
        if self.family == "binomial":
            return np.sqrt(means * complements)[..., None]
        centered = np.where(np.eye(means.shape[1]), complements[:, None], -means[:, None])
        return np.sqrt(means)[..., None] * centered


def compute_optimal_means(problem, start=None):
    """Return `compute_means` at the optimum. `start` only shortens the search."""
    X = problem.X.astype(_LONG)
    weights = np.ones(len(X)) if problem.weights is None else problem.weights
    center = np.median(X, axis=0)
    design = np.column_stack([np.ones(len(X), _LONG), X - center])
    shape = (problem.predictor_count, design.shape[1])
    l2, l1 = (
        np.broadcast_to(np.append(0, np.full(len(center), value)), shape).ravel()
        for value in (problem.l2, problem.l1)
    )
    theta = np.zeros(shape, _LONG) if start is None else np.atleast_2d(start).astype(_LONG)
    theta[:, 0] += theta[:, 1:] @ center
    theta = theta.ravel()
    is_free = (l1 + l2 > 0) | (np.arange(theta.size) >= shape[1]) | (shape[0] == 1)

    def evaluate(theta):
        means, losses, gradients = problem.apply_inverse_link(design @ theta.reshape(shape).T)
        cost = weights @ losses + l2 @ theta**2 / 2 + l1 @ np.abs(theta)
        return (
            cost,
            ((weights[:, None] * gradients).T @ design).ravel() + l2 * theta,
            means,
            gradients,
        )

    signs = np.sign(theta)
    for _ in range(_MAX_STEPS):
        cost, gradient, means, row_gradients = evaluate(theta)
        is_active = is_free & ((signs != 0) | (l1 == 0))
        slope = (gradient + l1 * signs)[is_active]
        roots = np.sqrt(weights)[:, None, None] * problem.compute_curvature_roots(
            means, row_gradients
        )
        rows = (roots[..., None] * design[:, None, None]).reshape(-1, theta.size)
        step = np.zeros_like(theta)
        step[is_active] = _solve_normal_equations(rows[:, is_active], l2[is_active], -slope)

        distances = np.full(theta.size, np.inf, _LONG)
        is_shrinking = (l1 > 0) & (signs * step < 0)
        distances[is_shrinking] = -theta[is_shrinking] / step[is_shrinking]
        length = min(distances.min(), 1)
        rounding = 1e-18 * (weights @ (np.abs(design) @ np.abs(theta.reshape(shape)).sum(axis=0)))
        for _ in range(_MAX_HALVINGS):
            candidate = np.where(distances <= length, 0, theta + length * step)
            new_cost, _, new_means, _ = evaluate(candidate)
            if new_cost <= cost * (1 + 1e-17) + rounding + 1e-4 * length * (
                slope @ step[is_active]
            ):
                break
            length /= 2
        theta, signs = candidate, np.sign(candidate)
        z, change = (design @ table.reshape(shape).T for table in (theta, step))
        if shape[0] > 1:  # Only differences between scores matter.
            top = np.argmax(z, axis=1, keepdims=True)
            z, change = (part - np.take_along_axis(part, top, 1) for part in (z, change))
        if distances.min() <= 1 or np.max(np.abs(change) / (1 + np.abs(z))) > _MOVE_TOLERANCE:
            continue
        gradient = evaluate(theta)[1]
        # In a tie between classes, the residual slopes of the others add up in the last one.
        residuals = np.where(is_active, np.abs(gradient + l1 * signs), 0).reshape(shape)
        noise = 1e-17 * weights @ np.abs(design) + 2 * residuals.sum(axis=0)
        noise = np.tile(noise, shape[0])
        excess = np.where((theta == 0) & (l1 > 0), np.abs(gradient) - l1 * (1 + 1e-12) - noise, 0)
        if excess.max() <= 0:
            return new_means
        entering = np.argmax(excess)
        signs[entering] = -np.sign(gradient[entering])
    raise RuntimeError("the reference solver did not converge")


def _solve_normal_equations(rows, l2, rhs):
    """Solve (rows' rows + diag(l2)) x = rhs."""
    norms = np.sqrt(np.sum(rows * rows, axis=0) + l2)
    norms = np.maximum(norms, 1e-150)
    stacked = np.vstack([rows / norms, np.diag(np.sqrt(l2) / norms + _DAMPING)])
    R = np.linalg.qr(stacked.astype(np.float64), mode="r")
    half = solve_triangular(R, (rhs / norms).astype(np.float64), trans="T")
    return solve_triangular(R, half) / norms
