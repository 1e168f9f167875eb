"""The compiled programs of a fit. One call runs a chunk of steps, and then returns to Python."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlr.core.families.base import BaseFamily
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.precision import estimate_term_size
from jaxlr.core.problem import Problem, ProblemConstants
from jaxlr.core.solvers import convergence, methods, newton_loop
from jaxlr.core.solvers.line_search import Iterate
from jaxlr.core.solvers.methods import InitialValues
from jaxlr.core.solvers.solver_selection import SolverConfig
from jaxlr.core.solvers.solver_state import RUNNING, SolverState, StoppingCriteria, extract_solution
from jaxlr.host.runtime.compilation import CompiledFunction


class StepChunkResult(NamedTuple):
    """The state after a chunk. It is replicated, so that every process can read it.

    Attributes:
        log: As in `LoopResult`. It has no rows before the first chunk.
        theta, next_step: In the user's units.
        needs_evaluation: Whether the loop has paused for a pass by the host's threads.
        term_size: From `estimate_term_size`.
    """

    state: SolverState
    log: Array
    theta: Array
    next_step: Array
    needs_evaluation: Any
    term_size: Array


def _advance_fit(
    problem: Problem,
    config: SolverConfig,
    criteria: StoppingCriteria,
    state: SolverState,
    max_chunk_steps: Array,
) -> StepChunkResult:
    def needs_evaluation(state: SolverState) -> Array:
        if (precomputed := problem.precomputed_evaluation) is None:
            return jnp.zeros((), bool)
        is_available = precomputed.matches(state.iterate.theta, state.direction.vector)
        return methods.build_solver(config).needs_full_evaluation(state) & ~is_available

    def should_pause(step_count: Array, state: SolverState) -> Array:
        return (step_count >= max_chunk_steps) | needs_evaluation(state)

    take_step = partial(methods.take_step, problem, config, criteria)
    loop = newton_loop.run_loop(take_step, state._replace(status=jnp.int32(RUNNING)), should_pause)
    result = StepChunkResult(
        state=loop.state,
        log=loop.log,
        theta=problem.to_user(extract_solution(loop.state)),
        next_step=problem.step_to_user(loop.state.direction.vector),
        needs_evaluation=needs_evaluation(loop.state),
        term_size=estimate_term_size(problem, loop.state.iterate.theta),
    )
    return problem.data.X.replicate(result)


def _start_fit(
    data: DeviceDataset,
    start: InitialValues,
    family: BaseFamily,
    config: SolverConfig,
    criteria: StoppingCriteria,
    max_chunk_steps: Array | None,
) -> tuple[ProblemConstants, StepChunkResult]:
    """With `max_chunk_steps=None` take no step, so that only `advance_fit` compiles the loop."""
    problem, state = methods.initialize_fit(data, start, family, config)
    standardization = data.X.replicate(problem.constants.standardization)
    constants = problem.constants._replace(standardization=standardization)
    if max_chunk_steps is not None:
        return constants, _advance_fit(problem, config, criteria, state, max_chunk_steps)
    log, false, term_size = jnp.zeros((0, 2)), jnp.zeros((), bool), jnp.zeros(())
    result = StepChunkResult(state, log, start.theta, start.theta, false, term_size)
    return constants, data.X.replicate(result)


def _resume_fit(
    problem: Problem, config: SolverConfig, state: SolverState, l2: Array, l1: Array | None
) -> tuple[Array, Array | None, SolverState]:
    """Return the scaled l2 and l1, and the state. Returning all constants would copy the sample."""
    problem, state = methods.resume_fit(problem, config, state, l2, l1)
    return problem.constants.l2, problem.constants.l1, state


def _run_precision_test(problem: Problem, iterate: Iterate) -> Array:
    return problem.data.X.replicate(convergence.exceeds_precision(problem, iterate))


start_fit = CompiledFunction(_start_fit, static_argnums=(2, 3))
advance_fit = CompiledFunction(_advance_fit, static_argnums=(1,))
resume_fit = CompiledFunction(_resume_fit, static_argnums=(1,))
run_precision_test = CompiledFunction(_run_precision_test)
