"""The estimators' coefficients and predictions, and scikit-learn's estimator checks."""

import pickle
import warnings
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn import datasets
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxlr
from jaxlr import LogisticRegression, LogisticRegressionCV
from jaxlr.host.datasets import in_memory
from tests import analytic_reference
from tests.data import make_multiclass_data, make_well_conditioned_data
from tests.estimators.helpers import fit_reference

X, y = make_well_conditioned_data()


@pytest.fixture
def unit_weights_on_device(monkeypatch):
    """Run unweighted fits with the compiled programs of weighted ones, at the same optimum."""
    build_device_dataset = in_memory.build_device_dataset

    def build_weighted_dataset(matrix, row_values):
        if row_values.weights is None:
            row_values = row_values._replace(weights=np.ones(matrix.row_count))
        return build_device_dataset(matrix, row_values)

    monkeypatch.setattr(in_memory, "build_device_dataset", build_weighted_dataset)


# The checks choose their own shapes. Cross-validation always has weights, so with the fixture the
# two estimators compile one program for each shape.
@pytest.mark.usefixtures("unit_weights_on_device")
@parametrize_with_checks([LogisticRegression(), LogisticRegressionCV()])
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("name", ["breast_cancer", "wine", "digits"])
def test_unscaled_data_match_scikit_learn(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    actual, expected = LogisticRegression().fit(X, y), fit_reference("LogisticRegression", X, y)
    assert_allclose(actual.coef_, expected.coef_, atol=1e-6)
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-6)
    assert_allclose(actual.predict_log_proba(X), expected.predict_log_proba(X), atol=1e-4)
    assert actual.intercept_.shape == expected.intercept_.shape


@pytest.mark.parametrize("make_data", [make_well_conditioned_data, make_multiclass_data])
@pytest.mark.parametrize(
    "options",
    [
        {"C": 0.01},
        {"C": np.inf},
        {"class_weight": "balanced"},
        {"class_weight": {0: 3}},
        {"fit_intercept": False},
    ],
    ids=str,
)
def test_option_gives_the_probabilities_of_scikit_learn(make_data, options):
    (X, y), weights = make_data(), np.arange(300) % 4
    actual = LogisticRegression(**options).fit(X, y, weights)
    expected = fit_reference("LogisticRegression", X, y, weights, **options)
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-8)


@pytest.mark.parametrize(
    ("options", "l2", "l1"),
    [
        ({"alpha": 20, "l1_ratio": 0.25}, 15, 5),
        ({"C": 0.1, "penalty": "l1"}, 0, 10),
        ({"penalty": None}, 0, 0),
    ],
)
def test_each_penalty_spelling_satisfies_the_kkt_conditions(options, l2, l1):
    model = LogisticRegression(**options).fit(X, y, np.ones(300))
    assert (
        analytic_reference.compute_kkt_residual(
            np.append(model.intercept_, model.coef_), X, y, l2, l1
        )
        < 1e-9
    )


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(2, C=2),
        LogisticRegression(C=2, penalty=None),
        LogisticRegression(penalty="l2", l1_ratio=0.5),
        LogisticRegressionCV(alphas=3, Cs=3),
    ],
    ids=str,
)
def test_contradictory_penalty_parameters_raise(estimator):
    with pytest.raises(ValueError, match=r"both set|contradicts"):
        estimator.fit(X, y)


def test_separated_data_give_the_limiting_probabilities():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(d=(np.arange(300) < 9) & (y == 1))
    with pytest.warns(jaxlr.SeparationWarning, match="column 'd'"):
        model = LogisticRegression(0).fit(frame, y)
    is_separated, p = frame["d"].to_numpy(), model.predict_proba(frame)[:, 1]
    assert_allclose(p[is_separated], 1, atol=1e-8)
    other_X = X[~is_separated, :3]
    theta = analytic_reference.compute_optimum(other_X, y[~is_separated])
    assert_allclose(p[~is_separated], expit(theta[0] + other_X @ theta[1:]), atol=1e-7)


def test_max_iter_warns_at_the_caller_and_warm_start_resumes():
    model = LogisticRegression(warm_start=True, max_iter=1)
    with pytest.warns(ConvergenceWarning) as caught:
        model.fit(X, y)
    assert caught[0].filename == __file__
    assert model.set_params(max_iter=100).fit(X, y).fit(X, y).n_iter_[0] == 1


