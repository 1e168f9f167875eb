"""scikit-learn estimators."""

from jaxlr.host.errors import require_extra

with require_extra("sklearn"):
    from jaxlr.estimators.cross_validated import LogisticRegressionCV
    from jaxlr.estimators.logistic import LogisticRegression

__all__ = ["LogisticRegression", "LogisticRegressionCV"]
