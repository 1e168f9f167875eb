"""Compiling the host layer's programs, and reusing their executables in later processes."""

import functools
import math
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.extend.backend import register_backend_cache

from jaxlr.host.runtime import executable_store
from jaxlr.host.runtime.devices import get_default_device
from jaxlr.host.runtime.executable_key import Signature, compute_key, is_source_unchanged
from jaxlr.host.runtime.thread_pool import is_thread_count_restricted

# Compile time is proportional to the kernel count. The first of these passes emits three kernels
# for each small sum, and the second emits one for each small operation that it hoists from a loop.
_SKIPPED_PASSES = "tree_reduction_rewriter,while-loop-invariant-code-motion"
OPTIONS: dict[str, Any] = {
    "xla_disable_hlo_passes": _SKIPPED_PASSES,
    # cuBLAS takes any shape. XLA's own kernels copy X to pad it, and are tuned by compiling many.
    "xla_gpu_enable_triton_gemm": False,
}

# XLA rejects an unknown option, and any later release may remove this experimental one.
if jax.__version_info__ <= (0, 12, 2):
    # Eigen forms X' D X in 70% of YNNPACK's time, and XLA's own short sums start sooner.
    OPTIONS["xla_cpu_experimental_ynn_fusion_type"] = ""

# For programs of which every core runs a copy.
ONE_CORE_OPTIONS = OPTIONS | {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": f"{_SKIPPED_PASSES},cpu-parallel-task-assigner",
}

# Each executable for a CPU holds up to about 12 MB and 200 of the process's memory mappings.
MAX_LOADED_EXECUTABLES = 128
# LLVM's higher levels add a fifth to the compile time, and save up to a tenth of the run time.
_MIN_ELEMENTS_TO_OPTIMIZE = 5_000_000
_NUMPY_TYPES = (np.ndarray, np.generic)
_JAX_CACHE_HIT_EVENT = "/jax/compilation_cache/cache_hits"

type _CompileListener = Callable[[Any], None]


@dataclass
class _CacheEntry:
    executable: Any = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@functools.lru_cache(MAX_LOADED_EXECUTABLES)
def _get_cache_entry(program: CompiledFunction, signature: Signature) -> _CacheEntry:
    return _CacheEntry()


register_backend_cache(_get_cache_entry, "jaxlr's executables")  # For jax.clear_caches.


