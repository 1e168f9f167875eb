"""Seeded, well-conditioned data sets, and an accessor for the parameters of a model."""

import numpy as np


def draw_labels(rng, z):
    """Draw Bernoulli labels: logistic noise is less than z with probability sigmoid(z)."""
    return (rng.logistic(size=z.shape) < z).astype(float)


def make_well_conditioned_data(seed=0, row_count=300, column_count=4):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, column_count))
    return X, draw_labels(rng, X @ rng.standard_normal(column_count) / np.sqrt(column_count) - 0.3)


def get_theta(model):
    return np.append(model.intercept, model.coef)


def make_multiclass_data(seed=0, row_count=300, column_count=4, class_count=3):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, column_count))
    scores = X @ rng.standard_normal((column_count, class_count)) / np.sqrt(column_count)
    return X, np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
