"""jit, vmap and derivatives of every order through a fit."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlr
from jaxlr import Status
from tests import analytic_reference, ill_conditioned_problems
from tests.data import make_well_conditioned_data

X, y = make_well_conditioned_data(0, 120, 3)
INPUT_NAMES = ("X", "y", "weights", "offset", "l2")


def make_inputs_and_directions(row_count, column_count):
    """Return every differentiable input of `solve`, and a perturbation direction for each."""
    rng = np.random.default_rng(1)
    X, y = make_well_conditioned_data(0, row_count, column_count)
    inputs = {
        "X": X + 2,
        "y": 0.1 + 0.8 * y,
        "weights": 1 + rng.random(row_count),
        "offset": rng.random(row_count) + 1,
        "l2": 1 + rng.random(column_count),
    }
    return inputs, {name: rng.standard_normal(value.shape) for name, value in inputs.items()}


def perturb_inputs(inputs, directions, t):
    """Add t[index] times its direction to each input, in the order of INPUT_NAMES."""
    return {
        name: inputs[name] + t[index] * directions[name] for index, name in enumerate(INPUT_NAMES)
    }


@partial(jax.jit, static_argnames=("method", "intercept"))
def differentiate_solution(inputs, directions, method, intercept):
    """Return the forward and reverse Jacobians and the Hessian of [*theta, cost] at t = 0.

    The three share one fit, so that the solver is compiled once.
    """

    def compute_outputs(t):
        perturbed = perturb_inputs(inputs, directions, t)
        solution = jaxlr.solve(**perturbed, method=method, intercept=intercept)
        outputs = jnp.append(solution.theta, solution.cost)
        return outputs, outputs

    def compute_reverse_jacobian(t):
        jacobian, outputs = jax.jacrev(compute_outputs, has_aux=True)(t)
        return (outputs, jacobian), jacobian

    t = jnp.zeros(len(INPUT_NAMES))
    (forward, hessian), reverse = jax.jacfwd(compute_reverse_jacobian, has_aux=True)(t)
    return forward, reverse, hessian


def differentiate_theta(X, y, name, direction, **options):
    """Return the forward and reverse derivatives of theta along `direction` in the input `name`.

    A 1000 x 4 X reuses the program of the test of every input.
    """
    defaults = {"weights": np.ones(len(y)), "offset": np.zeros(len(y)), "l2": np.zeros(X.shape[1])}
    inputs = {"X": X, "y": y} | defaults | options
    directions = jax.tree.map(np.zeros_like, inputs) | {name: direction}
    jacobians = differentiate_solution(inputs, directions, "auto", True)[:2]
    return [np.asarray(jacobian)[:-1, INPUT_NAMES.index(name)] for jacobian in jacobians]


def compute_reference_outputs(inputs, intercept):
    """Return [*theta, cost] at the optimum. The offset is a column with coefficient 1."""
    theta = analytic_reference.compute_optimum(**inputs, intercept=intercept)
    parameters = np.append(theta if intercept else np.append(0, theta), 1)
    A = np.column_stack([analytic_reference.add_intercept_column(inputs["X"]), inputs["offset"]])
    l2 = np.append(inputs["l2"], 0)
    cost = analytic_reference.compute_cost(parameters, A, inputs["y"], l2, inputs["weights"])
    return np.append(theta, cost)


def compute_finite_differences(function, step=2e-3):
    """Return the first and second derivatives of `function` at 0, by five-point stencils."""
    values = np.array([function(index * step) for index in range(-2, 3)])
    first = np.array([1, -8, 0, 8, -1]) @ values / (12 * step)
    second = np.array([-1, 16, -30, 16, -1]) @ values / (12 * step**2)
    return first, second


@pytest.mark.default_stride(5)
@pytest.mark.parametrize(
    ("shape", "method", "intercept"),
    [
        pytest.param((1000, 4), "auto", True, id="exact_newton"),
        pytest.param((120, 3), "newton", False, id="autodiff_hessian_no_intercept"),
        pytest.param((120, 3), "lbfgs", True, id="lbfgs"),
        pytest.param((30_000, 5), "auto", True, id="quasi_newton"),
    ],
)
def test_derivatives_in_every_input_match_finite_differences(x64, shape, method, intercept):
    inputs, directions = make_inputs_and_directions(*shape)
    derivatives = differentiate_solution(inputs, directions, method, intercept)
    forward, reverse, hessian = map(np.asarray, derivatives)
    for t in [*np.eye(5), np.ones(5)]:
        first, second = compute_finite_differences(
            lambda step, t=t: compute_reference_outputs(
                perturb_inputs(inputs, directions, step * t), intercept
            )
        )
        assert_allclose(forward @ t, first, rtol=1e-5, atol=1e-8)
        assert_allclose(reverse @ t, first, rtol=1e-5, atol=1e-8)
        assert_allclose(hessian @ t @ t, second, rtol=1e-4, atol=1e-7)


def fit_with_solve(l2):
    return jaxlr.solve(X, y, l2=l2).theta[1]


def fit_with_newton(l2):
    return jaxlr.newton(lambda theta, l2: jaxlr.cost(theta, X, y, l2=l2), jnp.zeros(4), l2).theta[1]


def fit_with_closure(l2):
    return jaxlr.newton(lambda theta: jaxlr.cost(theta, X, y, l2=l2), jnp.zeros(4)).theta[1]


def apply_jvp(function):
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def sum_output(function):
    return lambda x: function(x).sum()


# (order, transform): the transform maps a scalar function to its elementwise derivative.
NESTINGS = {
    "vmap grad": (1, lambda f: jax.vmap(jax.grad(f))),
    "grad vmap jit": (1, lambda f: jax.grad(sum_output(jax.vmap(jax.jit(f))))),
    "jit jvp vmap jvp": (2, lambda f: jax.jit(apply_jvp(jax.vmap(apply_jvp(f))))),
    "grad jit vmap grad": (2, lambda f: jax.grad(sum_output(jax.jit(jax.vmap(jax.grad(f)))))),
}


@pytest.mark.default_stride(7)
@pytest.mark.parametrize("fit", [fit_with_solve, fit_with_newton, fit_with_closure])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_nested_transforms_match_finite_differences(fit, nesting):
    def compute_expected(l2):
        derivatives = compute_finite_differences(
            lambda step: analytic_reference.compute_optimum(X, y, l2 + step)[1], 1e-2
        )
        return derivatives[order - 1]

    order, transform = NESTINGS[nesting]
    penalties = np.array([0.5, 4.0])
    use_float64 = nesting.startswith("grad") == (fit is fit_with_solve)
    with jax.enable_x64(use_float64):
        actual = transform(fit)(jnp.asarray(penalties))
    assert actual.dtype == (np.float64 if use_float64 else np.float32)
    expected = [compute_expected(l2) for l2 in penalties]
    assert_allclose(actual, expected, rtol=1e-6 if use_float64 else 1e-3)


def test_diverging_batch_element_has_nan_gradient_and_others_do_not(x64):
    def compute_output(l2, y):
        solution = jaxlr.solve(X, y, l2=l2)
        return solution.theta[1] + solution.cost, solution.status

    responses = np.stack([y, X[:, 0] > 0, 1 - y])
    compute_gradients = jax.vmap(jax.grad(compute_output, has_aux=True), (None, 0))
    gradients, status = jax.jit(compute_gradients)(0.0, responses)
    assert status.tolist() == [Status.CONVERGED, Status.DIVERGING, Status.CONVERGED]
    assert np.isnan(gradients).tolist() == [False, True, False]


def test_unconverged_newton_has_nan_gradient(x64):
    def compute_minimum(shift):
        return jaxlr.newton(lambda theta: jnp.cosh(theta - shift), 0.0, max_steps=1).cost

    assert np.isnan(jax.grad(compute_minimum)(5.0))


@pytest.mark.extended
def test_vmap_of_quasi_newton_matches_reference(x64):
    problems = [make_well_conditioned_data(seed, 30_000, 5) for seed in range(2)]
    solutions = jax.vmap(jaxlr.solve)(*map(np.stack, zip(*problems, strict=True)))
    expected = [analytic_reference.compute_optimum(*problem) for problem in problems]
    assert_allclose(solutions.theta, expected, atol=1e-6)


def test_derivative_in_zero_weight_matches_finite_differences(x64):
    X, y = make_well_conditioned_data(0, 1000)
    direction = np.append(1.0, np.zeros(999))
    weights = 1 - direction
    expected, _ = compute_finite_differences(
        lambda step: analytic_reference.compute_optimum(X, y, weights=weights + step * direction)
    )
    for actual in differentiate_theta(X, y, "weights", direction, weights=weights):
        assert_allclose(actual, expected, rtol=1e-7)


def test_derivative_with_large_column_mean_matches_centered_reference(x64):
    case = ill_conditioned_problems.make_large_mean_case(0)
    centered = case.X - [1e6, 0, 0, 0]
    expected, _ = compute_finite_differences(
        lambda step: analytic_reference.compute_optimum(centered, case.y, 0.1 + step)[1:], 1e-4
    )
    forward, _ = differentiate_theta(case.X, case.y, "l2", np.ones(4), l2=np.full(4, 0.1))
    assert_allclose(forward[1:], expected, rtol=1e-7)


@pytest.mark.extended
def test_matrix_free_gradient_matches_finite_differences(x64):
    X, y = make_well_conditioned_data(0, 40, 3000)
    basis = np.linalg.qr(X.T)[0]
    actual = jax.jit(jax.grad(lambda l2, X: jaxlr.solve(X, y, l2=l2).coef[0]))(3.0, X)
    expected, _ = compute_finite_differences(
        lambda step: basis[0] @ analytic_reference.compute_optimum(X @ basis, y, 3 + step)[1:]
    )
    assert_allclose(actual, expected, rtol=1e-6)


def export_products(row_count, platform):
    """Return the float32 matrix products of a fit and its gradient, lowered for `platform`."""
    X, y = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((row_count, 20), (row_count,)))
    gradient = jax.jit(jax.grad(lambda X, y: jaxlr.solve(X, y).theta[1]))
    text = jax.export.export(gradient, platforms=[platform])(X, y).mlir_module()
    return [line for line in text.splitlines() if "stablehlo.dot_general" in line]


@pytest.mark.parametrize(("row_count", "gram_count"), [(250, 0), (10**6, 2)])
def test_cuda_export_uses_tf32_for_the_gram_matrix_only(row_count, gram_count):
    products = export_products(row_count, "cuda")
    tf32_products = [line for line in products if "HIGHEST" not in line]
    assert len(products) > len(tf32_products) == gram_count  # Of the subsample, and of all rows.
    gram_pattern = r"x4096x24xf32>\) -> tensor<\d+x24x24xf32>"
    assert all(re.search(gram_pattern, line) for line in tf32_products)
