"""`fit` and `Model` for the binomial and gaussian families."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.linear_model import Ridge

import jaxlr
from tests import analytic_reference
from tests.data import get_theta, make_well_conditioned_data

seeds = st.integers(0, 2**32)
SHAPES = {"small": (300, 4), "medium": (3000, 40), "large": (60_000, 8)}
parametrize_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@pytest.mark.default_stride(3)
@parametrize_shape
@pytest.mark.parametrize("intercept", [True, False])
def test_proportions_with_weights_offset_and_l2_match_reference(shape, intercept):
    X, _ = make_well_conditioned_data(0, *shape)
    rng = np.random.default_rng(1)
    trials = rng.integers(1, 6, len(X))
    proportions = rng.binomial(trials, expit(X[:, 0])) / trials
    options = {"l2": 9 * rng.random(shape[1]), "weights": trials, "offset": rng.random(len(X))}
    model = jaxlr.fit(X + 1, proportions, intercept=intercept, **options)
    expected = analytic_reference.compute_optimum(
        X + 1, proportions, intercept=intercept, **options
    )
    assert model.converged
    assert model.coef.dtype == np.float64
    assert_allclose(get_theta(model), expected if intercept else [0, *expected], atol=1e-6)


@pytest.mark.default_stride(6)
@pytest.mark.parametrize(
    "method", ["newton", "lbfgs", optax.sgd(0.3)], ids=["newton", "lbfgs", "sgd"]
)
@pytest.mark.parametrize("shape", [SHAPES["small"], SHAPES["large"]])
def test_explicit_method_reaches_optimum_with_decreasing_cost(method, shape):
    X, y = make_well_conditioned_data(0, *shape)
    model = jaxlr.fit(X, y, l2=1, method=method, max_steps=5000)
    assert_allclose(get_theta(model), analytic_reference.compute_optimum(X, y, 1), atol=1e-9)
    assert model.cost_history[0] == pytest.approx(np.log(2))
    assert np.all(np.diff(model.cost_history) < 1e-14)
    assert model.steps > 128 or isinstance(method, str)  # Optax needs several step chunks.


@pytest.mark.default_stride(3)
@parametrize_shape
def test_cost_history_decreases_to_cost_at_fitted_theta(shape):
    X, y = make_well_conditioned_data(0, *shape)
    model = jaxlr.fit(X, y, l2=3)
    A = analytic_reference.add_intercept_column(X)
    expected = analytic_reference.compute_cost(get_theta(model), A, y, 3, np.ones(len(y)))
    assert model.cost == pytest.approx(expected, rel=1e-11)
    assert np.all(np.diff(model.cost_history) < 1e-14)


@parametrize_shape
def test_optimal_or_distant_init_converges_to_optimum(shape):
    X, y = make_well_conditioned_data(0, *shape)
    cold = jaxlr.fit(X, y)
    warm = jaxlr.fit(X, y, init=get_theta(cold))
    assert warm.steps <= 2
    assert warm.cost_history[0] == pytest.approx(cold.cost, rel=1e-11)
    distant_start = jaxlr.fit(X, y, init=np.full(shape[1] + 1, 30.0))
    assert_allclose(get_theta(distant_start), get_theta(cold), atol=1e-6)


@pytest.mark.default_stride(3)
@parametrize_shape
@pytest.mark.parametrize(
    ("l2", "scale", "shift"), [(0, 1, 0), (5, 1e-12, 0), (5, 1e9, 0), (0, 1, 1e6)]
)
def test_gaussian_fit_solves_normal_equations(shape, l2, scale, shift):
    X, _ = make_well_conditioned_data(0, *shape)
    y = scale * (X[:, 0] + np.random.default_rng(1).standard_normal(len(X)))
    A = analytic_reference.add_intercept_column(X)
    normal_matrix = A.T @ A + analytic_reference.make_l2_matrix(A, l2)
    expected = A @ np.linalg.solve(normal_matrix, A.T @ y)
    model = jaxlr.fit(X, y + shift, family="gaussian", l2=l2)
    assert model.steps <= 4
    assert_allclose(model.predict(X) - shift, expected, atol=1e-12 * scale + 1e-15 * shift, rtol=0)


@pytest.mark.parametrize("coef", [[1, 2, 3, 4], [0, 0, 0, 0]])
def test_noise_free_gaussian_response_recovers_coef(coef):
    X, _ = make_well_conditioned_data()
    assert_allclose(jaxlr.fit(X, X @ coef, family="gaussian").coef, coef, atol=1e-13)


def test_intercept_only_model_predicts_mean_response():
    _, y = make_well_conditioned_data()
    assert expit(jaxlr.fit(np.empty((300, 0)), y).intercept) == pytest.approx(y.mean())


@pytest.mark.extended
def test_column_count_above_hessian_limit_matches_reference():
    X, y = make_well_conditioned_data(0, 80, 30_000)
    model = jaxlr.fit(X, y, l2=2)
    # The optimum lies in the row space of X, where the problem has 80 columns.
    basis = np.linalg.qr(X.T)[0]
    projected = analytic_reference.compute_optimum(X @ basis, y, 2)
    assert_allclose(get_theta(model), [projected[0], *basis @ projected[1:]], atol=1e-7)
    ridge = jaxlr.fit(X, y, l2=2, family="gaussian")
    assert_allclose(ridge.coef, Ridge(alpha=2).fit(X, y).coef_, atol=1e-10)


def test_unpickled_model_predictions_match_reference():
    X, y = make_well_conditioned_data()
    model = pickle.loads(pickle.dumps(jaxlr.fit(X, y)))
    theta = analytic_reference.compute_optimum(X, y)
    z = theta[0] + X @ theta[1:]
    assert_allclose(model.decision_function(X, offset=y), z + y, atol=1e-10)
    assert_allclose(model.predict_proba(X), np.column_stack([expit(-z), expit(z)]))
    assert_array_equal(model.predict(X, threshold=0.7), expit(z) > 0.7)
    assert model.predict_proba(X[:0]).shape == (0, 2)
    saturated_z = model.decision_function(1000 * X)
    expected = np.column_stack([expit(-saturated_z), expit(saturated_z)])
    assert_allclose(model.predict_proba(1000 * X), expected, atol=1e-300)


@given(seeds)
def test_row_permutation_leaves_theta_unchanged(seed):
    X, y = make_well_conditioned_data(seed)
    order = np.random.default_rng(seed).permutation(300)
    assert_allclose(get_theta(jaxlr.fit(X[order], y[order])), get_theta(jaxlr.fit(X, y)), atol=1e-9)


@given(seeds, st.lists(st.integers(-100, 100), min_size=4, max_size=4), st.sampled_from([0, 2.0]))
def test_scaled_column_has_inversely_scaled_coefficient(seed, exponents, l2):
    X, y = make_well_conditioned_data(seed)
    scale = 10.0 ** np.array(exponents)
    scaled = jaxlr.fit(X * scale, y, l2=l2 * scale**2)
    assert_allclose(scaled.coef * scale, jaxlr.fit(X, y, l2=l2).coef, atol=1e-9)


@given(seeds)
def test_integer_weights_match_repeated_rows(seed):
    X, y = make_well_conditioned_data(seed)
    counts = np.random.default_rng(seed).integers(0, 4, 300)
    repeated = jaxlr.fit(X.repeat(counts, axis=0), y.repeat(counts), l2=3)
    weighted = jaxlr.fit(X, y, weights=counts, l2=3)
    assert_allclose(get_theta(weighted), get_theta(repeated), atol=1e-9)
    assert weighted.cost == pytest.approx(repeated.cost, rel=1e-12)


@given(seeds)
def test_swapped_labels_negate_theta(seed):
    X, y = make_well_conditioned_data(seed)
    swapped, original = jaxlr.fit(X, 1 - y, l2=1), jaxlr.fit(X, y, l2=1)
    assert_allclose(get_theta(swapped), -get_theta(original), atol=1e-9)


def test_concurrent_fits_match_serial_fits():
    problems = [
        make_well_conditioned_data(seed, *shape) for seed in range(4) for shape in SHAPES.values()
    ]
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda problem: jaxlr.fit(*problem), problems))
    for model, problem in zip(threaded, problems, strict=True):
        assert_allclose(get_theta(model), get_theta(jaxlr.fit(*problem)), atol=1e-10)
    assert not jax.config.jax_enable_x64


def test_fit_on_constants_inside_jit_uses_float64():
    X, y = make_well_conditioned_data()
    models = []
    jax.jit(lambda t: models.append(jaxlr.fit(X, y)) or t)(1.0)
    assert_allclose(get_theta(models[0]), analytic_reference.compute_optimum(X, y), atol=1e-12)


def test_progress_is_printed_only_if_enabled(capsys):
    jaxlr.fit(*make_well_conditioned_data())
    assert capsys.readouterr() == ("", "")
    model = jaxlr.fit(*make_well_conditioned_data(), progress=True)
    stderr = capsys.readouterr().err
    assert f"{model.steps} steps" in stderr
    assert f"{model.cost:.10g}" in stderr


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("heavy_group_count", [1, 2])
def test_light_group_beside_dominant_groups_is_accurate_or_reported(family, heavy_group_count):
    X, y = make_well_conditioned_data()
    groups = np.arange(len(y)) % 3
    X, is_light = np.c_[X[:, :2], groups == 1, groups == 2], groups == 0
    for ratio in 10.0 ** np.arange(6, 18):
        factors = np.where(~is_light & (groups <= heavy_group_count), ratio, 1)
        response, weights = (y * factors, None) if family == "poisson" else (y, factors)
        with warnings.catch_warnings(action="ignore", category=jaxlr.ConvergenceWarning):
            model = jaxlr.fit(X, response, family=family, weights=weights)
        means = model.predict(X) if family == "poisson" else model.predict_proba(X)[:, 1]
        # With a canonical link, the residuals of each group sum to 0 at the optimum.
        assert not model.converged or abs(np.mean((means - y)[is_light])) < 1e-6
        assert model.converged or (heavy_group_count == 2 and ratio > 1e8)
