"""`fit_many`: thousands of independent fits, a chunk at a time."""

import math
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlr.api.models import Models
from jaxlr.core.families.custom import Family
from jaxlr.core.families.registry import get_family
from jaxlr.core.platform_config import PlatformConfig
from jaxlr.core.size_limits import MAX_AUTO_HESSIAN_SIZE
from jaxlr.core.solution import Status
from jaxlr.core.solve_many import StackedEstimates, StackedFitOptions, solve_stacked_fits
from jaxlr.core.solvers.methods import check_method, check_stopping_criteria
from jaxlr.core.solvers.solver_selection import Method, select_max_steps, select_tolerance
from jaxlr.host.diagnostics.messages import ParameterNames, describe_aliasing
from jaxlr.host.errors import AliasingWarning, warn
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.progress import open_progress_bar
from jaxlr.host.runtime import devices
from jaxlr.host.runtime.compilation import ONE_CORE_OPTIONS, CompiledFunction
from jaxlr.host.runtime.devices import enable_float64, get_device
from jaxlr.host.runtime.thread_pool import map_in_threads
from jaxlr.host.validation.arrays import FloatArray, IndexArray
from jaxlr.host.validation.fit_arguments import ModelArguments
from jaxlr.host.validation.memory import check_memory
from jaxlr.host.validation.response_encoders import get_response_encoder
from jaxlr.host.validation.stacked_arguments import StackedArguments, read_stacked_arguments
from jaxlr.inference.stacked_covariance import (
    StackedCovariance,
    compute_hc0_variances,
    compute_stacked_stderr,
    select_stacked_covariance,
)

# The maximum number of elements of X in all the fits of one chunk.
_CPU_CHUNK_ELEMENT_COUNT = 2**20
_ACCELERATOR_CHUNK_ELEMENT_COUNT = 2**28

_solve_chunk_program = CompiledFunction(
    solve_stacked_fits, static_argnums=(4,), options=ONE_CORE_OPTIONS
)


class _ChunkOptions(NamedTuple):
    """The settings that all chunks share."""

    static: StackedFitOptions
    tol: np.float64
    max_steps: np.int32
    device: Any
    allows_warm_start: bool


def fit_many(
    X: Any,
    y: Any,
    *,
    scan: Any = None,
    family: str | Family | None = None,
    l2: Any = 0.0,
    l1: Any = 0.0,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    firth: bool = False,
    cov: str | None = None,
    counts: bool = False,
    init: Any = None,
    method: Method = "auto",
    tol: float | None = None,
    max_steps: int | None = None,
    progress: bool = False,
) -> Models:
    """Fit many models of one shape, in float64, each with its status and standard errors.

    Any of X, y, weights and offset may have a leading axis of fits, and the others are shared.
    `scan`, of shape (fits, rows), gives each fit one more column after those of X. Rows of weight
    0 are padding, and may hold anything. The other arguments are those of `fit`, and are shared.
    `family` can be any but "multinomial" and "ordinal", and is "binomial" by default.

    `cov` ("model", "hc0" or "hc1") and `counts` select the standard errors, with the meanings and
    defaults of `Model.inference`.

    A separated or singular fit does not raise: it gets its status, and NaN for its estimates.

    Warns:
        AliasingWarning: Some unpenalized columns of a shared X depend on earlier ones.
    """
    arguments = ModelArguments(
        "binomial" if family is None else family, l2, l1, intercept, init, firth
    )
    if get_family(arguments.family).predictor_shape:
        raise ValueError(f'fit_many does not take family="{family}". Call jaxlr.fit in a loop.')
    check_stopping_criteria(tol, max_steps)
    row_arguments = {"weights": weights, "offset": offset, "scan": scan}
    stacked, spec = read_stacked_arguments(X, y, arguments, row_arguments)
    unpenalized_mask = spec.unpenalized_mask
    check_method(method, spec.l1 is not None, spec.family.is_firth)
    check_memory(unpenalized_mask, method, spec.family)
    if spec.column_count > MAX_AUTO_HESSIAN_SIZE and unpenalized_mask.any():
        raise ValueError(
            f"X has {spec.column_count} columns, and fit_many's limit without a penalty on every "
            f"column is {MAX_AUTO_HESSIAN_SIZE}. Set l2 > 0, or use jaxlr.fit."
        )
    covariance = select_stacked_covariance(stacked, spec, cov, counts)
    aliased = stacked.find_aliased_columns(spec)
    stacked, weight_scale = stacked.drop_columns(aliased, spec.intercept).rescale_weights()

    device = get_device(X, y, *row_arguments.values())
    has_variances, config = bool(unpenalized_mask.all()), devices.get_device_config(device)
    if max_steps is None:
        max_steps = select_max_steps(method, is_fully_penalized=not unpenalized_mask.any())
    tol = select_tolerance(spec.family, method, np.float64) if tol is None else tol
    options = _ChunkOptions(
        static=StackedFitOptions(spec.family, spec.intercept, method, has_variances, config),
        tol=np.float64(tol),
        max_steps=np.int32(max_steps),
        device=device,
        # With several local minima, another start could give another result than `fit` does.
        allows_warm_start=init is None and spec.family.is_convex,
    )
    with open_progress_bar(
        progress, desc="jaxlr.fit_many", unit=" fits", total=stacked.fit_count
    ) as bar:
        estimates = _solve_in_chunks(stacked, options, covariance, bar)
    models = _build_models(estimates, stacked, spec, covariance, aliased, weight_scale)
    if models.aliased:
        warn(AliasingWarning(describe_aliasing(models.aliased, spec.intercept, ParameterNames())))
    return models


