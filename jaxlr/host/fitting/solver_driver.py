"""Runs the compiled loop in chunks, so that Python can report progress and handle an interrupt."""

import time
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlr.core.families.multinomial import MASK_THRESHOLD
from jaxlr.core.problem import PrecomputedEvaluation, Problem, ProblemConstants
from jaxlr.core.size_limits import MAX_AUTO_HESSIAN_SIZE
from jaxlr.core.solution import Status
from jaxlr.core.solvers import convergence
from jaxlr.core.solvers.methods import InitialValues
from jaxlr.core.solvers.newton_loop import LOG_LENGTH
from jaxlr.core.solvers.solver_selection import (
    Method,
    SelectionOptions,
    describe_shape,
    select_solver,
    uses_standardization,
)
from jaxlr.core.solvers.solver_state import NEEDS_FALLBACK, RUNNING, StoppingCriteria
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.diagnostics.messages import ParameterNames
from jaxlr.host.errors import ConvergenceWarning
from jaxlr.host.fitting import step_chunks, threaded_evaluation
from jaxlr.host.fitting.column_padding import ColumnPadding, get_column_padding
from jaxlr.host.fitting.step_chunks import StepChunkResult
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.devices import enable_float64, get_default_device
from jaxlr.host.runtime.thread_pool import get_thread_count, map_in_threads
from jaxlr.host.validation.arrays import FloatArray, IndexArray

_CHUNK_SECONDS = 0.25
_MAX_CHUNK_GROWTH = 4
_GRADIENT_OPERATIONS_PER_ELEMENT = 100
_SMALL_FIT_THRESHOLD = 150_000  # The padded row count times the size of theta.
_MAX_CHECKPOINTED_CHANGE = 1  # After a larger step, the next one needs its line search.
_COST_WINDOW_STEPS = 3

# The fields are annotated as JAX arrays, and a program converts the NumPy arrays that it is given.
_HostInitialValues: Any = InitialValues
_HostStoppingCriteria: Any = StoppingCriteria


class SolverOptions(NamedTuple):
    """The options of a fit that are not part of its model.

    Attributes:
        allows_separation: Whether separated data are fitted to their limit, with no error.
    """

    method: Method
    tol: float
    max_steps: int
    allows_separation: bool = False
    convergence_warning_type: type[Warning] = ConvergenceWarning
    parameter_names: ParameterNames = ParameterNames()


def build_initial_values(
    dataset: Dataset, spec: ModelSpec, fixed_columns: IndexArray, padding: ColumnPadding
) -> InitialValues:
    is_free_column = np.ones(spec.column_count, bool)
    is_free_column[fixed_columns] = False
    # The host's rank test does not account for classes that an offset masks.
    offset = dataset.offset if spec.family.score_count else None
    has_masks = offset is not None and np.ptp(offset) > -MASK_THRESHOLD
    return _HostInitialValues(
        theta=padding.pad(spec.build_initial_theta()),
        l2=padding.pad_penalty(spec.l2),
        l1=padding.pad_penalty(spec.l1),
        free_mask=padding.pad(spec.layout.expand_column_values(is_free_column, spec.intercept)),
        is_warm_start=np.bool_(spec.init is not None),
        is_full_rank=np.bool_(not has_masks),
        bounds=padding.pad_bounds(spec.bounds),
    )


