"""Logistic regression by Newton's method in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxlr import plot
from jaxlr.api.fit import fit
from jaxlr.api.model import Model, load
from jaxlr.core.families.custom import Family
from jaxlr.core.solution import Solution, Status
from jaxlr.host.errors import (
    AliasingWarning,
    ConvergenceWarning,
    SeparationError,
    SeparationWarning,
)
lazy from jaxlr.api.batches import fit_batches
lazy from jaxlr.api.formula import fit_formula, fit_formula_path
lazy from jaxlr.api.many import fit_many
lazy from jaxlr.api.models import Models
lazy from jaxlr.api.path import Path
lazy from jaxlr.api.path_fitting import fit_path
lazy from jaxlr.core.laplace import LaplaceApproximation, solve_laplace
lazy from jaxlr.core.minimize import newton
lazy from jaxlr.core.polynomial_features import polynomial_features
lazy from jaxlr.core.solve import cost, solve
lazy from jaxlr.inference.result import Inference as Inference

if TYPE_CHECKING:
    from jaxlr.estimators import LogisticRegression as LogisticRegression
    from jaxlr.estimators import LogisticRegressionCV as LogisticRegressionCV

__all__ = [
    "AliasingWarning",
    "ConvergenceWarning",
    "Family",
    "LaplaceApproximation",
    "Model",
    "Models",
    "Path",
    "SeparationError",
    "SeparationWarning",
    "Solution",
    "Status",
    "cost",
    "fit",
    "fit_batches",
    "fit_formula",
    "fit_formula_path",
    "fit_many",
    "fit_path",
    "load",
    "newton",
    "plot",
    "polynomial_features",
    "solve",
    "solve_laplace",
]


def __getattr__(name: str) -> Any:
    """Import the estimators on first use.

    `help(jaxlr)` resolves every lazy import, so one here would make it fail without scikit-learn.
    """
    if name not in ("LogisticRegression", "LogisticRegressionCV"):
        raise AttributeError(f"module 'jaxlr' has no attribute {name!r}")
    return getattr(import_module("jaxlr.estimators"), name)
