import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxlr
from jaxlr import Status
from jaxlr.api import many
from tests import analytic_reference
from tests.data import draw_labels, make_well_conditioned_data

FIT_COUNT, ROW_COUNT = 11, 200
rng = np.random.default_rng(0)
STACKED = {
    "X": 5 + rng.standard_normal((FIT_COUNT, ROW_COUNT, 3)),
    "y": draw_labels(rng, np.zeros((FIT_COUNT, ROW_COUNT))),
    "weights": rng.poisson(1, (FIT_COUNT, ROW_COUNT)),
    "offset": rng.standard_normal((FIT_COUNT, ROW_COUNT)),
}


def assert_matches_reference(models, i, X, y, weights=None, offset=0.0):
    weights = np.ones(len(y)) if weights is None else weights
    theta = analytic_reference.compute_optimum(X, y, weights=weights, offset=offset)
    A = analytic_reference.add_intercept_column(X)
    z = A @ theta + offset
    stderr = np.sqrt(np.diag(np.linalg.inv((A.T * weights / (2 + 2 * np.cosh(z))) @ A)))
    assert_allclose([models.intercept[i], *models.coef[i]], theta, atol=1e-6)
    assert_allclose(models.stderr[i], stderr, rtol=1e-6)
    assert_allclose(
        models.pvalues[i], 2 * stats.norm.sf(np.abs(theta) / stderr), rtol=1e-4, atol=1e-12
    )


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(many, "_CPU_CHUNK_ELEMENT_COUNT", 5000)


@pytest.mark.default_stride(3)
@pytest.mark.parametrize(
    "stacked", [["X"], ["y"], ["weights"], ["offset"], list(STACKED)], ids="+".join
)
def test_any_argument_may_be_stacked(stacked):
    models = jaxlr.fit_many(
        **{k: v if k in stacked else v[0] for k, v in STACKED.items()}, cov="model"
    )
    assert len(models) == FIT_COUNT
    for i in range(FIT_COUNT):
        assert_matches_reference(
            models, i, **{k: v[i if k in stacked else 0] for k, v in STACKED.items()}
        )


@pytest.mark.default_stride(3)
@pytest.mark.parametrize(
    ("rows", "method"), [(ROW_COUNT, "auto"), (ROW_COUNT, "lbfgs"), (30_000, "auto")]
)
def test_scan_matches_reference(rows, method):
    X, y = make_well_conditioned_data(0, rows, 3)
    dosages = np.random.default_rng(1).binomial(2, 0.3, (FIT_COUNT, rows)).astype(np.int8)
    models = jaxlr.fit_many(pd.DataFrame(X, columns=list("abc")), y, scan=dosages, method=method)
    assert models.feature_names == ["a", "b", "c", "scan"]
    for i in range(FIT_COUNT):
        assert_matches_reference(models, i, np.column_stack([X, dosages[i]]), y)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_failed_fits_are_marked_and_do_not_affect_others(monkeypatch, platform):
    monkeypatch.setenv("JAXLR_SOLVER_CONFIG", platform)
    X, y = STACKED["X"].copy(), STACKED["y"].copy()
    y[1], y[4], X[9, :, 2] = X[1, :, 0] > 5, 0, X[9, :, 0]
    models = jaxlr.fit_many(X, y)
    failed = {1: Status.DIVERGING, 4: Status.DIVERGING, 9: Status.SINGULAR}
    assert models.status.tolist() == [failed.get(i, Status.CONVERGED) for i in range(FIT_COUNT)]
    for values in (models.coef, models.intercept, models.stderr, models.pvalues):
        assert np.isnan(values[list(failed)]).all()
    for i in np.flatnonzero(models.converged):
        assert_matches_reference(models, i, X[i], y[i])


def test_rows_of_zero_weight_can_hold_any_value():
    X, y = STACKED["X"].copy(), STACKED["y"] + 1
    weights = np.arange(ROW_COUNT) < 100 + 9 * np.arange(FIT_COUNT)[:, None]
    X[~weights], y[~weights] = np.nan, 0
    models = jaxlr.fit_many(X, y, weights=weights)
    assert_array_equal(models.classes, [1, 2])
    for i, active_mask in enumerate(weights):
        assert_matches_reference(models, i, X[i, active_mask], y[i, active_mask] - 1)