def test_class_of_zero_weight_is_kept_with_probability_zero():
    X, y = make_multiclass_data()
    model = LogisticRegression(class_weight={1: 0}).fit(X, y)
    assert model.classes_.tolist() == [0, 1, 2]
    # Two multinomial classes split each binomial coefficient, which halves the penalty.
    expected = fit_reference("LogisticRegression", X[y != 1], y[y != 1], C=2).predict_proba(X)
    assert_allclose(model.predict_proba(X), np.insert(expected, 1, 0, axis=1), atol=1e-8)


@pytest.mark.extended
def test_meta_estimators_select_and_calibrate_the_estimator():
    X, y = make_well_conditioned_data(0, 540)  # The training folds are in the bucket of 300 rows.
    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    search = GridSearchCV(pipeline, {"logisticregression__C": [1e-6, 1]}, cv=3, n_jobs=2).fit(X, y)
    assert search.best_params_ == {"logisticregression__C": 1}
    calibrated = CalibratedClassifierCV(LogisticRegression(), cv=3).fit(X, y)
    assert np.abs(calibrated.predict_proba(X) - search.predict_proba(X)).max() < 0.15


def test_pickle_holds_no_training_rows():
    assert len(pickle.dumps(LogisticRegression().fit(X, y))) < 2000


@pytest.mark.parametrize(
    ("make_data", "options"),
    [
        (make_well_conditioned_data, {}),
        (make_multiclass_data, {}),
        (make_multiclass_data, {"class_weight": "balanced"}),
        (make_well_conditioned_data, {"refit": False, "scoring": "roc_auc"}),
    ],
)
def test_cv_attributes_match_scikit_learn(make_data, options):
    X, y = make_data()
    options = {
        "Cs": [0.001, 1.0, 0.05],
        "scoring": "neg_log_loss",
        "use_legacy_attributes": False,
    } | options
    actual = LogisticRegressionCV(**options).fit(X, y)
    expected = fit_reference("LogisticRegressionCV", X, y, l1_ratios=(0.0,), **options)
    assert actual.n_iter_.shape == expected.n_iter_.shape
    for name in ("scores_", "coefs_paths_", "coef_", "intercept_"):
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-7, strict=True)
    with warnings.catch_warnings(action="ignore"):
        assert_allclose(
            [actual.C_, actual.score(X, y)], [expected.C_, expected.score(X, y)], rtol=1e-7
        )


def test_all_folds_and_penalties_share_one_program(traces):
    LogisticRegressionCV().fit(X, y)
    assert len(traces) == 1


@pytest.mark.parametrize("cv", [3, "loo"])
def test_all_folds_and_the_refit_share_one_device_matrix(cv, monkeypatch):
    build_device_matrix = Mock(wraps=in_memory.build_device_matrix)
    monkeypatch.setattr(in_memory, "build_device_matrix", build_device_matrix)
    LogisticRegressionCV(alphas=3, cv=cv).fit(X, y)
    assert build_device_matrix.call_count == 1


def test_groups_are_routed_to_the_splitter():
    groups = np.arange(300) % 7
    with sklearn.config_context(enable_metadata_routing=True):
        routed = LogisticRegressionCV(cv=GroupKFold(3)).fit(X, y, groups=groups)
    listed = LogisticRegressionCV(cv=list(GroupKFold(3).split(X, y, groups))).fit(X, y)
    assert_array_equal(routed.scores_, listed.scores_)
    with pytest.raises(ValueError, match="routing"):
        routed.fit(X, y, groups=groups)


@pytest.mark.default_stride(3)
@pytest.mark.parametrize(
    ("make_data", "l1_ratio"),
    [
        (make_well_conditioned_data, 0.0),
        (make_well_conditioned_data, 1.0),
        (make_multiclass_data, 0.0),
    ],
)
def test_approximate_leave_one_out_is_close_to_exact_refits(make_data, l1_ratio):
    X, y = make_data()
    model = LogisticRegressionCV(alphas=[2.0], l1_ratios=[l1_ratio], cv="loo").fit(X, y)
    estimator = LogisticRegression(2.0, l1_ratio=l1_ratio)
    loo_probabilities = [
        estimator.fit(X, y, np.arange(300) != i).predict_proba(X[[i]])[0] for i in range(300)
    ]
    optimism = log_loss(y, loo_probabilities) + model.score(X, y)
    assert optimism > 0.01
    assert abs(model.scores_.item() + log_loss(y, loo_probabilities)) < 0.01 * optimism