class SolverDriver:
    """A fit in progress. Use it with 64-bit types enabled.

    Attributes:
        config: The current solver, which changes if it falls back.
        costs: The cost at the start and after each step on all rows.
    """

    _constants: ProblemConstants
    _chunk: StepChunkResult

    def __init__(
        self, dataset: Dataset, spec: ModelSpec, fixed_columns: IndexArray, options: SolverOptions
    ) -> None:
        """`fixed_columns` keep their initial coefficients. The others must have full rank."""
        self.options, self._dataset, self._family = options, dataset, spec.family
        self._data = dataset.to_device(
            spec, preserves_columns=not uses_standardization(options.method)
        )
        self._padding = get_column_padding(self._data, spec)
        self._start = build_initial_values(dataset, spec, fixed_columns, self._padding)
        self._shape = describe_shape(self._data, spec.family, int(self._data.row_count))
        selection_options = SelectionOptions(
            family=spec.family,
            method=options.method,
            has_l1=spec.l1 is not None,
            is_fully_penalized=not spec.unpenalized_mask.any(),
            allows_fallback=True,
            thread_count=get_thread_count(),
        )
        self.config = select_solver(self._shape, selection_options, self._data.config)
        # A small fit ends in its first chunk, and a second program would add to its time.
        size = self._shape.padded_row_count * self._start.theta.size
        self._is_small = size < _SMALL_FIT_THRESHOLD and not dataset.is_partitioned
        self._is_started = False
        self.costs: list[float] = []

    def update_penalties(self, l2: FloatArray, l1: FloatArray | None) -> None:
        """Start a fit with other penalties on the same columns, from the result of this one."""
        start: Any = self._start
        theta, is_finite = self._padding.pad(self.theta), np.isfinite(self.theta).all()
        l2, l1 = self._padding.pad_penalty(l2), self._padding.pad_penalty(l1)
        self._start = start._replace(theta=theta, l2=l2, l1=l1, is_warm_start=is_finite)
        self.costs = []
        can_resume = self.config.optimizer is None and self._status == Status.CONVERGED
        self._is_started &= can_resume and not self._is_small
        if self._is_started:
            scaled_l2, scaled_l1, state = step_chunks.resume_fit(
                self._build_problem(), self.config, self._chunk.state, l2, l1
            )
            self._constants = self._constants._replace(l2=scaled_l2, l1=scaled_l1)
            self._chunk = self._chunk._replace(state=state, needs_evaluation=np.False_)

    def run_until_stopped(self, recession_tolerance: float = 0.0, progress: Any = None) -> Status:
        """Run, or continue after DIVERGING, until there is a status. `progress` is a tqdm bar."""
        if len(self.costs) > self.options.max_steps:
            return Status.MAX_STEPS
        step_seconds, status = self._estimate_step_seconds(), RUNNING
        while status == RUNNING:
            step_count = int(min(max(_CHUNK_SECONDS / step_seconds, 1), LOG_LENGTH))
            # A step on partitions is slow, and processes must not decide by their own clocks.
            step_count = 1 if self._dataset.is_partitioned else step_count
            start_time = time.perf_counter()
            status = self._run_chunk(recession_tolerance, step_count, progress)
            measured_seconds = (time.perf_counter() - start_time) / step_count
            step_seconds = max(measured_seconds, step_seconds / _MAX_CHUNK_GROWTH)
        if status != NEEDS_FALLBACK:
            return Status(status)
        assert self.config.fallback is not None
        self.config, self._is_started, self.costs = self.config.fallback, False, []
        return self.run_until_stopped(recession_tolerance, progress)

    def run_until_cost_converges(self, min_decrease: float, progress: Any = None) -> None:
        """Follow a recession direction until a few steps gain less than `min_decrease`."""
        while len(self.costs) <= self.options.max_steps:
            status = self._run_chunk(0.0, 1, progress)
            window = self.costs[-_COST_WINDOW_STEPS - 1 :]
            is_flat = len(window) > _COST_WINDOW_STEPS and window[0] - window[-1] < min_decrease
            if is_flat or status != RUNNING:
                return

    def _estimate_step_seconds(self) -> float:
        size, costs = self._start.theta.size, self._shape.costs
        element_count = self._shape.padded_row_count * size
        if costs.is_sparse:
            element_count = costs.element_count * self._family.predictor_count
        operations_per_element = min(size, MAX_AUTO_HESSIAN_SIZE) + _GRADIENT_OPERATIONS_PER_ELEMENT
        return element_count * operations_per_element / self._data.config.operations_per_second

    def _run_chunk(self, recession_tolerance: float, step_count: int, progress: Any) -> int:
        criteria = _HostStoppingCriteria(
            tol=np.float64(self.options.tol),
            max_steps=np.int32(self.options.max_steps),
            recession_tolerance=np.float64(recession_tolerance),
        )
        if self._is_started:
            problem = self._build_problem(self._precompute_evaluation())
            self._chunk = step_chunks.advance_fit(
                problem, self.config, criteria, self._chunk.state, np.int32(step_count)
            )
        else:
            max_chunk_steps = np.int32(step_count) if self._is_small else None
            on_compile = None if self._is_small else partial(self._prepare_loop, criteria)
            self._constants, self._chunk = step_chunks.start_fit(
                self._data,
                self._start,
                self._family,
                self.config,
                criteria,
                max_chunk_steps,
                on_compile=on_compile,
            )
            self._is_started = True
        # Unlike asarray, block_until_ready can be interrupted by Ctrl-C.
        self._record_costs(np.asarray(self._chunk.log.block_until_ready()), progress)
        if self._dataset.is_partitioned:
            self._dataset.raise_pending_error()
            if self._status == RUNNING and self.costs:
                is_safe = self.max_relative_change < _MAX_CHECKPOINTED_CHANGE
                theta = self.theta + self.next_step if is_safe else self.theta
                self._dataset.write_checkpoint(theta)
        return self._status

    def _prepare_loop(self, criteria: StoppingCriteria, start_shapes: Any) -> None:
        """Trace and compile the loop in a thread, while the first program compiles in this one."""
        (constants, chunk), config = start_shapes, self.config
        problem = Problem(self._data, constants, self._family)
        if config.partition_count > 1:
            placeholder = threaded_evaluation.make_placeholder_evaluation(problem.parameter_count)
            problem = replace(problem, precomputed_evaluation=placeholder)
        device = get_default_device()

        def prepare(_: int) -> None:
            with enable_float64(), jax.default_device(device):
                step_chunks.advance_fit.prepare(problem, config, criteria, chunk.state, np.int32(0))

        map_in_threads(prepare, range(1))  # After an error here, the call itself compiles again.

    def _build_problem(self, evaluation: PrecomputedEvaluation | None = None) -> Problem:
        return Problem(self._data, self._constants, self._family, evaluation)

    def _precompute_evaluation(self) -> PrecomputedEvaluation | None:
        """Run the pass for which the loop has paused, if the configuration uses threads."""
        if (partition_count := self.config.partition_count) == 1:
            return None
        problem, state = self._build_problem(), self._chunk.state
        if len(self._chunk.log) == 0:
            threaded_evaluation.compile_in_background(problem, state.iterate.theta)
        if not np.asarray(self._chunk.needs_evaluation):
            return threaded_evaluation.make_placeholder_evaluation(problem.parameter_count)
        theta, step = state.iterate.theta, state.direction.vector
        return threaded_evaluation.evaluate_in_threads(problem, theta, step, partition_count)

    @property
    def _status(self) -> int:
        return int(np.asarray(self._chunk.state.status))

    @property
    def theta(self) -> FloatArray:
        return self._padding.trim(self._chunk.theta)

    @property
    def next_step(self) -> FloatArray:
        """The Newton direction at theta, in the user's units."""
        return self._padding.trim(self._chunk.next_step)

    @property
    def is_next_step_resolved(self) -> bool:
        return bool(np.asarray(self._chunk.state.direction.is_resolved))

    @property
    def max_relative_change(self) -> float:
        """The size of the latest step."""
        return float(np.asarray(self._chunk.state.iterate.max_relative_change))

    def exceeds_precision(self) -> bool:
        """Return the result of `convergence.exceeds_precision` at theta."""
        if not convergence.needs_precision_test(np.asarray(self._chunk.term_size)):
            return False
        iterate = self._chunk.state.iterate
        result = bool(np.asarray(step_chunks.run_precision_test(self._build_problem(), iterate)))
        self._dataset.raise_pending_error()
        return result

    def _record_costs(self, log: FloatArray, progress: Any) -> None:
        for step, cost in log[~np.isnan(log[:, 0])].tolist():
            # The step number returns to -1 when the solver restarts, as it does after a subsample.
            self.costs[max(int(step), 0) :] = [cost] if step >= 0 else []
        if progress is not None and self.costs:
            progress.set_postfix(cost=f"{self.costs[-1]:.10g}", refresh=False)
            progress.update(len(self.costs) - 1 - progress.n)
