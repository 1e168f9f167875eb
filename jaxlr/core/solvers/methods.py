"""The entry points of the solvers: start a fit, take a step, and resume at other penalties."""

from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlr.core.bounds import Bounds
from jaxlr.core.derivatives import update_iterate_penalties
from jaxlr.core.families.base import BaseFamily
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.matrices.row_blocks import attach_subsample
from jaxlr.core.problem import Problem, build_problem
from jaxlr.core.solvers.direction_solver import DirectionSolver
from jaxlr.core.solvers.exact_newton import ExactNewtonSolver
from jaxlr.core.solvers.firth_solver import FirthSolver
from jaxlr.core.solvers.newton_cg import NewtonCGSolver
from jaxlr.core.solvers.optax_adapter import OptaxSolver
from jaxlr.core.solvers.quasi_newton import QuasiNewtonSolver
from jaxlr.core.solvers.solver_selection import Algorithm, Method, SolverConfig, is_newton_method
from jaxlr.core.solvers.solver_state import SolverState, StoppingCriteria, init_solver_state
from jaxlr.core.solvers.streamed_newton_cg import StreamedNewtonCGSolver
from jaxlr.core.solvers.subsampled_newton import SubsampledNewtonSolver

_SOLVER_TYPES: dict[Algorithm, type[DirectionSolver]] = {
    Algorithm.EXACT_NEWTON: ExactNewtonSolver,
    Algorithm.QUASI_NEWTON: QuasiNewtonSolver,
    Algorithm.SUBSAMPLED_NEWTON: SubsampledNewtonSolver,
    Algorithm.NEWTON_CG: NewtonCGSolver,
    Algorithm.STREAMED_NEWTON_CG: StreamedNewtonCGSolver,
    Algorithm.FIRTH: FirthSolver,
}


class InitialValues(NamedTuple):
    """The start of a fit, in the user's units. theta includes the intercept even if it is fixed."""

    theta: Array
    l2: Array
    l1: Array | None
    free_mask: Array  # Laid out as the last axis of theta. Entries that are False do not change.
    is_warm_start: Array  # Whether theta is the caller's estimate.
    is_full_rank: Array  # Whether the caller has ruled out dependent columns.
    absent_classes: Array | None = None
    bounds: Bounds | None = None


def check_method(method: Method, has_l1: bool = False, has_firth: bool = False) -> None:
    is_named = isinstance(method, str) and method in ("auto", "newton", "lbfgs")
    if not is_named and not (hasattr(method, "init") and hasattr(method, "update")):
        raise ValueError(
            f'method={method!r} is not known. Use "auto", "newton", "lbfgs" or an optax '
            "optimizer such as optax.sgd(0.1)."
        )
    if has_firth and not is_newton_method(method):
        raise ValueError('firth=True needs method="auto" or "newton".')
    if has_l1 and not is_newton_method(method):
        raise ValueError(
            'l1 > 0 needs method="auto" or "newton", and so does bounds: other optimizers cannot '
            "stop exactly at 0 or at a bound."
        )


def check_stopping_criteria(tol: Any, max_steps: Any) -> None:
    if tol is not None and not (isinstance(tol, Real) and 0 <= float(tol) < 1):
        raise ValueError(f"tol must be a number from 0 to below 1, or None, not {tol!r:.50}.")
    is_valid_count = isinstance(max_steps, Integral) and 0 <= int(max_steps) < 2**31
    if max_steps is not None and not is_valid_count:
        raise ValueError(
            f"max_steps must be a whole number from 0 to 2**31 - 1, not {max_steps!r:.50}."
        )


def build_solver(config: SolverConfig) -> DirectionSolver:
    solver = _SOLVER_TYPES[config.algorithm](config)
    return solver if config.optimizer is None else OptaxSolver(config, solver)


def initialize_fit(
    data: DeviceDataset, start: InitialValues, family: BaseFamily, config: SolverConfig
) -> tuple[Problem, SolverState]:
    problem = build_problem(
        data,
        family,
        start.l2,
        start.l1,
        start.free_mask,
        standardize=config.standardizes,
        bounds=start.bounds,
        absent_classes=start.absent_classes,
    )
    solver = build_solver(config)
    problem = solver.attach_constants(problem)
    if config.subsample_size:
        problem = attach_subsample(problem, config.subsample_size)
    theta = problem.project(jnp.where(start.is_warm_start, problem.to_solver(start.theta), 0))
    is_full_rank = start.is_full_rank | jnp.all(problem.penalized_mask | ~problem.coefficient_mask)
    direction_state = solver.init_state(problem, theta, is_full_rank, start.is_warm_start)
    return problem, init_solver_state(theta, direction_state)


def resume_fit(
    problem: Problem, config: SolverConfig, state: SolverState, l2: Array, l1: Array | None
) -> tuple[Problem, SolverState]:
    """Start a Newton fit with other penalties from a converged `state`, without reading X."""
    previous = problem.constants
    problem = replace(problem, constants=previous.with_penalties(l2, l1))
    solver = build_solver(config)
    direction_state = solver.update_penalties(problem, previous.l2, state.direction_state)
    iterate = update_iterate_penalties(problem, previous, state.iterate)
    # No earlier step gives a contraction rate, and a change of 1 is neither large nor small.
    iterate = iterate._replace(max_relative_change=jnp.ones_like(iterate.max_relative_change))
    return problem, init_solver_state(iterate.theta, direction_state)._replace(iterate=iterate)


def take_step(
    problem: Problem, config: SolverConfig, criteria: StoppingCriteria, state: SolverState
) -> SolverState:
    return build_solver(config).take_step(problem, criteria, state)
