"""Fits with glum on request. glum has no Python 3.15 build, so it has its own interpreter.

Standard input is pickles: (X, y, weights, l2), and then (tol, max_iter) for each fit.
"""

import pickle
import sys
import warnings

import glum
import numpy as np


def serve_fits() -> None:
    warnings.simplefilter("ignore")  # The probes stop before convergence.
    requests, responses = sys.stdin.buffer, sys.stdout.buffer
    X, y, weights, l2 = pickle.load(requests)
    alpha = l2 / (len(y) if weights is None else weights.sum())
    while requests.peek(1):
        tol, max_iter = pickle.load(requests)
        model = glum.GeneralizedLinearRegressor(
            family="binomial", alpha=alpha, l1_ratio=0, gradient_tol=tol, max_iter=max_iter
        ).fit(X, y, weights)
        pickle.dump((np.append(model.intercept_, model.coef_), model.n_iter_), responses)
        responses.flush()


if __name__ == "__main__":
    serve_fits()
