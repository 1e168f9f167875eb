"""The choice of a solver, of its default limits, and of any reduction of X before it runs.

None of these rules traces or compiles.
"""

import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxlr.core.families.base import BaseFamily
from jaxlr.core.linalg.conjugate_gradients import MAX_ITERATIONS
from jaxlr.core.matrices.costs import StorageCosts
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.platform_config import PlatformConfig
from jaxlr.core.size_limits import MAX_AUTO_HESSIAN_SIZE, MAX_HESSIAN_SIZE

type Method = Any  # "auto", "newton", "lbfgs" or an optax optimizer.

DEFAULT_TOL, _FLOAT32_TOL = 1e-6, 1e-4
_QUADRATIC_TOL, _QUADRATIC_FLOAT32_TOL = 1e-11, 1e-5  # Each further step gains many digits.
_SMALL_FIT_TOL = 1e-9
_NONCONVEX_TOL = 1e-8  # Steps with clipped curvature contract slowly, and understate the error.
_DEFAULT_MAX_STEPS, _PENALIZED_MAX_STEPS = 100, 1000

_SMALL_COEFFICIENT_THRESHOLD = 96  # Up to this count, a wide dense X is still fitted by Cholesky.
_MAX_TRIAL_CG_ITERATIONS = 250
_MAX_TRIAL_CG_STEPS = 40
_MAX_TRIAL_CHOLESKY_STEPS = 15

_MIN_SUBSAMPLED_ROW_COUNT = 8000
_PREFERRED_MIN_SUBSAMPLE_SIZE = 20_000  # It sets the size of all blocks, and small ones are slow.
_MIN_SUBSAMPLE_ROWS_PER_PARAMETER = 15

# The work of a pass is counted in dense elements.
_WORK_PER_LOSS = 20
_WORK_PER_SPARSE_ELEMENT = 4
_MIN_PARTITION_WORK = 2 * 10**6  # Less would not repay the cost of scheduling it.
_MAX_PARTITION_WORK = 2 * 10**7  # More partitions than threads balance the load.

_MIN_PROJECTED_TOL = 1e-8
_MIN_PROJECTED_COLUMN_COUNT = 128
_MAX_PROJECTED_ROW_COUNT = 2048  # Beyond it, forming X X' takes as long as it saves.
_MIN_WORKING_SET_COEFFICIENTS = 128  # Sizes grow from it geometrically, so few are compiled.
_MAX_SCREENED_ROWS_PER_COEFFICIENT = 20  # Beyond it, a copy of some columns saves no time.


class Algorithm(Enum):
    """The source of the Newton direction. `methods.build_solver` maps it to a class."""

    EXACT_NEWTON = auto()
    QUASI_NEWTON = auto()
    SUBSAMPLED_NEWTON = auto()
    NEWTON_CG = auto()
    STREAMED_NEWTON_CG = auto()
    FIRTH = auto()


@dataclass(frozen=True)
class SolverConfig:
    """A static argument of compiled programs. It holds no value that varies in a shape bucket.

    `tol` and `max_steps` are traced, so that a change in them compiles nothing.

    Attributes:
        optimizer: "lbfgs" or an optax optimizer. If set, `algorithm` only tests convergence.
        uses_plain_hessian: Whether to use the Hessian of J unmodified, as method="newton" does.
        subsample_size: The row count of the subsample for curvature, or 0 for none.
        hessian_pass_count: The cost of a Hessian of all rows, in gradient passes.
        max_trial_steps: The step count at which a solver with a `fallback` may switch to it.
        fallback: The solver with which to start again after the status NEEDS_FALLBACK.
        partition_count: The number of row ranges of a pass by the host's threads, or 1 for none.
            No program depends on it.
    """

    algorithm: Algorithm
    optimizer: Method = None
    uses_plain_hessian: bool = False
    subsample_size: int = 0
    hessian_pass_count: float = 0.0
    max_cg_iterations: int = MAX_ITERATIONS
    max_trial_steps: int | None = None
    fallback: SolverConfig | None = None
    partition_count: int = field(default=1, compare=False)

    @property
    def standardizes(self) -> bool:
        return self.optimizer is None or uses_standardization(self.optimizer)

    @property
    def has_qr_step(self) -> bool:
        """Whether the program includes the L1 step by QR. It is rarely used and slow to compile."""
        return self.fallback is None


class ProblemShape(NamedTuple):
    """The size and storage of a dataset.

    Attributes:
        padded_row_count: The upper end of the shape bucket. `costs.row_count` is the lower end.
        exact_row_count: Used only to choose between two configurations, never copied into one.
    """

    costs: StorageCosts
    padded_row_count: int
    exact_row_count: int


class SelectionOptions(NamedTuple):
    """The arguments of a fit that affect the choice of its solver.

    Attributes:
        is_fully_penalized: Whether every column is known to have a penalty.
        allows_fallback: Whether the caller can run a second program, which traced code cannot.
        thread_count: The number of threads with which the caller can evaluate the cost.
    """

    family: BaseFamily
    method: Method = "auto"
    has_l1: bool = False
    is_fully_penalized: bool = False
    allows_fallback: bool = False
    thread_count: int = 1


