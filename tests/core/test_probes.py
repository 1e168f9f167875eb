"""Multinomial fits inside JAX programs: class indices, masks, absent classes and prediction."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax

import jaxlr
from jaxlr import Status
from tests.penalized_reference import Regression, compute_optimal_means

X = np.random.default_rng(0).normal(size=(64, 5)).astype(np.float32)
LABELS = np.arange(64) % 4
ZERO_OFFSET = np.zeros((64, 4), np.float32)


def solve_probe(X, y, offset=ZERO_OFFSET, l2=1.0):
    return jaxlr.solve(X, y, family="multinomial", class_count=4, l2=l2, offset=offset)


def compute_expected_probabilities(labels, offset=None):
    problem = Regression("multinomial", X.astype(float), labels, l2=1.0, offset=offset)
    return compute_optimal_means(problem).astype(float)


@pytest.mark.extended
@pytest.mark.parametrize("mask_value", [-1e5, -1e9, -np.inf])
@pytest.mark.parametrize("masked_fraction", [0.3, 0.8])
def test_large_negative_offset_masks_classes(mask_value, masked_fraction):
    is_masked = np.random.default_rng(1).random((64, 4)) < masked_fraction
    is_masked[np.arange(64), LABELS] = False
    offset = np.where(is_masked, mask_value, 0).astype(np.float32)
    expected = compute_expected_probabilities(LABELS, np.where(is_masked, -1e4, 0))
    solution = solve_probe(X, LABELS, offset)
    assert solution.converged
    assert_allclose(solution.predict_proba(X, offset=offset), expected, atol=1e-4)
    model = jaxlr.fit(X, LABELS, l2=1, offset=offset)
    assert_allclose(model.predict_proba(X, offset=offset), expected, atol=1e-6)


@pytest.mark.default_stride(4)
@pytest.mark.parametrize("mask_value", [-1e9, -np.inf])
@pytest.mark.parametrize("groups", [[0, 0, 1, 1], [0, 1, 1, 0], [0, 1, 1, 1]])
def test_masks_split_the_classes_into_independent_fits(mask_value, groups):
    groups = np.array(groups)
    offset = np.where(groups != groups[LABELS, None], mask_value, 0).astype(np.float32)
    expected = np.eye(4)[LABELS]
    for classes in (np.flatnonzero(groups == group) for group in (0, 1)):
        rows = np.flatnonzero(np.isin(LABELS, classes))
        if len(classes) > 1:
            labels = np.searchsorted(classes, LABELS[rows])
            problem = Regression("multinomial", X[rows].astype(float), labels, l2=1.0)
            expected[np.ix_(rows, classes)] = compute_optimal_means(problem)
    solution, model = solve_probe(X, LABELS, offset), jaxlr.fit(X, LABELS, l2=1, offset=offset)
    assert solution.converged
    assert_allclose(solution.predict_proba(X, offset=offset), expected, atol=1e-4)
    assert_allclose(model.to_solution().predict_proba(X, offset=offset), expected, atol=2e-6)


def test_coefficient_unidentified_under_mask_warns_singular():
    is_masked = (LABELS != 0) & (np.arange(64) < 30)
    offset = np.where(is_masked[:, None] & (np.arange(4) == 0), -1e9, 0)
    features = np.where((np.arange(5) == 0) & ~is_masked[:, None], 0, X).astype(np.float32)
    with pytest.warns(jaxlr.ConvergenceWarning, match="SINGULAR.*masks a class"):
        jaxlr.fit(features, LABELS, offset=offset)


@pytest.mark.extended
def test_padding_rows_with_invalid_labels_leave_gradients_finite():
    is_padding = np.arange(64) >= 60

    @jax.jit
    @jax.grad
    def compute_gradient(l2, labels, offset):
        options = {"family": "multinomial", "class_count": 4, "weights": ~is_padding}
        return jnp.sum(jaxlr.solve(X, labels, l2=l2, offset=offset, **options).coef ** 2)

    offset = np.where(is_padding[:, None], -np.inf, ZERO_OFFSET)
    gradient = compute_gradient(1.0, np.where(is_padding, -1, LABELS), offset)
    expected = compute_gradient(1.0, LABELS, ZERO_OFFSET)
    assert_allclose(gradient, expected, rtol=1e-6, equal_nan=False)


@pytest.mark.extended
def test_absent_classes_converge_under_conjugate_gradients():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        features, labels = rng.normal(size=(300, 70)), rng.integers(seed % 6 + 1, 40, size=300)
        assert jaxlr.solve(features, labels, family="multinomial", class_count=40, l2=1).converged


def test_masked_observed_class_is_nonfinite_or_raises():
    offset = ZERO_OFFSET.copy()
    offset[5, LABELS[5]] = -np.inf
    assert solve_probe(X, LABELS, offset).status == Status.NONFINITE
    with pytest.raises(ValueError, match="-inf for the class that y has in row 5"):
        jaxlr.fit(X, LABELS, offset=offset)


@given(st.lists(st.floats(-300, 300), min_size=4, max_size=4))
def test_intercepts_absorb_a_constant_offset_for_each_class(class_offsets):
    offset = np.tile(class_offsets, (64, 1))
    model = jaxlr.fit(X, LABELS, l2=1, offset=offset)
    expected = compute_expected_probabilities(LABELS)
    assert_allclose(model.predict_proba(X, offset=offset), expected, atol=1e-6)


@jax.jit
@jax.grad
def compute_squared_coef_gradient(X, labels):
    return jnp.sum(solve_probe(X, labels).coef ** 2)


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("present_classes", [[0, 1, 2], [1, 2, 3], [0, 3], [1, 2]])
def test_absent_class_leaves_optimum_of_present_classes_unchanged(present_classes):
    indices = np.arange(64) % len(present_classes)
    labels, expected = np.array(present_classes)[indices], np.zeros((64, 4))
    expected[:, present_classes] = compute_expected_probabilities(indices)
    solution = solve_probe(X, labels)
    assert solution.converged
    assert np.isfinite(solution.theta).all()
    assert_allclose(solution.predict_proba(X, offset=0), expected, atol=1e-5)

    def compute_squared_coef(shift):
        model = jaxlr.fit(X + shift * direction, labels, family="multinomial", l2=1, tol=1e-10)
        return np.sum(model.coef**2)

    direction = np.random.default_rng(2).normal(size=X.shape)
    central_difference = (compute_squared_coef(1e-4) - compute_squared_coef(-1e-4)) / 2e-4
    gradient = compute_squared_coef_gradient(X, labels)
    assert_allclose(np.sum(gradient * direction), central_difference, rtol=1e-3)


def test_minibatch_of_one_class_has_zero_coef_and_gradient():
    labels = np.full(64, 2)
    assert_allclose(solve_probe(X, labels).predict_proba(X, offset=0)[:, 2], 1, atol=1e-6)
    assert_allclose(compute_squared_coef_gradient(X, labels), 0, atol=1e-12)


def test_bfloat16_features_and_soft_labels_are_fitted_in_float32():
    targets = optax.smooth_labels(jax.nn.one_hot(LABELS, 4, dtype=jnp.bfloat16), 0.1)
    features = jnp.asarray(X, jnp.bfloat16)
    solution = solve_probe(features, targets)
    proportions = np.asarray(targets, float) / np.asarray(targets, float).sum(axis=1, keepdims=True)
    expected = jaxlr.fit(np.asarray(features, float), proportions, family="multinomial", l2=1)
    assert solution.converged
    assert solution.theta.dtype == jnp.float32
    assert_allclose(solution.theta, expected.theta, atol=1e-4)


@pytest.mark.parametrize("label", [-1, 4, 0.5])
def test_class_index_out_of_range_is_nonfinite(label):
    labels = np.where(np.arange(64) == 9, label, LABELS)
    assert solve_probe(X, labels).status == Status.NONFINITE
    assert np.isnan(jaxlr.cost(np.zeros((4, 6)), X, labels, family="multinomial"))


def test_cost_is_nan_for_binomial_labels_outside_the_unit_interval():
    assert np.isnan(jaxlr.cost(np.array([0.0, 1.0]), [[-2.0], [2.0]], np.array([-1, 1])))


def test_class_count_inconsistent_with_family_or_y_raises():
    with pytest.raises(ValueError, match='class_count=4 requires family="multinomial"'):
        jaxlr.solve(X, LABELS % 2, class_count=4)
    with pytest.raises(ValueError, match=r"shape \(64, 3\) and class_count=4"):
        solve_probe(X, np.eye(3)[LABELS % 3])


@pytest.mark.parametrize("class_count", [2, 4])
def test_model_as_solution_predicts_under_jit(class_count):
    model = jaxlr.fit(X, LABELS % class_count, l2=1)
    scores = X @ model.coef.T + model.intercept
    expected = softmax(scores if class_count > 2 else np.column_stack([0 * scores, scores]), axis=1)
    predict = jax.jit(lambda solution, X: solution.predict_proba(X))
    assert_allclose(predict(model.to_solution(), X), expected, atol=1e-6)


def test_to_solution_raises_if_too_ill_conditioned_for_float32():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jaxlr.fit(X.astype(float) + 2e6, LABELS % 2, l2=1).to_solution()


def test_prediction_raises_for_missing_offset_vector_or_batched_solution():
    solution = solve_probe(X, LABELS)
    with pytest.raises(ValueError, match="offset=None"):
        solution.predict_proba(X)
    with pytest.raises(ValueError, match=r"shape \(rows, 5\)"):
        solution.predict_proba(X[0], offset=0)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        jax.tree.map(lambda leaf: leaf[None], solution).predict_proba(X, offset=0)


def test_debugging_settings_leave_fit_unchanged():
    features, labels = jnp.asarray(X), jnp.asarray(LABELS % 2)
    expected = jaxlr.fit(X, LABELS % 2)
    with (
        jax.debug_nans(True),
        jax.disable_jit(),
        jax.transfer_guard("disallow"),
        jax.numpy_dtype_promotion("strict"),
    ):
        model = jaxlr.fit(features, labels)
        probabilities, stderr = model.predict_proba(features), model.inference().stderr
    assert_allclose(probabilities, expected.predict_proba(X), atol=1e-9)
    assert_allclose(stderr, expected.inference().stderr, rtol=1e-9)