def test_gaussian_has_the_statistics_of_least_squares():
    x, outcomes = STACKED["X"][0, :, 0], STACKED["offset"]
    models = jaxlr.fit_many(x[:, None], outcomes, family="gaussian")
    for i, outcome in enumerate(outcomes):
        line = stats.linregress(x, outcome)
        assert_allclose(models.stderr[i], [line.intercept_stderr, line.stderr])
        assert_allclose(models.pvalues[i, 1], line.pvalue)


def test_poisson_matches_statsmodels_and_reports_invalid_counts():
    X, counts = STACKED["X"][0], STACKED["weights"].copy()
    counts[4] = 0
    models = jaxlr.fit_many(X, counts, family="poisson")
    assert np.flatnonzero(~models.converged).tolist() == [4]
    expected = sm.GLM(counts[2], sm.add_constant(X), sm.families.Poisson()).fit(tol=1e-13)
    assert_allclose(models.coef[2], expected.params[1:], atol=1e-7)
    assert_allclose(models.pvalues[2], expected.pvalues, rtol=1e-5)
    counts[9, 7] = -2
    with pytest.raises(ValueError, match=r"negative in fit 9, row 7 \(-2\)"):
        jaxlr.fit_many(X, counts, family="poisson")


def test_explicit_column_of_ones_matches_the_intercept():
    X, y = STACKED["X"], STACKED["y"]
    explicit = np.concatenate([np.ones((FIT_COUNT, ROW_COUNT, 1)), X], axis=2)
    assert_allclose(
        jaxlr.fit_many(explicit, y, intercept=False).pvalues,
        jaxlr.fit_many(X, y).pvalues,
        rtol=1e-5,
    )


def test_penalized_fits_give_no_standard_errors(capsys):
    X, y = STACKED["X"], STACKED["y"]
    models = jaxlr.fit_many(X, y, l2=2, progress=True)
    assert f"{FIT_COUNT}/{FIT_COUNT}" in capsys.readouterr().err
    assert_allclose(
        models.coef[-1], analytic_reference.compute_optimum(X[-1], y[-1], 2)[1:], atol=1e-9
    )
    with pytest.raises(ValueError, match="l2=0"):
        _ = models.pvalues


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("X", np.nan, "X has a missing.*fit 9, row 7, column 0"),
        ("y", np.nan, "y has a missing.*fit 9, row 7"),
        ("offset", np.inf, "offset has an infinite.*fit 9, row 7"),
        ("weights", -1, "weights of fit 9 is negative at position 7"),
    ],
)
def test_invalid_values_are_located(name, value, message):
    arguments = {k: v.astype(float) for k, v in STACKED.items()}
    arguments["weights"] += 1
    arguments[name][9, 7] = value
    with pytest.raises(ValueError, match=message):
        jaxlr.fit_many(**arguments)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (STACKED["X"][0], STACKED["y"][0], "needs a leading axis"),
        (STACKED["X"], STACKED["y"][:3], "same number of fits"),
        (STACKED["X"][0], STACKED["y"].T, "fits go on the first axis"),
    ],
)
def test_invalid_shapes_raise(X, y, message):
    with pytest.raises(ValueError, match=message):
        jaxlr.fit_many(X, y)


def fit_stacked_weights(weights, **options):
    X, y, offset = (STACKED[name][0] for name in ("X", "y", "offset"))
    return jaxlr.fit_many(X, y, weights=weights, offset=offset, **options)


def compute_reference_stderr(X, y, weights, offset):
    """Return HC1 standard errors from the closed form."""
    design = analytic_reference.add_intercept_column(X)
    theta = analytic_reference.compute_optimum(X, y, weights=weights, offset=offset)
    mean = stats.logistic.cdf(design @ theta + offset)
    bread = np.linalg.inv((design.T * weights * mean * (1 - mean)) @ design)
    influence = (design * (weights * (y - mean))[:, None]) @ bread
    row_count = np.count_nonzero(weights)
    return np.linalg.norm(influence, axis=0) * np.sqrt(row_count / (row_count - len(theta)))


def test_integer_weights_require_cov_for_stderr():
    models = fit_stacked_weights(STACKED["weights"])
    assert models.converged.all()
    with pytest.raises(ValueError, match=r'cov="model" to fit_many.*counts=True'):
        _ = models.pvalues
    assert fit_stacked_weights(STACKED["weights"], counts=True).cov_type == "model"
    with pytest.raises(ValueError, match="whole numbers"):
        fit_stacked_weights(STACKED["weights"] / 3, counts=True)
    with pytest.raises(ValueError, match="cov must be"):
        fit_stacked_weights(STACKED["weights"], cov="cluster")