def _choose_chunk_size(stacked: StackedArguments, config: PlatformConfig) -> int:
    """Return the number of fits in every chunk."""
    fit_count, parameter_count = stacked.fit_count, len(stacked.shared["init"])
    fit_element_count = (stacked.arrays["y"].shape[-1] + parameter_count) * parameter_count
    limit = _ACCELERATOR_CHUNK_ELEMENT_COUNT if config.vectorizes_fits else _CPU_CHUNK_ELEMENT_COUNT
    if all(map(devices.is_device_resident, stacked.varying.values())):
        # A slice of a device array is a copy, and a chunk that overlaps another repeats its work.
        return math.ceil(fit_count / math.ceil(fit_count * fit_element_count / limit))
    # A power of 2, so that few programs are compiled.
    return 2 ** int(math.log2(max(min(limit / fit_element_count, fit_count), 1)))


def _solve_in_chunks(
    stacked: StackedArguments,
    options: _ChunkOptions,
    covariance: StackedCovariance,
    progress_bar: Any,
) -> StackedEstimates:
    static, fit_count = options.static, stacked.fit_count
    chunk_size, encoder = (
        _choose_chunk_size(stacked, static.config),
        get_response_encoder(static.family),
    )
    with enable_float64():
        shared = jax.device_put(stacked.shared, options.device)

    def solve_chunk(start: int) -> StackedEstimates:
        first = min(start, fit_count - chunk_size)  # The last chunk overlaps the one before.
        with enable_float64():
            chunk = {
                name: values if chunk_size == fit_count else values[first : first + chunk_size]
                for name, values in stacked.varying.items()
            }
            result = _solve_chunk_program(chunk, shared, options.tol, options.max_steps, static)
            if covariance.kind in ("hc0", "hc1"):
                variances = compute_hc0_variances(
                    chunk, shared, result.theta, static, covariance.counts
                )
                result = result._replace(variances=variances)
            result = jax.tree.map(lambda values: values[start - first :], jax.device_get(result))
        for index in np.flatnonzero(result.status == Status.NONFINITE):
            stacked.check_values(start + int(index), encoder)
        return result

    first_result = solve_chunk(0)
    is_converged = first_result.status == Status.CONVERGED
    if options.allows_warm_start and "X" in shared and is_converged.sum() >= 3:
        # Fits that share X tend to have similar optima, so start at the first chunk's median.
        init = np.median(first_result.theta[is_converged], axis=0)[-len(stacked.shared["init"]) :]
        with enable_float64():
            shared["init"] = jax.device_put(init, options.device)
    map_chunks = map if static.config.vectorizes_fits else map_in_threads
    results = []
    for result in chain(
        [first_result], map_chunks(solve_chunk, range(chunk_size, fit_count, chunk_size))
    ):
        results.append(result)
        if progress_bar is not None:
            progress_bar.update(len(result.status))
    return jax.tree.map(lambda *chunks: np.concatenate(chunks), *results)


def _build_models(
    estimates: StackedEstimates,
    stacked: StackedArguments,
    spec: ModelSpec,
    covariance: StackedCovariance,
    aliased: IndexArray,
    weight_scale: FloatArray,
) -> Models:
    theta, _, cost, _, steps, status = map(np.asarray, estimates)
    stderr, residual_df = compute_stacked_stderr(estimates, stacked, spec, covariance, weight_scale)
    insertion_indices = aliased + 1 - np.arange(len(aliased))
    theta = np.insert(theta, insertion_indices, 0, axis=1)
    stderr = np.insert(stderr, insertion_indices, np.nan, axis=1)
    is_failed = status != Status.CONVERGED
    theta[is_failed], stderr[is_failed], cost[is_failed] = np.nan, np.nan, np.nan
    names = stacked.feature_names
    return Models(
        coef=theta[:, 1:],
        intercept=theta[:, 0],
        cost=cost,
        steps=steps,
        status=status,
        feature_names=names,
        classes=stacked.classes,
        aliased=[index if names is None else names[index] for index in aliased.tolist()],
        cov_type=covariance.kind,
        _stderr=stderr[:, 1 - spec.intercept :],
        _residual_df=residual_df,
        _stderr_error_message=covariance.error_message,
    )
