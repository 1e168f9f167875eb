"""`Family`: a user's own row loss and mean."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxlr.core.families.base import BaseFamily, ResponseType, StepMetrics, compute_weighted_sum
from jaxlr.core.families.traced_function import TracedFunction, trace_function


class MaskedTargets(NamedTuple):
    """The solver sets both arrays to 0 in rows of weight 0, where `loss` need not be finite."""

    y: Array
    presence: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Family(BaseFamily):
    """A family of your own, for the `family` argument.

    Both functions take scalars for one row, and are written in jax.numpy. Each fit reads the
    values that they close over. A fit starts at z = 0, so pass `init` if the loss is not finite
    there. Reuse the same two functions to reuse the compiled solver.

    Args:
        loss: loss(z, y), twice differentiable in the linear predictor z. y is passed as given, as
            a float. Inference treats it as the negative log-likelihood, with a dispersion of 1.
        mean: mean(z), which `predict` returns.
    """

    loss: Callable[[Any, Any], Any]
    mean: Callable[[Any], Any]

    name = "custom"
    title = "Regression with a custom family"
    response_type = ResponseType.REAL
    has_monotonic_mean = False

    def __post_init__(self) -> None:
        for name, function in (("loss", self.loss), ("mean", self.mean)):
            if not callable(function):
                raise TypeError(
                    f"{name} must be a function, but has type {type(function).__name__}. Pass "
                    "Family(loss=lambda z, y: ..., mean=lambda z: ...)."
                )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Family) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash(self._get_key())

    def _get_key(self) -> Hashable:
        return id(self.loss), id(self.mean)  # A callable need not be hashable.

    @property
    def argument(self) -> Any:
        return self

    def freeze(self, dtype: DTypeLike) -> FrozenFamily:
        loss = trace_function("loss", self.loss, 2, dtype)
        mean = trace_function("mean", self.mean, 1, dtype)
        return FrozenFamily(loss=loss, mean=mean, original=self)

    def compute_loss(self, z: Array, targets: MaskedTargets) -> Array:
        is_present = targets.presence > 0
        # Selecting the argument too keeps a NaN derivative of an absent row out of the gradient.
        z = jnp.where(is_present, z, lax.stop_gradient(z))
        return jnp.where(is_present, self.freeze(z.dtype).loss(z, targets.y), 0)

    def compute_mean(self, z: Any) -> Any:
        z = jnp.asarray(z)
        return self.freeze(z.dtype).mean(z)

    def compute_step_metrics(
        self, z: Array, change: Array, targets: MaskedTargets, predictor_scale: Array
    ) -> StepMetrics:
        mean, mean_derivative = jax.jvp(self.compute_mean, (z,), (jnp.ones_like(z),))
        # The second term of the divisor bounds the relative change where the mean crosses 0.
        mean_change = jnp.abs(change) / (jnp.abs(mean / mean_derivative) + predictor_scale / 10)
        size = jnp.fmax(jnp.abs(change) / (predictor_scale + jnp.abs(z)), mean_change)
        return StepMetrics(size, size)

    def compute_saturated_loss(self, y: Any) -> Any:
        return y.__array_namespace__().full(y.shape, jnp.nan)

    def estimate_predictor_scale(self, y: Array, offset: Array | None, weights: Array) -> Array:
        """Return the size of a row's Newton step from z = 0, but at most 1."""
        targets, zeros = MaskedTargets(y, weights), jnp.zeros_like(y)
        gradient = jax.grad(lambda z: jnp.sum(self.compute_loss(z, targets)))
        derivatives = jax.jvp(gradient, (zeros,), (jnp.ones_like(y),))
        gradient_size, curvature = (
            compute_weighted_sum(jnp.abs(each), weights) for each in derivatives
        )
        return jnp.where(
            (gradient_size > 0) & (gradient_size < curvature), gradient_size / curvature, 1
        )

    def encode_targets(
        self,
        y: Array,
        offset: Array | None,
        offset_center: Array,
        absent_classes: Array | None = None,
    ) -> tuple[MaskedTargets, Array]:
        _, offset = super().encode_targets(y, offset, offset_center)
        return MaskedTargets(y, jnp.ones_like(y)), offset


@dataclass(frozen=True, kw_only=True, eq=False)
class FrozenFamily(Family):
    """A `Family` as it was at the start of a fit, for one dtype."""

    loss: TracedFunction
    mean: TracedFunction
    original: Family = field(repr=False)

    def _get_key(self) -> Hashable:
        return self.loss.key, self.mean.key

    @property
    def argument(self) -> Any:
        return self.original

    def freeze(self, dtype: DTypeLike) -> FrozenFamily:
        return self

    def detach(self) -> Self:
        return replace(self, loss=self.loss.detach(), mean=self.mean.detach())
