"""Selecting the device of a fit, and checking that it has enough memory."""

import math
from typing import Any

import jax
from numpy.typing import NDArray

from jaxlr.core.platform_config import GPU_CONFIG
from jaxlr.host.runtime import devices

# Below this estimate of a CPU's work, it finishes before a GPU's kernel launches and transfers.
SMALL_WORK_THRESHOLD = 1e6
_ELEMENTS_PER_LOSS = 20  # A row's loss takes as long as reading this many elements.
_PARAMETERS_PER_PASS = 100  # Hessians cost as much as gradients at this parameter count.
_ROW_TEMPORARY_BYTES = 64  # For each row and linear predictor.


def select_device(
    device: Any, row_count: int, entry_count: int, theta_shape: tuple[int, ...]
) -> Any:
    """Return the CPU in place of an implicit default accelerator, if the host data are small.

    Args:
        entry_count: The stored elements of X.
    """
    is_explicit = jax.config.jax_default_device is not None  # type: ignore[attr-defined]
    if is_explicit or not devices.is_accelerator(device) or device != devices.get_default_device():
        return device
    work: float = (entry_count + _ELEMENTS_PER_LOSS * row_count) * math.prod(theta_shape[:-1])
    work *= 1 + min(math.prod(theta_shape), entry_count / row_count) / _PARAMETERS_PER_PASS
    if work >= SMALL_WORK_THRESHOLD:
        return device
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS excludes the CPU.
        return device


def check_device_memory(X: NDArray[Any], predictor_count: int, device: Any) -> None:
    """Raise MemoryError if X and the solver's temporary arrays exceed the device's free memory."""
    statistics = device.memory_stats() or {}
    free_bytes = statistics.get("bytes_limit", math.inf) - statistics.get("bytes_in_use", 0)
    block_bytes = 3 * min(8 * X.size, GPU_CONFIG.block_bytes)
    required_bytes = X.nbytes + block_bytes + _ROW_TEMPORARY_BYTES * len(X) * predictor_count
    if required_bytes > free_bytes:
        raise MemoryError(
            f"X has shape {X.shape} and needs about {required_bytes / 1e9:.3g} GB on {device}, but "
            f"{free_bytes / 1e9:.3g} GB are free. Stream it with jaxlr.fit_batches, split it with "
            'devices=, or fit under jax.default_device("cpu").'
        )
