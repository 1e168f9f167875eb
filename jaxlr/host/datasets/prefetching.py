"""The thread that reads a batch source, under the settings of the caller of `fit_batches`."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from typing import Any, NamedTuple

import jax


class ThreadSettings(NamedTuple):
    """A snapshot of thread-local state, which a new thread does not inherit."""

    jax_options: list[tuple[Callable[[Any], Any], Any]]  # A context manager and its argument.
    context: Context  # Holds np.errstate, among others.

    @classmethod
    def capture(cls) -> ThreadSettings:
        """Record every option that has a context manager in `jax`, such as `jax.enable_x64`."""
        with jax.core.eval_context():  # get_mesh raises inside jit.
            options: list[Any] = [(jax.set_mesh, jax.sharding.get_mesh())]
        for name, value in jax.config.values.items():
            manager = vars(jax).get(name.removeprefix("jax_"))
            if isinstance(manager, type(jax.enable_x64)) or manager is jax.disable_jit:
                options.append((manager, value))
        return cls(options, copy_context())

    def apply_to[T](self, items: Generator[T]) -> Generator[T]:
        """Yield `items` under the JAX options. Run and close the result on a single thread."""
        with ExitStack() as stack:
            for manager, value in self.jax_options:
                stack.enter_context(manager(value))
            yield from items


def prefetch[T](items: Generator[T], settings: ThreadSettings, item_count: int) -> Generator[T]:
    """Yield `items`, which a new thread produces up to `item_count` items in advance.

    The generator starts and ends on that thread, so it may hold thread-local state across a yield.
    """
    context, items = settings.context.copy(), settings.apply_to(items)
    reader = ThreadPoolExecutor(1, "jaxlr-reader")

    def request_item() -> Future[T]:
        return reader.submit(context.run, next, items)

    pending = deque(request_item() for _ in range(item_count))
    try:
        while not isinstance(pending[0].exception(), StopIteration):
            item = pending.popleft().result()
            pending.append(request_item())
            yield item
    finally:
        for future in reversed(pending):
            future.cancel()
        with suppress(RuntimeError):  # The interpreter is shutting down.
            reader.submit(context.run, items.close)
        reader.shutdown(wait=False)
