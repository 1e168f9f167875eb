"""scikit-learn's estimators as a reference."""

import warnings

from sklearn import linear_model


def fit_reference(name, X, y, sample_weight=None, **options):
    estimator = getattr(linear_model, name)(solver="newton-cholesky", tol=1e-12, **options)
    with warnings.catch_warnings(action="ignore"):  # Some of its parameters are deprecated.
        return estimator.fit(X, y, sample_weight)
