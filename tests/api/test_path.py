import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logit

import jaxlr
from tests import r
from tests.analytic_reference import compute_kkt_residual
from tests.data import make_multiclass_data, make_well_conditioned_data
from tests.family_reference import GAMMA

X, y = make_well_conditioned_data()


def test_elastic_net_matches_glmnet():
    case, data, X = r.load("pima_glmnet")
    for fit in case["results"]["fits"]:
        alpha, l1_ratio = 200 * fit["lambda"], fit["alpha"]
        model = jaxlr.fit(X, data["type"], l1=alpha * l1_ratio, l2=alpha * (1 - l1_ratio))
        assert_allclose(model.theta, fit["coef"], atol=1e-6)
        assert np.count_nonzero(model.coef) == fit["n_nonzero"]
        assert_allclose(model.cost, fit["objective"], rtol=1e-9)


@given(
    st.integers(0, 10**6),
    st.sampled_from([make_well_conditioned_data, make_multiclass_data]),
    st.floats(-2, 2),
)
def test_penalty_for_each_column_gives_the_optimum(seed, make_data, exponent):
    rng = np.random.default_rng(seed)
    X, y = make_data(seed)
    X[:, 1] = X[:, 2] if seed % 3 == 0 else X[:, 1]  # Duplicate columns.
    l1, l2 = 10**exponent * np.array([0, 1, 1, rng.uniform(0, 3)]), seed % 2
    assert compute_kkt_residual(jaxlr.fit(X, y, l1=l1, l2=l2).theta, X, y, l2, l1) < 1e-8


@pytest.mark.default_stride(3)
@pytest.mark.parametrize(
    ("row_count", "column_count", "l1_ratio"), [(300, 4, 1), (20_000, 12, 0.5), (80, 900, 1)]
)
def test_every_point_of_a_path_is_the_optimum(row_count, column_count, l1_ratio):
    X, y = make_well_conditioned_data(2, row_count, column_count)
    X = X * np.geomspace(0.3, 3, column_count) + 2
    path = jaxlr.fit_path(X, y, alphas=15, l1_ratio=l1_ratio)
    assert_allclose(path.alphas[0] * l1_ratio, np.abs((y - y.mean()) @ X).max(), rtol=1e-7)
    assert path.coef.shape == (15, column_count)
    assert not path.coef[0].any()
    assert path.coef[1].any()
    for alpha, model in zip(path.alphas, path, strict=True):
        assert (
            compute_kkt_residual(model.theta, X, y, alpha * (1 - l1_ratio), alpha * l1_ratio) < 1e-6
        )


def test_screening_finds_a_suppressor_column():
    rng = np.random.default_rng(0)
    X, y = make_well_conditioned_data(3, 80, 900)
    noise = 3 * rng.standard_normal(80)
    noise -= np.polyval(np.polyfit(y, noise, 1), y)  # Uncorrelated with y.
    X[:, 0], X[:, 899] = noise + 4 * y, noise
    model = jaxlr.fit(X, y, l1=2)
    assert model.coef[899] < -0.1
    assert compute_kkt_residual(model.theta, X, y, l1=2) < 1e-7


def test_unsorted_alphas_with_zero_and_an_unpenalized_column_give_the_optima():
    alphas, factors = [3, 0, 1e4, 3, 0.1], np.array([0, 1, 2, 1])
    path = jaxlr.fit_path(X, y, alphas=alphas, penalty_factors=factors)
    assert_array_equal(path.alphas, alphas)
    assert np.flatnonzero(path.coef[2]).tolist() == [0]
    for alpha, model in zip(alphas, path, strict=True):
        assert compute_kkt_residual(model.theta, X, y, l1=alpha * factors) < 1e-8


@pytest.mark.extended
def test_ordinal_path_starts_at_the_marginal_thresholds():
    codes = np.digitize(X[:, 0] + 2 * y + np.sin(np.arange(300)), [0, 1])
    path = jaxlr.fit_path(X, codes, family="ordinal", alphas=3)
    assert path.thresholds.shape == (3, 2)
    assert_allclose(path.thresholds[0], logit(np.bincount(codes).cumsum()[:2] / 300), atol=1e-6)
    assert path.coef.any(axis=1).tolist() == [False, True, True]


def test_fit_many_with_l1_matches_fit():
    outcomes = np.stack([y, y[::-1]])
    models = jaxlr.fit_many(X, outcomes, l1=8)
    for outcome, coef in zip(outcomes, models.coef, strict=True):
        assert_allclose(coef, jaxlr.fit(X, outcome, l1=8).coef, atol=1e-8)
    with pytest.raises(ValueError, match="Penalized"):
        _ = models.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"alphas": 0},
        {"alphas": [1, -1]},
        {"alphas": 0.5},
        {"l1_ratio": 2},
        {"min_ratio": 1},
        {"min_ratio": 0.1, "alphas": [1]},
        {"penalty_factors": [1, 1]},
        {"penalty_factors": 0},
        {"method": "lbfgs"},
    ],
    ids=str,
)
def test_invalid_option_is_named_in_the_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jaxlr.fit_path(X, y, **options)


def test_plot_has_a_line_for_each_coefficient():
    path = jaxlr.fit_path(X, y, alphas=6)
    ax = jaxlr.plot.path(path, ax=Figure().subplots())
    names = [int(text.get_text()) for text in ax.get_legend().get_texts()]
    assert_array_equal([line.get_ydata() for line in ax.lines], path.coef[::-1, names].T)


def test_y_outside_the_domain_of_a_custom_loss_is_named():
    X, y = make_well_conditioned_data()
    with pytest.raises(ValueError, match=f"not finite in row {np.argmin(y)}, where y is 0"):
        jaxlr.fit_path(X, y, family=GAMMA)  # Its loss has the term log(y).


def test_path_starts_from_init_where_the_loss_is_not_finite_at_zero():
    X = make_well_conditioned_data()[0]
    y = np.random.default_rng(0).poisson(20 + X[:, 0])
    family = jaxlr.Family(loss=lambda z, y: z - y * jnp.log(z), mean=lambda z: z)
    path = jaxlr.fit_path(X, y, family=family, alphas=3, init=[1, 0, 0, 0, 0])
    assert path.converged.all()
    assert_allclose(path.alphas[0], np.abs(X.T @ (1 - y / y.mean())).max(), rtol=1e-6)
