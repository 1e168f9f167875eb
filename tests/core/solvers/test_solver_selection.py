"""The selection rules, from shapes alone. Nothing here compiles."""

import numpy as np
import optax
import pytest

from jaxlr.core.families.registry import resolve_family
from jaxlr.core.matrices.costs import StorageCosts
from jaxlr.core.platform_config import CPU_CONFIG, GPU_CONFIG
from jaxlr.core.solvers.methods import build_solver
from jaxlr.core.solvers.solver_selection import (
    Algorithm,
    ProblemShape,
    SelectionOptions,
    SolverConfig,
    select_max_steps,
    select_solver,
    select_tolerance,
    select_working_set_size,
    selects_projection,
)
from tests.family_reference import GAMMA

BINOMIAL, GAUSSIAN = resolve_family("binomial"), resolve_family("gaussian")
FIRTH, MULTINOMIAL = resolve_family("binomial", firth=True), resolve_family("multinomial", 40)
PENALIZED = {"is_fully_penalized": True}


def make_shape(row_count, column_count, element_count=None, **flags):
    is_sparse = element_count is not None
    element_count = element_count or row_count * column_count
    costs = StorageCosts(row_count, column_count, element_count, is_sparse, **flags)
    return ProblemShape(costs, row_count, row_count)


def select(shape, family=BINOMIAL, platform=CPU_CONFIG, **options):
    options = {"allows_fallback": True} | options
    return select_solver(shape, SelectionOptions(family, **options), platform)


SMALL, TALL, WIDE = make_shape(300, 4), make_shape(10**6, 50), make_shape(200, 500)
TEXT = make_shape(10**4, 1500, element_count=2 * 10**5, has_sparse_gram=True)
STREAMED = make_shape(300, 500, is_streamed=True)
EXACT, QUASI, CG = Algorithm.EXACT_NEWTON, Algorithm.QUASI_NEWTON, Algorithm.NEWTON_CG
SUBSAMPLED = Algorithm.SUBSAMPLED_NEWTON


@pytest.mark.parametrize(
    ("shape", "options", "expected", "expected_fallback"),
    [
        (SMALL, {}, EXACT, None),
        (SMALL, {"has_l1": True}, EXACT, EXACT),
        (SMALL, {"has_l1": True, "allows_fallback": False}, EXACT, None),
        (make_shape(5000, 20), {}, QUASI, None),
        (make_shape(5000, 20), {"platform": GPU_CONFIG}, EXACT, None),
        (TALL, {}, SUBSAMPLED, None),
        (TALL, {"family": GAUSSIAN}, QUASI, None),
        (TALL, {"family": FIRTH}, Algorithm.FIRTH, None),
        (TALL, {"method": "newton"}, EXACT, None),
        (TALL, {"method": "lbfgs"}, EXACT, None),
        (WIDE, {}, QUASI, None),
        (WIDE, PENALIZED, CG, QUASI),
        (WIDE, PENALIZED | {"has_l1": True}, QUASI, QUASI),
        (WIDE, PENALIZED | {"allows_fallback": False}, QUASI, None),
        (TEXT, PENALIZED, CG, QUASI),
        (TEXT, PENALIZED | {"allows_fallback": False}, QUASI, None),
        (STREAMED, PENALIZED, SUBSAMPLED, None),
        (make_shape(10**4, 3000), {}, CG, QUASI),
        (make_shape(10**4, 3000), {"method": "lbfgs"}, CG, None),
        (make_shape(16_000, 320), {"family": MULTINOMIAL}, CG, None),
    ],
)
def test_shape_and_options_select_algorithm(shape, options, expected, expected_fallback):
    config = select(shape, **options)
    assert config.algorithm == expected
    assert (config.fallback and config.fallback.algorithm) == expected_fallback
    assert config.fallback is None or config.fallback.fallback is None
    assert bool(config.subsample_size) == (expected == SUBSAMPLED)


def test_only_the_l1_fallback_compiles_the_qr_step():
    config = select(SMALL, has_l1=True)
    assert (config.has_qr_step, config.fallback.has_qr_step) == (False, True)


@pytest.mark.parametrize("options", [{}, PENALIZED, {"has_l1": True}])
def test_row_counts_of_one_bucket_give_one_static_argument(options):
    costs = StorageCosts(400_000, 50, 400_000 * 50, is_partitionable=True)
    configs = {
        select(ProblemShape(costs, 600_000, row_count), thread_count=thread_count, **options)
        for row_count, thread_count in [(400_001, 1), (500_000, 2), (600_000, 8)]
    }
    assert len(configs) == 1


def test_only_large_newton_fits_are_partitioned():
    shape = make_shape(10**6, 50, is_partitionable=True)
    assert select(shape, thread_count=2).partition_count in (2, 4)
    assert select(shape, thread_count=1).partition_count == 1
    assert select(shape, thread_count=2, method="lbfgs").partition_count == 1
    assert select(shape, thread_count=2, family=FIRTH).partition_count == 1
    assert select(TALL, thread_count=2).partition_count == 1
    assert select(make_shape(10**4, 50, is_partitionable=True), thread_count=2).partition_count == 1


@pytest.mark.parametrize("algorithm", Algorithm)
def test_every_algorithm_has_a_solver(algorithm):
    config = SolverConfig(algorithm)
    assert build_solver(config).config == config


@pytest.mark.parametrize(
    ("family", "method", "dtype", "is_small_fit", "expected"),
    [
        (BINOMIAL, "auto", np.float64, False, 1e-6),
        (BINOMIAL, "auto", np.float32, False, 1e-4),
        (BINOMIAL, "auto", np.float64, True, 1e-9),
        (BINOMIAL, "lbfgs", np.float64, True, 1e-6),
        (FIRTH, "auto", np.float64, True, 1e-6),
        (GAUSSIAN, "auto", np.float64, True, 1e-11),
        (GAUSSIAN, "newton", np.float32, False, 1e-5),
        (GAUSSIAN, optax.sgd(0.1), np.float64, False, 1e-6),
        (GAMMA, "auto", np.float64, False, 1e-8),
    ],
)
def test_default_tolerance(family, method, dtype, is_small_fit, expected):
    assert select_tolerance(family, method, dtype, is_small_fit=is_small_fit) == expected


def test_only_fully_penalized_newton_fits_get_1000_steps():
    cases = [("auto", True), ("auto", False), ("lbfgs", True)]
    assert [select_max_steps(*case) for case in cases] == [1000, 100, 100]


def test_only_wide_matrices_are_projected_or_screened():
    assert selects_projection(100, 5000, BINOMIAL, "auto", 1e-6)
    assert not selects_projection(100, 200, BINOMIAL, "auto", 1e-6)
    assert not selects_projection(5000, 10**5, BINOMIAL, "auto", 1e-6)
    wide_costs = make_shape(200, 5000).costs
    sizes = [
        select_working_set_size(wide_costs, BINOMIAL, "auto", size) for size in (0, 129, 600, 3000)
    ]
    assert sizes == [128, 256, 768, None]
    assert select_working_set_size(make_shape(10**6, 500).costs, BINOMIAL, "auto", 0) is None
