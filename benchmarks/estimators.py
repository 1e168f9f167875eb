"""The estimators, prediction and serialization, against scikit-learn's."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import jaxlr
from benchmarks.measurement import (
    COMPARISON_COLUMNS,
    MAX_COST_GAP,
    PeerTiming,
    TableRow,
    Timing,
    format_comparison,
    time_call,
    time_fastest_call,
    time_first_and_warm_calls,
)
from benchmarks.workloads import make_dense_data, make_multiclass_data


def _time_cross_validation() -> tuple[Timing, PeerTiming]:
    X, y = make_dense_data(10**5, 100, 0.9)
    estimator = jaxlr.LogisticRegressionCV()
    timing = time_first_and_warm_calls(partial(estimator.fit, X, y))

    from sklearn.linear_model import LogisticRegressionCV

    warnings.simplefilter("ignore")
    options = {"scoring": "neg_log_loss", "use_legacy_attributes": False, "max_iter": 1000}
    fastest = PeerTiming(np.inf, "none")
    for solver in ("newton-cholesky", "lbfgs"):
        for tol in 10.0 ** -np.arange(4, 11):
            peer = LogisticRegressionCV(Cs=estimator.Cs_, solver=solver, tol=tol, **options)
            seconds = time_call(partial(peer.fit, X, y))
            # In the error of the coefficients, a cost gap is quadratic and a test score is linear.
            if np.abs(peer.scores_ / estimator.scores_ - 1).max() <= 100 * MAX_COST_GAP:
                fastest = min(fastest, PeerTiming(seconds, f"{solver}, tol {tol:.0e}"))
            if seconds >= fastest.seconds:
                break
    return timing, fastest


def _time_leave_one_out() -> tuple[Timing, PeerTiming]:
    X, y = make_dense_data(10**5, 100, 0.9)
    timing = time_first_and_warm_calls(partial(jaxlr.LogisticRegressionCV(cv="loo").fit, X, y))
    fit_seconds = time_fastest_call(partial(jaxlr.fit, X, y, l2=1))
    return timing, PeerTiming(10 * fit_seconds, "ten calls of jaxlr.fit")


def _time_estimator_overhead() -> tuple[Timing, PeerTiming]:
    X, y = make_dense_data(1000, 10, 0.9)
    timing = time_first_and_warm_calls(partial(jaxlr.LogisticRegression().fit, X, y))
    return timing, PeerTiming(time_fastest_call(partial(jaxlr.fit, X, y, l2=1)), "jaxlr.fit")


def _time_prediction(row_count: int, class_count: int) -> tuple[Timing, PeerTiming]:
    from sklearn.linear_model import LogisticRegression

    X, y = make_multiclass_data(max(row_count, 1000), 20, class_count)
    predict, predict_with_peer = (
        partial(estimator.fit(X[:1000], y[:1000]).predict_proba, X[:row_count])
        for estimator in (jaxlr.LogisticRegression(), LogisticRegression())
    )
    timing = time_first_and_warm_calls(predict)
    return timing, PeerTiming(time_fastest_call(predict_with_peer), "scikit-learn")


def _time_serialization() -> tuple[Timing, PeerTiming]:
    import joblib
    from sklearn.linear_model import LogisticRegression

    X, y = make_dense_data(1000, 100, 0.5)
    model, peer = jaxlr.fit(X, y, l2=1), LogisticRegression().fit(X, y)
    with TemporaryDirectory() as directory:
        path = Path(directory, "model")

        def save_and_load() -> None:
            model.save(path)
            jaxlr.load(path)

        timing = time_first_and_warm_calls(save_and_load)
        peer_seconds = time_fastest_call(lambda: joblib.load(*joblib.dump(peer, path)))
    return timing, PeerTiming(peer_seconds, "joblib")


WORKLOADS: dict[str, Callable[[], tuple[Timing, PeerTiming]]] = {
    "CV, 5 folds x 10 penalties, dense(1e5, 100, 0.9)": _time_cross_validation,
    'the same with cv="loo"': _time_leave_one_out,
    "LogisticRegression.fit, dense(1e3, 10, 0.9)": _time_estimator_overhead,
    "save and load": _time_serialization,
    "predict_proba, 1 row": partial(_time_prediction, 1, 2),
    "predict_proba, 1e6 rows": partial(_time_prediction, 10**6, 2),
    "predict_proba, 1e6 rows, 5 classes": partial(_time_prediction, 10**6, 5),
}
COLUMNS = COMPARISON_COLUMNS


def measure_workload(name: str) -> TableRow:
    return format_comparison(name, *WORKLOADS[name]())
