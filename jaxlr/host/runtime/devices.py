"""The devices and the precision of the host layer's computations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlr.core.platform_config import (
    PlatformConfig,
    read_forced_platform,
    select_platform_config,
)
from jaxlr.host.runtime.fork_guard import check_runtime_not_inherited


@contextmanager
def enable_float64() -> Iterator[None]:
    """Let this thread compute in float64, eagerly and with no mesh, whatever the caller's settings.

    The solver tests for NaN itself, and the host layer's transfers are intended.
    """
    check_runtime_not_inherited()
    with (
        jax.enable_x64(True),
        jax.core.eval_context(),
        jax.set_mesh(None),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        # jax.transfer_guard sets these three, but takes a tenth of a small fit's time.
        jax.transfer_guard_host_to_device("allow"),
        jax.transfer_guard_device_to_device("allow"),
        jax.transfer_guard_device_to_host("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def get_default_device() -> Any:
    setting = jax.config.jax_default_device  # type: ignore[attr-defined]
    return setting if isinstance(setting, jax.Device) else jax.local_devices(backend=setting)[0]


def get_device(*arguments: Any) -> Any:
    """Return the device of the first JAX array among the arguments, or else the default one."""
    for values in arguments:
        if _is_concrete(values):
            return min(values.devices(), key=lambda device: device.id)
    return get_default_device()


def is_accelerator(device: Any) -> bool:
    return bool(device.platform != "cpu")


def get_device_config(device: Any) -> PlatformConfig:
    """Return the solver's configuration for this device, unless the environment forces one."""
    platform = "gpu" if is_accelerator(device) else "cpu"
    return select_platform_config(read_forced_platform() or platform)


def is_sharded(values: Any) -> bool:
    return _is_concrete(values) and len(values.sharding.device_set) > 1


def make_row_sharding(devices: Sequence[Any]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("rows",)), PartitionSpec("rows"))


def read_devices(devices: Any) -> NamedSharding:
    selected = list(devices) if isinstance(devices, Sequence | np.ndarray) else []
    are_local = all(
        device in jax.local_devices(backend=getattr(device, "platform", None))
        for device in selected
    )
    if not selected or not are_local or len(set(selected)) < len(selected):
        raise ValueError(
            f"devices must list different devices from jax.local_devices(), not {devices!r}."
        )
    return make_row_sharding(selected)


def shard_by_rows(X: Any) -> Any:
    """Shard X along its rows only. No data move if it already has that sharding."""
    if not X.is_fully_addressable:
        raise ValueError(
            "X spans several processes. Pass each one's own rows, with distributed=True."
        )
    if X.is_fully_replicated:
        return X.addressable_data(0)
    shards = sorted(X.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    devices = [shard.device for shard in shards]
    if len(X) % len(devices):
        raise ValueError(
            f"X's {len(X)} rows cannot be split among {len(devices)} devices. Pass devices= "
            "and a NumPy X."
        )
    with enable_float64():
        return jax.device_put(X, make_row_sharding(devices))


def is_device_resident(values: Any) -> bool:
    """Return whether `values` is a real-valued JAX array that should stay on its devices."""
    is_on_accelerator = _is_concrete(values) and is_accelerator(get_device(values))
    return (is_on_accelerator or is_sharded(values)) and jnp.isrealobj(values)


def is_on_one_accelerator(*arrays: Any) -> bool:
    if not all(is_device_resident(x) and not is_sharded(x) and x.size for x in arrays):
        return False
    return len({get_device(x) for x in arrays}) == 1


def _is_concrete(values: Any) -> bool:
    return isinstance(values, jax.Array) and not isinstance(values, jax.core.Tracer)
