"""The solver's configuration for each platform. It changes the speed of a fit, not its optimum."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
from jax import lax


@jax.tree_util.register_static
@dataclass(frozen=True)
class PlatformConfig:
    """Block sizes, precision and cost estimates for one kind of hardware.

    Attributes:
        block_bytes: The size of a dense block of standardized rows.
        sparse_block_row_count: The maximum row count of a block of short sparse rows.
        max_copy_bytes: The maximum size of a float32 copy of X for Hessian-vector products.
        fuses_products: Whether a gradient reads all of X in two fused reductions, with no blocks.
        uses_tf32: Whether float32 Hessians and Hessian-vector products use tensor cores.
        vectorizes_fits: Whether independent fits run under vmap, or else one after another.
        small_hessian_threshold: The value of rows * (parameters + 7) ** 2 up to which an exact
            Hessian at every step is faster than a reused one.
        subsample_scale: A subsample has this many times sqrt(rows * parameters) rows.
        parameters_per_pass: A Hessian costs one more gradient pass per this many parameters.
        operations_per_second: An initial estimate of the speed, before any step has been timed.
    """

    block_bytes: int
    sparse_block_row_count: int
    max_copy_bytes: int
    fuses_products: bool
    uses_tf32: bool
    vectorizes_fits: bool
    small_hessian_threshold: float
    subsample_scale: float
    parameters_per_pass: float
    operations_per_second: float


# A block stays in cache between the product with theta and the product with the residuals.
CPU_CONFIG = PlatformConfig(
    block_bytes=2**22,
    sparse_block_row_count=4096,
    max_copy_bytes=2**28,
    fuses_products=False,
    uses_tf32=False,
    vectorizes_fits=False,
    small_hessian_threshold=5e5,
    subsample_scale=5,
    parameters_per_pass=45,
    operations_per_second=2e10,
)

# A GPU needs few, large kernels. Its blocks only bound the temporary memory.
GPU_CONFIG = PlatformConfig(
    block_bytes=2**30,
    sparse_block_row_count=2**24,
    max_copy_bytes=2**32,
    fuses_products=True,
    uses_tf32=True,
    vectorizes_fits=True,
    small_hessian_threshold=2e8,
    subsample_scale=12,
    parameters_per_pass=2000,
    operations_per_second=2e14,
)


def read_forced_platform() -> str | None:
    """Return the platform whose configuration JAXLR_SOLVER_CONFIG forces, or None."""
    platform = os.environ.get("JAXLR_SOLVER_CONFIG") or None
    if platform not in (None, "cpu", "gpu"):
        raise ValueError(
            f'JAXLR_SOLVER_CONFIG={platform!r} is not valid. Set it to "cpu" or "gpu", or unset it.'
        )
    return platform


def select_platform_config(platform: str) -> PlatformConfig:
    """Return the configuration for a value of `jax.Device.platform`."""
    return CPU_CONFIG if platform == "cpu" else GPU_CONFIG


def lower_for_platform[T](function: Callable[[PlatformConfig], T], platform: str | None) -> T:
    """Call `function` with the configuration of `platform`.

    With None, both configurations are traced, and the platform of the lowering selects one.
    """
    if platform is not None:
        return function(select_platform_config(platform))
    cpu, gpu = (partial(function, select_platform_config(name)) for name in ("cpu", "gpu"))
    return lax.platform_dependent(cpu=cpu, default=gpu)
