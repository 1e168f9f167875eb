"""Passes over a large X, partitioned among the CPU's cores.

XLA runs a loop's blocks one after another, and a matrix-vector product on one core. The compiled
loop therefore pauses before each pass, and threads compute the same sums on a row range each.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlr.core.derivatives import compute_objective_sums
from jaxlr.core.matrices.block_reduction import reduce_partition
from jaxlr.core.problem import ObjectiveSums, PrecomputedEvaluation, Problem
from jaxlr.host.runtime.compilation import ONE_CORE_OPTIONS, CompiledFunction
from jaxlr.host.runtime.devices import enable_float64, get_device
from jaxlr.host.runtime.thread_pool import map_in_threads

_EMPTY_PARTITION_COUNT = 2**40  # The first of this many partitions has no rows.


def _compute_partition_sums(
    problem: Problem, theta: Array, step: Array, index: Array, count: Array
) -> ObjectiveSums:
    reduce = partial(reduce_partition, problem, partition_index=index, partition_count=count)
    return compute_objective_sums(problem, theta, step, reduce)


_partition_program = CompiledFunction(_compute_partition_sums, options=ONE_CORE_OPTIONS)


def _evaluate_partition(
    problem: Problem, theta: Array, step: Array, partition_count: int, partition_index: int
) -> ObjectiveSums:
    index, count = np.int64(partition_index), np.int64(partition_count)
    with enable_float64(), jax.default_device(get_device(theta)):
        sums = _partition_program(problem, theta, step, index, count)
    return ObjectiveSums._make(map(np.asarray, sums))


def compile_in_background(problem: Problem, theta: Array) -> None:
    """Evaluate an empty partition in a thread, so that its program compiles beside the loop's."""
    evaluate = partial(_evaluate_partition, problem, theta, theta, _EMPTY_PARTITION_COUNT)
    map_in_threads(evaluate, range(1))


def evaluate_in_threads(
    problem: Problem, theta: Array, step: Array, partition_count: int
) -> PrecomputedEvaluation:
    evaluate = partial(_evaluate_partition, problem, theta, step, partition_count)
    partitions = list(map_in_threads(evaluate, range(partition_count)))
    stacked: Any = ObjectiveSums._make(map(np.array, zip(*partitions, strict=True)))
    with np.errstate(all="ignore"):  # The loop detects overflow and NaN.
        sums = ObjectiveSums(
            loss=stacked.loss.sum(),
            gradient=stacked.gradient.sum(axis=0),
            max_relative_change=stacked.max_relative_change.max(),
            recession_violation=stacked.recession_violation.max(),
        )
    is_valid: Any = np.True_
    return PrecomputedEvaluation(theta, step, sums, is_valid)


def make_placeholder_evaluation(parameter_count: int) -> PrecomputedEvaluation:
    """Return an evaluation that matches no step, and has the types of a real one."""
    zero: Any = np.float64(0)
    zeros: Any = np.zeros(parameter_count)
    is_valid: Any = np.False_
    return PrecomputedEvaluation(zeros, zeros, ObjectiveSums(zero, zeros, zero, zero), is_valid)
