"""`cost` and `solve`: the regression problem as pure functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxlr.core.families.custom import Family
from jaxlr.core.optimum import Optimum, SolveOptions, compute_cost, find_optimum
from jaxlr.core.platform_config import (
    CPU_CONFIG,
    PlatformConfig,
    lower_for_platform,
    read_forced_platform,
)
from jaxlr.core.solution import Solution
from jaxlr.core.solvers import methods
from jaxlr.core.solvers.solver_selection import (
    Method,
    is_small,
    select_tolerance,
    uses_standardization,
)
from jaxlr.core.validation import (
    ModelOptions,
    SolveArguments,
    replace_invalid_with_nan,
    validate_arguments,
)


def cost(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    family: str | Family = "binomial",
    l2: ArrayLike = 0.0,
    l1: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
    firth: bool = False,
) -> Array:
    """Return J = (sum w loss(z, y) + sum l2 coef^2 / 2 + sum l1 |coef|) / sum w.

    Here z = intercept + X @ coef + offset. `theta` is `[intercept, *coef]`, or `coef` alone when
    `intercept=False`. The multinomial family has one such row for each class, and y holds
    one-hot rows or class indices. For the ordinal family `theta` is `[*thresholds, *coef]`.
    `firth` subtracts half the log determinant of the Fisher information from the sum.
    J is NaN if y is out of range, or a weight or penalty is negative.
    """
    arguments, parameters, resolved_family = validate_arguments(
        SolveArguments(X, y, l2, l1, weights, offset),
        theta,
        ModelOptions(family, intercept, firth),
        for_solver=False,
    )
    parameters = resolved_family.layout.insert_zero_intercept(parameters, intercept)
    arguments = replace_invalid_with_nan(arguments, resolved_family)
    return compute_cost(parameters, arguments, resolved_family, intercept)


def solve(
    X: ArrayLike,
    y: ArrayLike,
    *,
    family: str | Family = "binomial",
    class_count: int | None = None,
    l2: ArrayLike = 0.0,
    l1: ArrayLike = 0.0,
    bounds: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
    firth: bool = False,
    init: ArrayLike | None = None,
    method: Method = "auto",
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = 100,
) -> Solution:
    """Minimize `cost`, in the dtype of X. A numerical failure is reported as a `Status`.

    The solution can be differentiated with respect to X, y, the penalties, bounds, weights and
    offset. If the fit did not converge, its derivatives are NaN.

    Args:
        X: (rows, columns), with no column of ones: an array, or a constant scipy.sparse one.
        y: 0, 1 or a proportion for "binomial", "probit" and "cloglog"; one-hot rows, soft labels
            or class indices for "multinomial"; class indices or one-hot rows for "ordinal"; a
            non-negative number for "poisson"; otherwise any number.
        family: One of those names, "gaussian", or a `Family`.
        class_count: The static number of classes. "multinomial" requires it if y holds class
            indices, and "ordinal" if they are traced.
        l2: The ridge penalty: a number, or one for each column.
        l1: The lasso penalty, likewise. Coefficients that it sets to zero have zero derivatives.
        bounds: (lower, upper) limits on the coefficients. Each is None, a number, or one for each
            column.
        weights: A weight of k counts as k copies of the row.
        offset: Added to each row's linear predictor. For "multinomial" it has shape
            (rows, classes), and -inf masks a class in a row.
        intercept: Whether to fit an unpenalized intercept.
        firth: Whether to use Firth's method, which has a finite optimum on separated data.
        init: A starting theta.
        method: "auto", "newton" (plain `jax.hessian`), "lbfgs" or an optax optimizer.
        tol: The estimated error in any fitted probability, or the relative error in any
            other mean, at which to stop.
        max_steps: The maximum number of steps on all rows.
    """
    arguments = SolveArguments(X, y, l2, l1, weights, offset, bounds)
    model_options = ModelOptions(family, intercept, firth, class_count)
    return solve_and_apply(_get_solution, arguments, init, model_options, method, tol, max_steps)


def _get_solution(optimum: Optimum) -> Solution:
    return optimum.solution


def solve_and_apply[T](
    function: Callable[[Optimum], T],
    arguments: SolveArguments,
    init: ArrayLike | None,
    model_options: ModelOptions,
    method: Method,
    tol: ArrayLike | None,
    max_steps: ArrayLike,
) -> T:
    """Validate the arguments of `solve`, and return `function(optimum)` from one program."""
    centers_sparse = model_options.intercept and uses_standardization(method)
    arguments, init, family = validate_arguments(
        arguments, init, model_options, for_solver=True, centers_sparse=centers_sparse
    )
    methods.check_method(method, arguments.l1 is not None, family.is_firth)
    # An array may be traced, so only other values can be validated.
    methods.check_stopping_criteria(*(None if hasattr(x, "shape") else x for x in (tol, max_steps)))
    tol = select_tolerance(family, method, arguments.y.dtype) if tol is None else tol
    options = SolveOptions(family, bool(model_options.intercept), method)
    platform = read_forced_platform() or ("cpu" if arguments.borrows_memory else None)
    run = partial(_solve, function=function, options=options, platform=platform)
    if arguments.borrows_memory:  # The caller may overwrite X as soon as this returns.
        return jax.block_until_ready(run(arguments, init, tol, max_steps))
    mesh = jax.typeof(jax.tree.leaves(arguments.X)[0]).sharding.mesh
    if not mesh.explicit_axes:
        return run(arguments, init, tol, max_steps)
    # Explicit axes, which jax.make_mesh gives by default, would require a layout for every sum.
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(run, out_sharding=PartitionSpec())(
            arguments, init, tol, max_steps
        )


@partial(jax.jit, static_argnames=("function", "options", "platform"))
def _solve(
    arguments: SolveArguments,
    init: Array | None,
    tol: Array,
    max_steps: Array,
    function: Callable[[Optimum], Any],
    options: SolveOptions,
    platform: str | None,
) -> Any:
    def solve_with_config(config: PlatformConfig) -> Any:
        return function(find_optimum(arguments, init, tol, max_steps, options, config))

    if platform is None and is_small(
        len(arguments.y), arguments.column_count, options.family, CPU_CONFIG
    ):
        platform = "cpu"  # Both configurations use one block and exact Hessians, so trace only one.
    return lower_for_platform(solve_with_config, platform)