def describe_shape(data: DeviceDataset, family: BaseFamily, exact_row_count: int) -> ProblemShape:
    return ProblemShape(data.estimate_costs(family.predictor_size), len(data.y), exact_row_count)


def select_solver(
    shape: ProblemShape, options: SelectionOptions, platform: PlatformConfig
) -> SolverConfig:
    """Return the fastest solver that is reliable, or that has a reliable `fallback`."""
    family, method, costs = options.family, options.method, shape.costs
    if family.is_firth:
        return SolverConfig(Algorithm.FIRTH, uses_plain_hessian=method == "newton")
    coefficient_count = costs.column_count * family.predictor_count
    is_hessian_large = coefficient_count > MAX_AUTO_HESSIAN_SIZE
    is_hessian_slow = _is_sparse_hessian_slow(costs, family)
    # With no fallback, only a Hessian that is very slow to form justifies conjugate gradients.
    requires_cg = is_hessian_large or (is_hessian_slow and not costs.has_sparse_gram)
    if not is_newton_method(method):
        algorithm = Algorithm.NEWTON_CG if requires_cg else Algorithm.EXACT_NEWTON
        return SolverConfig(algorithm, optimizer=method)

    partition_count = _choose_partition_count(shape, options)
    direct = SolverConfig(Algorithm.EXACT_NEWTON, partition_count=partition_count)
    if method == "newton":
        # An indefinite Hessian gives no descent direction until its curvature is clipped.
        return replace(direct, uses_plain_hessian=family.is_convex)
    if costs.is_streamed or not is_small(costs.row_count, costs.column_count, family, platform):
        subsample_size = _choose_subsample_size(shape, family, platform)
        direct = SolverConfig(
            Algorithm.SUBSAMPLED_NEWTON if subsample_size else Algorithm.QUASI_NEWTON,
            subsample_size=subsample_size,
            hessian_pass_count=_estimate_hessian_pass_count(shape, family, platform),
            partition_count=partition_count,
        )
    iterative = SolverConfig(Algorithm.NEWTON_CG, partition_count=partition_count)
    if not options.allows_fallback:
        return iterative if requires_cg else direct

    if costs.is_streamed and coefficient_count > MAX_HESSIAN_SIZE:
        return replace(iterative, algorithm=Algorithm.STREAMED_NEWTON_CG)
    if not costs.is_streamed:  # A Hessian, where it fits in memory, takes the fewest passes.
        if is_hessian_large:
            fallback = direct if coefficient_count <= MAX_HESSIAN_SIZE else None
            return replace(iterative, fallback=fallback)
        is_wide = coefficient_count > max(_SMALL_COEFFICIENT_THRESHOLD, shape.exact_row_count)
        is_cg_faster = is_hessian_slow if costs.is_sparse else is_wide and not options.has_l1
        if is_cg_faster and options.is_fully_penalized:
            return replace(
                iterative,
                max_cg_iterations=_MAX_TRIAL_CG_ITERATIONS,
                max_trial_steps=_MAX_TRIAL_CG_STEPS,
                fallback=direct,
            )
    if options.has_l1:
        return replace(direct, max_trial_steps=_MAX_TRIAL_CHOLESKY_STEPS, fallback=direct)
    return direct


def select_tolerance(
    family: BaseFamily, method: Method, dtype: DTypeLike, *, is_small_fit: bool = False
) -> float:
    """Return the default `tol`.

    `is_small_fit` is for a caller that needs more digits where they cost little: a tiny p-value
    of an unpenalized fit needs more than a probability does.
    """
    is_quadratic_newton = family.is_quadratic and is_newton_method(method)
    if np.dtype(dtype) != np.float64:
        return _QUADRATIC_FLOAT32_TOL if is_quadratic_newton else _FLOAT32_TOL
    if is_quadratic_newton:
        return _QUADRATIC_TOL
    if is_small_fit and method == "auto" and not family.is_firth:
        return _SMALL_FIT_TOL
    return _NONCONVEX_TOL if is_newton_method(method) and not family.is_convex else DEFAULT_TOL


def select_max_steps(method: Method, is_fully_penalized: bool) -> int:
    """A penalty on every column ensures an optimum, although a weak one can take many steps."""
    has_high_limit = is_fully_penalized and is_newton_method(method)
    return _PENALIZED_MAX_STEPS if has_high_limit else _DEFAULT_MAX_STEPS


def is_newton_method(method: Method) -> bool:
    return isinstance(method, str) and method in ("auto", "newton")


def uses_standardization(method: Method) -> bool:
    """A caller's own optimizer takes its steps in the caller's units."""
    return isinstance(method, str)


def requires_hessian(column_count: int, family: BaseFamily, method: Method) -> bool:
    """Return whether the solver may form a Hessian with no other way to fit."""
    coefficient_count = column_count * family.predictor_count
    return method == "newton" or family.is_firth or coefficient_count <= MAX_AUTO_HESSIAN_SIZE