class CompiledFunction:
    """A jitted function whose executables for a single device are stored on disk.

    The key is made before tracing, so a later process neither traces nor compiles. Arguments are
    positional, and are not part of an executable.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static_argnums: tuple[int, ...] = (),
        options: dict[str, Any] = OPTIONS,
        donates_first_argument: bool = False,
    ) -> None:
        self._function, self._static_argnums, self._options = function, static_argnums, options
        self._donate_argnums = (0,) if donates_first_argument else ()
        self._sharded_function = jax.jit(
            function, static_argnums=static_argnums, compiler_options=options
        )
        self.lower = self._sharded_function.lower

    def __call__(self, *arguments: Any, on_compile: _CompileListener | None = None) -> Any:
        """`on_compile` receives the shapes of the result, if the call is about to compile."""
        leaves, signature = self._describe_call(arguments)
        if signature is None:
            return self._sharded_function(*arguments)
        return self._get_executable(signature, on_compile)(*leaves)

    def prepare(self, *arguments: Any) -> None:
        """Load or compile the executable. Any array can be a `jax.ShapeDtypeStruct`."""
        if (signature := self._describe_call(arguments)[1]) is not None:
            self._get_executable(signature, None)

    def _describe_call(self, arguments: tuple[Any, ...]) -> tuple[list[Any], Signature | None]:
        """Return the leaves of the traced arguments, and no signature if they span devices."""
        operands = list(arguments)
        for index in self._static_argnums:
            operands[index] = None
        leaves, structure = jax.tree.flatten(operands)
        # Most leaves share one sharding object, whose hash is slow.
        shardings = {id(x.sharding): x.sharding for x in leaves if isinstance(x, jax.Array)}
        devices = {device for sharding in shardings.values() for device in sharding.device_set}
        if len(devices) > 1:
            return leaves, None
        return leaves, Signature(
            constants=tuple([arguments[index] for index in self._static_argnums]),
            structure=structure,
            types=tuple(map(_describe_leaf, leaves)),
            device=devices.pop() if devices else get_default_device(),
            uses_one_core=is_thread_count_restricted(),
            is_optimized=not jax.config.read("jax_disable_most_optimizations"),
        )

    def _get_executable(self, signature: Signature, on_compile: _CompileListener | None) -> Any:
        entry = _get_cache_entry(self, signature)
        with entry.lock:
            if entry.executable is None:
                entry.executable = self._load_or_compile(signature, on_compile)
        return entry.executable

    def _load_or_compile(self, signature: Signature, on_compile: _CompileListener | None) -> Any:
        name = f"{self._function.__module__}.{self._function.__qualname__}"
        key = compute_key(name, signature)
        if key and (content := executable_store.read_entry(key)):
            with suppress(Exception):  # For example, the driver has changed.
                return _deserialize(content, signature.device)
        lowered = self._lower_flat_function(signature)
        if on_compile is not None:
            on_compile(lowered.out_info)
        executable, is_serializable = _compile(lowered)
        if key and is_serializable:
            with suppress(Exception):  # The executable is usable even if it cannot be serialized.
                if is_source_unchanged():
                    content = pickle.dumps(serialize_executable.serialize(executable))
                    executable_store.write_entry(key, content)
        return executable

    def _select_options(self, signature: Signature) -> dict[str, Any]:
        options = ONE_CORE_OPTIONS if signature.uses_one_core else self._options
        if signature.device.platform != "cpu" or not signature.is_optimized:
            return options
        if sum(math.prod(shape) for shape, _, _ in signature.types) >= _MIN_ELEMENTS_TO_OPTIMIZE:
            return options
        return options | {"xla_backend_optimization_level": 1}

    def _lower_flat_function(self, signature: Signature) -> Any:
        # JAX's caches refer weakly to a function, so this one takes its entries with it.
        def call_function(*leaves: Any) -> Any:
            arguments = signature.structure.unflatten(leaves)
            for index, value in zip(self._static_argnums, signature.constants, strict=True):
                arguments[index] = value
            return self._function(*arguments)

        call_function.__name__ = self._function.__name__
        jitted = jax.jit(
            call_function,
            donate_argnums=self._donate_argnums,
            compiler_options=self._select_options(signature),
        )
        types = [
            jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak)
            for shape, dtype, is_weak in signature.types
        ]
        with jax.default_device(signature.device):
            return jitted.lower(*types)


def _describe_leaf(leaf: Any) -> tuple[tuple[int, ...], Any, bool]:
    if isinstance(leaf, _NUMPY_TYPES):  # jax.typeof is ten times slower for these.
        return leaf.shape, leaf.dtype, False
    leaf_type = getattr(leaf, "aval", None) or jax.typeof(leaf)
    return leaf_type.shape, leaf_type.dtype, leaf_type.weak_type


def _compile(lowered: Any) -> tuple[Any, bool]:
    """Return the executable, and whether it may be serialized.

    One that came from JAX's persistent cache serializes without its machine code.
    """
    events: list[str] = []

    def record_event(event: str, **_: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_listener(record_event)
    try:
        return lowered.compile(), _JAX_CACHE_HIT_EVENT not in events
    finally:
        jax.monitoring.unregister_event_listener(record_event)


def _deserialize(content: bytes, device: Any) -> Any:
    if b"lapack_" in content:
        _initialize_lapack(device)
    serialized, in_tree, out_tree = pickle.loads(content)
    return serialize_executable.deserialize_and_load(
        serialized, in_tree, out_tree, device.client, [device]
    )


@functools.cache
def _initialize_lapack(device: Any) -> None:
    """JAX finds LAPACK's functions when it lowers a call. Until then, a call crashes."""
    with jax.default_device(device):
        jax.jit(jax.lax.linalg.cholesky).lower(np.ones((1, 1), np.float32))
