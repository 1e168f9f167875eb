"""Analytic gradients of the summed Poisson and ordinal losses."""

import numpy as np
from scipy.special import expit


def compute_loss_gradients(model, X, y, offset):
    """Return the gradient in the intercept or thresholds, and the gradient in `coef`."""
    scores = X @ model.coef + offset
    if model.family == "poisson":
        residuals = np.exp(scores + model.intercept) - y
        return residuals.sum(), residuals @ X
    # P(y = k) = F(t[k + 1] - score) - F(t[k] - score), and F' = F (1 - F).
    bounds = np.concatenate([[-np.inf], model.thresholds, [np.inf]])
    lower, upper = expit(bounds[y] - scores), expit(bounds[y + 1] - scores)
    lower_terms, upper_terms = (cdf * (1 - cdf) / (upper - lower) for cdf in (lower, upper))
    gradient = np.bincount(y, lower_terms, len(bounds)) - np.bincount(
        y + 1, upper_terms, len(bounds)
    )
    return gradient[1:-1], (upper_terms - lower_terms) @ X
