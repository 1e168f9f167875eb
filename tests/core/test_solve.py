import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxlr
from jaxlr import Status
from tests import analytic_reference, extended_precision_reference, ill_conditioned_problems
from tests.data import make_well_conditioned_data

pytestmark = pytest.mark.full_optimization

METHODS = {
    "auto": "auto",
    "newton": "newton",
    "lbfgs": "lbfgs",
    "sgd": optax.sgd(2.0),
    "adam": optax.adam(0.05),
}


@pytest.mark.default_stride(5)
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_every_method_reaches_the_optimum(x64, method):
    X, y = make_well_conditioned_data()
    rng = np.random.default_rng(1)
    options = {"l2": rng.random(4), "weights": rng.random(300), "offset": rng.random(300)}
    # optax's own code mixes dtypes.
    with jax.numpy_dtype_promotion("strict" if method in ("auto", "newton") else "standard"):
        solution = jaxlr.solve(X, y, method=method, max_steps=2000, **options)
    assert solution.converged
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.theta, analytic_reference.compute_optimum(X, y, **options), atol=1e-10)
    assert_allclose(solution.cost, jaxlr.cost(solution.theta, X, y, **options), rtol=1e-12)
    assert_allclose(np.append(solution.intercept, solution.coef), solution.theta, rtol=0)


def test_sgd_is_gradient_descent_on_the_cost(x64):
    X, y = make_well_conditioned_data()
    X, theta = 2 * X + 1, np.zeros(5)
    for _ in range(3):
        theta -= 0.1 * analytic_reference.compute_gradient(
            theta, analytic_reference.add_intercept_column(X), y, 1.0, np.ones(300)
        )
    solution = jaxlr.solve(X, y, l2=1.0, method=optax.sgd(0.1), max_steps=3)
    assert solution.status == Status.MAX_STEPS
    assert_allclose(solution.theta, theta, rtol=1e-12)


def test_theta_is_coef_without_intercept(x64):
    X, y = make_well_conditioned_data()
    solution = jaxlr.solve(X + 1, y, l2=2.0, intercept=False)
    assert_allclose(
        solution.theta,
        analytic_reference.compute_optimum(X + 1, y, 2.0, intercept=False),
        atol=1e-10,
    )
    assert solution.intercept == 0
    assert_allclose(jaxlr.cost(solution.theta, X + 1, y, l2=2.0, intercept=False), solution.cost)


@pytest.mark.extended
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_subsampled_newton_runs_under_jit_and_strict_promotion(x64, dtype):
    X, y = make_well_conditioned_data(row_count=70_001, column_count=9)
    with jax.numpy_dtype_promotion("strict"):
        solution = jax.jit(jaxlr.solve)(X.astype(dtype), y, l2=1.0)
    assert solution.converged
    assert solution.theta.dtype == solution.cost.dtype == dtype
    assert_allclose(
        solution.theta,
        analytic_reference.compute_optimum(X, y, 1.0),
        atol=2e-5 if dtype == np.float32 else 1e-6,
    )


def test_jaxpr_has_while_loop_and_no_callback():
    program = str(jax.make_jaxpr(jaxlr.solve)(*make_well_conditioned_data()))
    assert "while" in program
    assert "callback" not in program


SMALL_GENERATORS = [
    generator
    for generator in ill_conditioned_problems.GENERATORS
    if generator
    not in (
        ill_conditioned_problems.make_sorted_labels_case,
        ill_conditioned_problems.make_rare_level_case,
    )
]
EXPECTED_STATUSES = {
    "optimum": Status.CONVERGED,
    "separation": Status.DIVERGING,
    "aliased": Status.SINGULAR,
}


@pytest.mark.default_stride(5)
@pytest.mark.parametrize("generator", SMALL_GENERATORS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_ill_conditioned_problem_has_expected_status(generator, dtype):
    if dtype == np.float32 and generator == ill_conditioned_problems.make_large_mean_case:
        pytest.skip("float32 cannot hold this column")
    for seed in range(3):
        case = generator(seed)
        with jax.enable_x64(dtype == np.float64):
            solution = jaxlr.solve(
                case.X.astype(dtype),
                case.y,
                l2=case.l2,
                weights=case.sample_weight,
                offset=case.offset,
            )
        assert solution.status == EXPECTED_STATUSES[case.expected_outcome]
        assert solution.steps < 50
        if case.expected_outcome == "optimum":
            fitted = extended_precision_reference.compute_probabilities(
                case, float(solution.intercept), np.array(solution.coef)
            )
            error = np.abs(
                fitted - extended_precision_reference.compute_optimal_probabilities(case)
            )
            active_rows = slice(None) if case.sample_weight is None else case.sample_weight > 0
            assert error[active_rows].max() < (1e-6 if dtype == np.float64 else 1e-3)


def test_float32_with_zero_tol_converges_at_rounding_error():
    solution = jaxlr.solve(*make_well_conditioned_data(), tol=0.0)
    assert solution.converged
    assert solution.steps < 25
    assert_allclose(
        solution.theta, analytic_reference.compute_optimum(*make_well_conditioned_data()), atol=1e-6
    )


def test_weak_penalty_on_separated_data_converges(x64):
    case = ill_conditioned_problems.make_quasi_separation_case(0)
    assert jaxlr.solve(case.X * [1, 1, 1, 1e9], case.y, l2=1e-3).converged
    assert jaxlr.solve(case.X, case.y, l2=np.array([1, 1, 1, 0])).status == Status.DIVERGING


@pytest.mark.extended
def test_saturated_start_is_not_singular(x64):
    X, y = make_well_conditioned_data()
    for options in ({"offset": np.full(300, 800.0)}, {"init": np.full(5, 1e4)}):
        solution = jaxlr.solve(X, y, **options)
        assert solution.converged
        assert_allclose(solution.coef, analytic_reference.compute_optimum(X, y)[1:], atol=1e-9)


def test_nan_in_features_is_nonfinite():
    X, y = make_well_conditioned_data()
    X[7, 1] = np.nan
    assert jaxlr.solve(X, y).status == Status.NONFINITE


@pytest.mark.parametrize("name", ["weights", "l2"])
def test_negative_weight_or_penalty_is_nonfinite(name):
    options = {"weights": np.ones(300), "l2": np.ones(4)}
    options[name][1] = -0.5
    assert jaxlr.solve(*make_well_conditioned_data(), **options).status == Status.NONFINITE


def test_labels_outside_unit_interval_are_nonfinite():
    X, y = make_well_conditioned_data()
    assert jaxlr.solve(X, 0.9 * y - 0.05).status == Status.NONFINITE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": jnp.ones(3)}, r"weights must have shape \(300,\)"),
        ({"offset": jnp.ones((300, 1))}, r"offset must have shape \(300,\)"),
        ({"l2": jnp.ones(5)}, "l2 has shape"),
        ({"init": jnp.ones(4)}, r"init must have shape \(5,\)"),
        ({"family": "gamma"}, "family='gamma'"),
        ({"method": "bfgs"}, "method='bfgs'"),
    ],
)
def test_invalid_arguments_raise_at_trace_time(options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda X, y: jaxlr.solve(X, y, **options), *make_well_conditioned_data())


@pytest.mark.parametrize("argument", [{"tol": 5.0}, {"max_steps": -3}])
def test_invalid_stopping_criterion_raises(argument):
    with pytest.raises(ValueError, match=f"{next(iter(argument))} must be"):
        jaxlr.solve(np.eye(2), np.arange(2), **argument)
