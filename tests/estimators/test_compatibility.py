"""Scorers, rare classes, parameters, messages and callbacks, compared with scikit-learn's."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context, linear_model
from sklearn.callback import FitCallback, ScoringMonitor
from sklearn.ensemble import BaggingClassifier
from sklearn.metrics import f1_score, get_scorer, log_loss, make_scorer
from sklearn.model_selection import KFold, cross_val_score

import jaxlr
from jaxlr import LogisticRegression, LogisticRegressionCV
from tests.data import make_multiclass_data, make_well_conditioned_data
from tests.estimators.helpers import fit_reference

X, y = make_well_conditioned_data()
X_MULTICLASS, Y_MULTICLASS = make_multiclass_data()
OFFSET = np.linspace(-2, 1, 300)
BINARY_SCORERS = ["f1", "recall", "average_precision", "neg_brier_score", "roc_auc", "r2", None]
MULTICLASS_SCORERS = ["neg_brier_score", "neg_log_loss", "d2_brier_score", "f1_macro", "accuracy"]


def assert_cv_matches_reference(X, y, sample_weight=None, **options):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Undefined metrics.
        actual = LogisticRegressionCV(**options).fit(X, y, sample_weight)
    expected = fit_reference("LogisticRegressionCV", X, y, sample_weight, **options)
    assert_allclose(actual.scores_, expected.scores_, atol=1e-6)
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-6)


@given(
    st.sampled_from(BINARY_SCORERS),
    st.sampled_from([(1, 2), (-1, 1), ("yes", "no"), (False, True), (2.0, 7.0)]),
    st.sampled_from([None, np.arange(300) % 3]),
)
def test_binary_cv_scores_match_for_any_labels(scoring, labels, sample_weight):
    outcomes = np.array(labels)[y.astype(int)]
    assert_cv_matches_reference(X, outcomes, sample_weight, alphas=[100, 1], cv=2, scoring=scoring)


@pytest.mark.parametrize("scoring", [*MULTICLASS_SCORERS, "top_k_accuracy"])
def test_cv_scores_match_if_a_test_fold_lacks_a_class(scoring):
    labels = np.where(Y_MULTICLASS == 0, "a", "b").astype(object)
    labels[[5, 150]] = "rare"
    assert_cv_matches_reference(X_MULTICLASS, labels, alphas=[9, 1], cv=KFold(3), scoring=scoring)


@pytest.mark.parametrize("scoring", ["neg_brier_score", "average_precision"])
def test_cv_scores_match_if_a_training_fold_has_one_class(scoring):
    options = {"alphas": [1.0], "cv": KFold(3), "scoring": scoring}
    labels = np.arange(300) < 100
    assert_cv_matches_reference(X, labels, **options)
    averaged = LogisticRegressionCV(alphas=[1.0], cv=KFold(3), refit=False).fit(X, labels)
    assert np.isfinite(averaged.intercept_).all()


def test_routed_scorer_gets_labels_for_a_rare_class():
    labels = np.where(np.isin(np.arange(300), [5, 150]), 2, y)
    with config_context(enable_metadata_routing=True):
        scorer = get_scorer("neg_brier_score").set_score_request(sample_weight=True)
        assert_cv_matches_reference(
            X, labels, np.arange(300) % 3 + 1, alphas=[1.0], cv=KFold(3), scoring=scorer
        )


def test_explicit_pos_label_refers_to_the_original_labels():
    labels, scorer = np.where(y, "yes", "no"), make_scorer(f1_score, pos_label="no")
    model = LogisticRegressionCV(alphas=[1.0], cv=2, scoring=scorer).fit(X, labels)
    reference = linear_model.LogisticRegression(tol=1e-10)
    expected = cross_val_score(reference, X, labels, cv=2, scoring=scorer)
    assert_allclose(model.scores_.ravel(), expected)


@pytest.mark.parametrize(("grid_name", "name"), [("alphas", "alpha"), ("Cs", "C")])
def test_callable_scorer_receives_the_scored_model(grid_name, name):
    scored_models = []

    def record_model(estimator, X_test, y_test):
        scored_models.append(estimator)
        return -getattr(estimator, name)

    model = LogisticRegressionCV(cv=2, scoring=record_model, **{grid_name: [30.0, 0.2]})
    model.fit(X, y, offset=OFFSET)
    assert model.scores_[0, 0].tolist() == [-30.0, -0.2]
    assert_array_equal(scored_models[1].coef_, model.coefs_paths_[0, 0, 1, :, :-1])


@pytest.mark.parametrize("cv", [2, "loo"])
def test_default_score_equals_the_log_loss_scorer_with_an_offset(cv):
    actual, expected = (
        LogisticRegressionCV(alphas=[9, 1], cv=cv, scoring=scoring).fit(X, y, offset=OFFSET)
        for scoring in ("neg_log_loss", get_scorer("neg_log_loss"))
    )
    assert_allclose(actual.scores_, expected.scores_, rtol=1e-12)
    probabilities = actual.predict_proba(X, offset=OFFSET)
    assert_allclose(actual.score(X, y, offset=OFFSET), -log_loss(y, probabilities), rtol=1e-14)


def test_legacy_attributes_match_scikit_learn():
    options = {"alphas": [9, 3, 1], "cv": 2, "scoring": "accuracy", "use_legacy_attributes": True}
    actual = LogisticRegressionCV(**options).fit(X_MULTICLASS, Y_MULTICLASS)
    expected = fit_reference("LogisticRegressionCV", X_MULTICLASS, Y_MULTICLASS, **options)
    assert actual.n_iter_.shape == expected.n_iter_.shape
    assert_array_equal(actual.alpha_, expected.alpha_)
    for label in range(3):
        assert_allclose(actual.scores_[label], expected.scores_[label], strict=True)
        assert_allclose(actual.coefs_paths_[label], expected.coefs_paths_[label], atol=1e-7)


@pytest.mark.parametrize("rare_label", [0, 1])
def test_bagging_with_a_rare_class_matches_scikit_learn(rare_label):
    labels = np.where(np.arange(300) % 150 == 0, rare_label, 1 - rare_label)
    actual, expected = (
        BaggingClassifier(estimator, n_estimators=20, random_state=0).fit(X, labels)
        for estimator in (LogisticRegression(), linear_model.LogisticRegression(tol=1e-10))
    )
    assert any(np.isinf(member.intercept_[0]) for member in actual.estimators_)
    assert np.isfinite(actual.decision_function(X)).all()
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("make_data", [make_well_conditioned_data, make_multiclass_data])
def test_weight_in_one_class_matches_scikit_learn(make_data, fit_intercept):
    X, y = make_data()
    actual = LogisticRegression(fit_intercept=fit_intercept).fit(X, y, y == 1)
    expected = fit_reference("LogisticRegression", X, y, y == 1, fit_intercept=fit_intercept)
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [("LogisticRegression", {"alpha": 3.0}), ("LogisticRegressionCV", {"alphas": [1e3, 3.0]})],
)
def test_parameters_of_scikit_learn_are_accepted(name, options):
    expected = fit_reference(name, X, y, **options)
    actual = getattr(jaxlr, name)(**expected.get_params()).fit(X, y)
    assert_allclose(actual.coef_, expected.coef_, atol=1e-7)
    assert (actual.score(X, y), actual.solver_) == (expected.score(X, y), "newton")


@pytest.mark.parametrize("estimator_type", [LogisticRegression, LogisticRegressionCV])
def test_every_invalid_parameter_is_named(estimator_type):
    for name in estimator_type().get_params():
        for value in [object()] + [-1] * (name != "n_jobs"):
            with pytest.raises(ValueError, match=f"The '{name}' parameter of .* must be"):
                estimator_type(**{name: value}).fit(X, y)


def test_messages_name_the_estimators_parameters():
    with pytest.warns(jaxlr.ConvergenceWarning, match="max_iter"):
        LogisticRegression(max_iter=1).fit(X, y)
    with pytest.raises(ValueError, match="sample_weight"):
        LogisticRegression(0).fit(X, y).inference(X, y, np.full(300, 1.5), counts=True)
    with pytest.raises(ValueError, match="sample_weight are integers"):
        LogisticRegression(0).fit(X, y).inference(X, y, np.full(300, 2))
    with pytest.raises(ValueError, match=r"^Input X contains NaN\. .* row 7"):
        LogisticRegression().fit(np.where(np.arange(300)[:, None] == 7, np.nan, X), y)
    with pytest.raises(ValueError, match="class_weight"):
        LogisticRegression(class_weight={0: -1}).fit(X, y)
    with pytest.raises(jaxlr.SeparationError, match=r"Set alpha > 0 \(a finite C\), or drop"):
        LogisticRegression(0).fit(X, y).inference(X, X[:, 0] > 0)


def test_error_for_a_vector_shows_few_values():
    with pytest.raises(ValueError, match="Expected 2D array") as caught:
        LogisticRegression().fit(X[:, 0], y)
    assert len(re.findall(r"\d\.\d+", str(caught.value))) <= 6


@pytest.mark.parametrize("estimator", [LogisticRegression(), LogisticRegressionCV(alphas=1, cv=2)])
def test_masked_values_are_missing_values(estimator):
    arguments = {"X": X, "y": y, "sample_weight": np.ones(300)}
    for name, values in arguments.items():
        masked = np.ma.masked_array(values, copy=True)
        masked[7] = np.ma.masked
        with pytest.raises(ValueError, match="NaN"):
            estimator.fit(**arguments | {name: masked})
        with pytest.raises(ValueError, match="NaN"):
            estimator.fit(X, y).score(**arguments | {name: masked})


def test_prediction_requires_the_offset_of_the_fit():
    model = LogisticRegression().fit(X, y, offset=OFFSET)
    for predict in (model.predict, model.predict_proba, lambda X: model.score(X, y)):
        with pytest.raises(ValueError, match="fitted with an offset"):
            predict(X)
    assert_allclose(model.decision_function(X, offset=0), X @ model.coef_[0] + model.intercept_)
    assert model.fit(X, y).predict(X).shape == (300,)


class StepRecorder(FitCallback):
    def __init__(self, stop_task_id=None):
        self.stop_task_id, self.events = stop_task_id, []

    def on_fit_task_begin(self, estimator, context):
        self.events.append("begin")

    def on_fit_task_end(self, estimator, context):
        self.events.append("end")
        return context.parent is not None and context.task_id == self.stop_task_id

    def teardown(self, estimator, context):
        self.events.append("teardown")


def test_monitor_scores_each_step_and_leaves_the_result_unchanged():
    monitor = ScoringMonitor(scoring_train="neg_log_loss")
    model = LogisticRegression(0).set_callbacks(monitor).fit(X, y, offset=OFFSET)
    expected = jaxlr.fit(X, y, offset=OFFSET)
    _, *steps = monitor.get_logs().train_scores
    assert len(steps) == model.n_iter_[0]
    assert_allclose([-step["neg_log_loss"] for step in steps], expected.cost_history[1:])
    assert_allclose(model.coef_[0], expected.coef, rtol=1e-12)


def test_callback_stops_the_fit_without_a_warning():
    model = LogisticRegression().set_callbacks(recorder := StepRecorder(1)).fit(X, y)
    with pytest.warns(jaxlr.ConvergenceWarning):
        assert_array_equal(model.coef_, LogisticRegression(max_iter=2).fit(X, y).coef_)
    assert recorder.events == ["begin", *["begin", "end"] * 2, "end", "teardown"]


def test_cv_has_one_callback_task_for_each_fold():
    LogisticRegressionCV(alphas=2, cv=3).set_callbacks(recorder := StepRecorder()).fit(X, y)
    assert recorder.events == ["begin", *["begin", "end"] * 3, "end", "teardown"]


def test_no_private_module_of_scikit_learn_is_imported():
    for path in Path(jaxlr.__file__).parent.rglob("*.py"):
        assert not re.search(r"sklearn[\w.]*(\._| import .*\b_)", path.read_text()), path