def is_small(
    row_count: int, column_count: int, family: BaseFamily, platform: PlatformConfig
) -> bool:
    """Return whether an exact Hessian at every step is the fastest way to fit this shape."""
    parameter_count = family.count_parameters(column_count)
    return row_count * (parameter_count + 7) ** 2 <= platform.small_hessian_threshold


def _is_sparse_hessian_slow(costs: StorageCosts, family: BaseFamily) -> bool:
    """Return whether X is sparse, and a Hessian costs over a hundred products with it."""
    if not costs.is_sparse:
        return False
    if costs.has_sparse_gram:  # Cholesky takes most of the time.
        return costs.column_count**3 > max(1000 * costs.element_count, 1e8)
    dense_work = costs.row_count * costs.column_count**2 * family.predictor_count
    return dense_work > 8000 * costs.element_count and dense_work * family.predictor_count > 1e9


def _choose_subsample_size(
    shape: ProblemShape, family: BaseFamily, platform: PlatformConfig
) -> int:
    """Return the row count of the subsample, or 0 if a subsample would save no time.

    A step multiplies the error by about sqrt(parameter_count / size), and the Hessian costs about
    size * parameter_count ** 2. A float32 subsample takes at most an eighth of a float64 X's bytes.
    """
    costs, row_count = shape.costs, shape.costs.row_count
    if costs.is_streamed:  # The rows in memory are already a sample.
        return shape.padded_row_count
    if family.is_quadratic or costs.has_sparse_gram or row_count < _MIN_SUBSAMPLED_ROW_COUNT:
        return 0
    parameter_count = family.count_parameters(costs.column_count)
    size = int(platform.subsample_scale * math.sqrt(row_count * parameter_count))
    size = min(max(size, min(row_count // 6, _PREFERRED_MIN_SUBSAMPLE_SIZE)), row_count // 4)
    if costs.is_sparse:  # The subsample is dense, and must not take more memory than X.
        size = min(size, 4 * costs.element_count // costs.column_count)
    return size if size >= _MIN_SUBSAMPLE_ROWS_PER_PARAMETER * parameter_count else 0


def _estimate_hessian_pass_count(
    shape: ProblemShape, family: BaseFamily, platform: PlatformConfig
) -> float:
    """Return how many gradient passes take as long as a Hessian of all rows."""
    costs = shape.costs
    parameter_count = family.count_parameters(costs.column_count)
    pass_count = 2 + parameter_count / platform.parameters_per_pass
    if costs.is_streamed:  # Reading takes most of a pass.
        return pass_count / 4
    if costs.has_sparse_gram:  # Cholesky takes most of the time of a large Hessian.
        return 4 + parameter_count**3 / (200 * shape.padded_row_count + 1e6)
    if costs.is_sparse:  # The gradient skips zeros, and the Hessian does not.
        row_work = _WORK_PER_LOSS + _WORK_PER_SPARSE_ELEMENT * costs.element_count / costs.row_count
        return pass_count * max(costs.column_count / row_work, 1)
    return pass_count


def _choose_partition_count(shape: ProblemShape, options: SelectionOptions) -> int:
    costs, row_count = shape.costs, shape.padded_row_count
    if not costs.is_partitionable:
        return 1
    sparse_work = _WORK_PER_SPARSE_ELEMENT * costs.element_count
    work = sparse_work if costs.is_sparse else row_count * costs.column_count
    work += _WORK_PER_LOSS * row_count * options.family.predictor_count
    thread_count = min(options.thread_count, work // _MIN_PARTITION_WORK)
    if thread_count <= 1:
        return 1
    return thread_count * math.ceil(work / thread_count / _MAX_PARTITION_WORK)


def selects_projection(
    row_count: int, column_count: int, family: BaseFamily, method: Method, tol: float
) -> bool:
    """Return whether a ridge fit of a dense X is faster in its row space, and can be verified.

    An error in z acts as a change in the offset. That bounds the change in the optimum's
    probabilities, but not the relative change in a small mean, so only classifiers qualify.
    """
    if method != "auto" or not family.is_classifier or tol < _MIN_PROJECTED_TOL:
        return False
    min_column_count = min(max(3 * row_count, _MIN_PROJECTED_COLUMN_COUNT), MAX_HESSIAN_SIZE + 1)
    return row_count <= _MAX_PROJECTED_ROW_COUNT and column_count >= min_column_count


def select_working_set_size(
    costs: StorageCosts, family: BaseFamily, method: Method, min_size: int
) -> int | None:
    """Return the column count of an L1 fit's working set, or None if screening saves no time."""
    if method != "auto":
        return None
    predictor_count = family.predictor_count
    size = max(_MIN_WORKING_SET_COEFFICIENTS // predictor_count, 16)
    while size < min_size:
        size += size if size * predictor_count < 512 else size // 2
    if costs.is_sparse:  # The working set is dense, and must not take more memory than X.
        is_faster = costs.row_count * size <= max(4 * costs.element_count, 2**21)
    else:
        coefficient_count = costs.column_count * predictor_count
        is_faster = costs.row_count < _MAX_SCREENED_ROWS_PER_COEFFICIENT * coefficient_count
    return size if is_faster and 2 * size < costs.column_count else None
