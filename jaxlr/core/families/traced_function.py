"""A snapshot of a user's scalar function, including the values that it closes over."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal
from jax.typing import DTypeLike


@dataclass(frozen=True, eq=False)
class TracedFunction:
    """Programs are cached by `key`, so it changes whenever a captured value does.

    Attributes:
        function: The original. This reference keeps its id, which is part of `key`, unique.
    """

    function: Callable[..., Any]
    jaxpr: Any
    constants: tuple[Any, ...]
    key: Hashable
    captures_array: bool

    def __call__(self, *arguments: Array) -> Array:
        """Apply the function to each element of `arguments`, which have one shape."""
        return jnp.vectorize(lambda *row: jax.core.eval_jaxpr(self.jaxpr, self.constants, *row)[0])(
            *arguments
        )

    def detach(self) -> Self:
        """Return a copy with no derivatives in the captured values."""
        return replace(self, constants=lax.stop_gradient(self.constants))


def trace_function(
    name: str, function: Callable[..., Any], argument_count: int, dtype: DTypeLike
) -> TracedFunction:
    """`name` is the argument of `Family` that `function` was passed as."""

    def apply_to_row(*values: Array) -> Array:  # A new function, which JAX's trace cache lacks.
        try:
            result = jnp.asarray(function(*values))
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"Family's {name} cannot be traced by JAX ({type(error).__name__}). Write it in "
                "jax.numpy, with jnp.where in place of an if statement."
            ) from error
        if result.shape != () or not jnp.issubdtype(result.dtype, jnp.floating):
            raise TypeError(
                f"Family's {name} must return one real floating-point scalar for a row, but "
                f"returned {result.dtype} with shape {result.shape}."
            )
        return result.astype(dtype)

    arguments = [jax.ShapeDtypeStruct((), dtype)] * argument_count
    traced = complete = jax.make_jaxpr(apply_to_row)(*arguments)
    text = str(traced.jaxpr)
    if "custom_" in text:  # A custom derivative rule is traced only by differentiation.
        differentiate = jax.grad if "custom_vjp" in text else jax.jacfwd
        complete = jax.make_jaxpr(jax.jacfwd(differentiate(apply_to_row)))(*arguments)
        text = str(complete.jaxpr)
    values = list(_iterate_captured_values(complete))
    value_keys = (
        id(value) if isinstance(value, jax.core.Tracer) else np.asarray(value).tobytes()
        for value in values
    )
    # A NumPy constant can be a view of the caller's mutable array.
    constants = tuple(x if isinstance(x, jax.Array) else np.array(x) for x in traced.consts)
    captures_array = any(np.size(value) > 1 for value in values)
    key = id(function), text, *value_keys
    # JAX reuses its conversion of a NumPy array, even a modified one, while a jaxpr refers to it.
    return TracedFunction(function, traced.with_consts(constants), constants, key, captures_array)


def _iterate_captured_values(node: Any) -> Iterator[Any]:
    """Yield the constants and literals of a jaxpr, and of those that its equations call."""
    if isinstance(node, tuple | list):
        for item in node:
            yield from _iterate_captured_values(item)
    elif isinstance(node, Literal):
        yield node.val
    elif hasattr(node, "eqns"):
        yield from getattr(node, "consts", ())
        yield from _iterate_captured_values(getattr(node, "jaxpr", node).outvars)
        for equation in node.eqns:
            yield from _iterate_captured_values([*equation.invars, *equation.params.values()])
