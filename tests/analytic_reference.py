"""Closed forms of the cost and its derivatives in NumPy, independent of jaxlr's autodiff.

`A` is the design matrix: X with a leading column of ones for the intercept.
"""

import numpy as np
from scipy.special import expit, log_expit, softmax


def add_intercept_column(X):
    return np.column_stack([np.ones(len(X)), X])


def make_l2_matrix(A, l2):
    return np.diag(np.append(0, np.broadcast_to(l2, A.shape[1] - 1)))


def compute_cost(theta, A, y, l2, weights):
    z = A @ theta
    loss = -y * log_expit(z) - (1 - y) * log_expit(-z)
    penalty = theta @ make_l2_matrix(A, l2) @ theta / 2
    return (weights @ loss + penalty) / weights.sum()


def compute_residual(z, y):
    """Return sigmoid(z) - y, without cancellation where sigmoid(z) is close to 1."""
    return (1 - y) * expit(z) - y * expit(-z)


def compute_gradient(theta, A, y, l2, weights):
    loss_gradient = A.T @ (weights * compute_residual(A @ theta, y))
    return (loss_gradient + make_l2_matrix(A, l2) @ theta) / weights.sum()


def compute_gradient_by_loop(theta, A, y, l2, weights):
    total = make_l2_matrix(A, l2) @ theta
    for x_i, y_i, w_i in zip(A, y, weights, strict=True):
        total = total + w_i * compute_residual(x_i @ theta, y_i) * x_i
    return total / weights.sum()


def compute_hessian(theta, A, y, l2, weights):
    z = A @ theta
    loss_hessian = A.T @ np.diag(weights * expit(z) * expit(-z)) @ A
    return (loss_hessian + make_l2_matrix(A, l2)) / weights.sum()


def compute_hessian_by_loop(theta, A, y, l2, weights, product=np.outer):
    total = 0
    for x_i, w_i in zip(A, weights, strict=True):
        total = total + w_i * expit(x_i @ theta) * expit(-x_i @ theta) * product(x_i, x_i)
    return (total + make_l2_matrix(A, l2)) / weights.sum()


def compute_optimum(X, y, l2=0.0, weights=None, offset=0.0, intercept=True):
    """Minimize the binomial cost by undamped Newton steps from 0. X must be well conditioned."""
    A = add_intercept_column(X)
    weights = np.ones(len(y)) if weights is None else weights
    penalty = make_l2_matrix(A, l2)
    if not intercept:
        A, penalty = A[:, 1:], penalty[1:, 1:]
    theta = np.zeros(A.shape[1])
    for _ in range(30):
        z = A @ theta + offset
        H = (A.T * (weights * expit(z) * expit(-z))) @ A + penalty
        step = np.linalg.solve(H, A.T @ (weights * compute_residual(z, y)) + penalty @ theta)
        theta -= step
        if np.abs(step).max() < 1e-11:
            return theta
    raise RuntimeError("The reference Newton iteration did not converge in 30 steps.")


def compute_softmax_gradient(theta, A, Y, l2, weights, offset=0.0):
    """Return the multinomial gradient. theta has one row per class, and Y one column per class."""
    P = softmax(A @ theta.T + offset, axis=1)
    loss_gradient = (weights[:, None] * (P - Y)).T @ A
    return (loss_gradient + theta @ make_l2_matrix(A, l2)) / weights.sum()


def compute_softmax_hessian(theta, A, Y, l2, weights):
    """Return the Hessian in theta.ravel(). Row a contributes (diag(p) - p p') kron (a a')."""
    total = np.kron(np.eye(len(theta)), make_l2_matrix(A, l2))
    for a, p, w_i in zip(A, softmax(A @ theta.T, axis=1), weights, strict=True):
        complement = (1 - np.eye(len(p))) @ p  # 1 - p, without cancellation.
        loss_hessian = np.where(np.eye(len(p)), p * complement, -np.outer(p, p))
        total = total + w_i * np.kron(loss_hessian, np.outer(a, a))
    return total / weights.sum()


def compute_kkt_residual(
    theta, X, y, l2=0.0, l1=0.0, weights=None, offset=0.0, intercept=True, is_gaussian=False
):
    """Return the max norm of J's minimum-norm subgradient, which is 0 only at an optimum."""
    weights = np.ones(len(y)) if weights is None else weights
    parameters = np.atleast_2d(theta)
    z = X @ parameters[:, 1:].T + parameters[:, 0]
    z += np.reshape(offset, (len(y), -1)) if np.ndim(offset) else offset
    if is_gaussian:
        residuals = z - y[:, None]
    elif theta.ndim == 1:
        residuals = compute_residual(z, np.reshape(y, (-1, 1)))
    else:
        residuals = softmax(z, axis=1) - (np.eye(len(theta))[y] if y.ndim == 1 else y)
    residuals, coef = weights[:, None] * residuals, parameters[:, 1:]
    smooth_gradient = (X.T @ residuals).T + l2 * coef
    excess_at_zero = np.maximum(np.abs(smooth_gradient) - l1, 0)
    subgradient = np.where(coef == 0, excess_at_zero, smooth_gradient + l1 * np.sign(coef))
    intercept_gradient = intercept * residuals.sum(axis=0)
    return max(np.abs(subgradient).max(), np.abs(intercept_gradient).max()) / weights.sum()