def test_sampling_weights_of_any_scale_give_hc1_stderr():
    scales = np.array([1e-315, 1e-308, 1e307, *np.geomspace(0.3, 700, FIT_COUNT - 3)])
    models = fit_stacked_weights(STACKED["weights"] * scales[:, None])
    X, y, offset = (STACKED[name][0] for name in ("X", "y", "offset"))
    for stderr, weights in zip(models.stderr, STACKED["weights"], strict=True):
        assert_allclose(stderr, compute_reference_stderr(X, y, weights, offset), rtol=1e-6)


def test_penalty_is_relative_to_subnormal_weights():
    models = fit_stacked_weights(STACKED["weights"] * 1e-310, l2=2e-310)
    X, y, offset = (STACKED[name][0] for name in ("X", "y", "offset"))
    expected = analytic_reference.compute_optimum(
        X, y, 2, weights=STACKED["weights"][3], offset=offset
    )
    assert_allclose(models.coef[3], expected[1:], atol=1e-6)


@pytest.mark.parametrize(("cov", "counts"), [("model", False), (None, True), ("hc1", True)])
def test_gaussian_weighted_stderr_matches_statsmodels(cov, counts):
    X, outcomes, weights = STACKED["X"][0], STACKED["offset"], STACKED["weights"][0]
    models = jaxlr.fit_many(X, outcomes, weights=weights, family="gaussian", cov=cov, counts=counts)
    rows = np.repeat(np.arange(ROW_COUNT), weights if counts else weights > 0)
    reference = sm.WLS(outcomes[2, rows], sm.add_constant(X[rows]), 1 if counts else weights[rows])
    expected = reference.fit(cov_type="HC1" if cov == "hc1" else "nonrobust", use_t=True)
    assert_allclose(models.stderr[2], expected.bse)
    assert_allclose(models.pvalues[2], expected.pvalues)


def test_scan_beside_aliased_shared_columns_matches_reference():
    X, y = make_well_conditioned_data(0, ROW_COUNT, 3)
    dosages = np.random.default_rng(1).binomial(2, 0.3, (FIT_COUNT, ROW_COUNT)).astype(np.int8)
    frame = pd.DataFrame(
        {"a": X[:, 0], "copy": 1 - X[:, 0], "b": X[:, 1], "scan": X[:, 2], "constant": 3.0}
    )
    with pytest.warns(jaxlr.AliasingWarning, match="'copy', 'constant'") as records:
        models = jaxlr.fit_many(frame, y, scan=dosages)
    assert records[0].filename == __file__
    assert models.feature_names == [*frame.columns, "scan_"]
    assert models.aliased == ["copy", "constant"]
    assert_array_equal(models.coef[:, [1, 4]], 0)
    assert np.isnan(models.pvalues[:, [2, 5]]).all()
    for pvalues, dosage in zip(models.pvalues, dosages, strict=True):
        expected = sm.Logit(y, sm.add_constant(np.column_stack([X, dosage]))).fit(disp=0).pvalues
        assert_allclose(pvalues[[0, 1, 3, 4, 6]], expected, rtol=1e-4)


def test_stacked_pandas_arguments_must_be_aligned():
    X, y = pd.DataFrame(STACKED["X"][0]), pd.DataFrame(STACKED["y"])
    with pytest.raises(ValueError, match="indexes of weights and y differ"):
        jaxlr.fit_many(X, y, weights=pd.DataFrame(STACKED["weights"])[::-1])
    with pytest.raises(ValueError, match=r"indexes of X and y\[1\] differ"):
        jaxlr.fit_many(X, [y.iloc[0], y.iloc[1][::-1]])


def test_list_of_categorical_outcomes_keeps_level_order():
    outcomes = [pd.Categorical.from_codes(y.astype(int), ["well", "ill"]) for y in STACKED["y"]]
    models = jaxlr.fit_many(STACKED["X"], outcomes)
    assert models.classes.tolist() == ["well", "ill"]
    assert_matches_reference(models, 0, STACKED["X"][0], STACKED["y"][0])


def test_pickle_with_no_cov_type_keeps_its_standard_errors():
    """Commit 5c7e0ef wrote it, from two fits of these data."""
    models = pickle.loads(Path(__file__).with_name("models_without_cov_type.pickle").read_bytes())
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4))
    y = (rng.logistic(size=300) < X[:, 0]).astype(float)
    assert (models.cov_type, models.aliased) == ("model", [])
    assert_matches_reference(models, 1, X, y)
