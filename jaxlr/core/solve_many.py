"""Many independent fits in one program, each with its standard errors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.families.base import BaseFamily
from jaxlr.core.optimum import SolveOptions, minimize_cost
from jaxlr.core.platform_config import PlatformConfig
from jaxlr.core.solvers import exact_newton
from jaxlr.core.solvers.solver_selection import Method
from jaxlr.core.solvers.solver_state import extract_solution
from jaxlr.core.validation import SolveArguments


class StackedEstimates(NamedTuple):
    theta: Array  # It includes the intercept, even if that is fixed at 0.
    variances: Array  # The diagonal of the inverse Hessian of the summed loss.
    cost: Array
    total_weight: Array
    steps: Array
    status: Array


class StackedFitOptions(NamedTuple):
    """The static arguments of the fits."""

    family: BaseFamily
    intercept: bool
    method: Method
    with_variances: bool
    config: PlatformConfig


def solve_stacked_fits(
    varying: dict[str, Array],
    shared: dict[str, Array],
    tol: Array,
    max_steps: Array,
    options: StackedFitOptions,
) -> StackedEstimates:
    """Fit along the leading axis of `varying`.

    Together the dictionaries hold X, y, l2 and init. They may hold l1, weights, offset and scan,
    which is one more column of X.
    """
    solve_options = SolveOptions(options.family, options.intercept, options.method)

    def solve_fit(own_values: dict[str, Array]) -> StackedEstimates:
        values = {name: value.astype(tol.dtype) for name, value in (shared | own_values).items()}
        arguments = SolveArguments(
            X=jnp.column_stack([values["X"], values["scan"]]) if "scan" in values else values["X"],
            y=values["y"],
            l2=values["l2"],
            l1=values.get("l1"),
            weights=values.get("weights"),
            offset=values.get("offset"),
        )
        problem, solver, state = minimize_cost(
            arguments, values["init"], tol, max_steps, solve_options, options.config
        )
        theta, total_weight = extract_solution(state), problem.constants.total_weight
        variances = jnp.full_like(theta, jnp.nan)
        if options.with_variances:
            # The solver's own factor is one negligible step from the optimum.
            if (factor := solver.get_inverse_hessian_factor(state)) is None:
                factor = exact_newton.compute_inverse_hessian_factor(problem, theta)
            factor = jax.vmap(problem.step_to_user, 1)(factor)
            variances = jnp.sum(factor * factor, axis=0) / total_weight
        return StackedEstimates(
            theta=problem.to_user(theta),
            variances=variances,
            cost=state.iterate.cost,
            total_weight=total_weight,
            steps=state.steps,
            status=state.status,
        )

    # vmap fills an accelerator. On a CPU, one fit at a time stays in cache and waits for no other.
    if options.config.vectorizes_fits:
        return jax.vmap(solve_fit)(varying)
    return lax.map(solve_fit, varying)
