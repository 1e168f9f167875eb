"""Softmax regression, with a score for each class."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.families.base import BaseFamily, ResponseType, StepMetrics
from jaxlr.core.families.special import compute_softmax, get_special_functions

# An offset of -inf is replaced by this, so that its product with a proportion of 0 is 0.
_MASK_OFFSET = -1e30
# An offset this far below the largest in its row counts as a mask, unless the class is observed.
MASK_THRESHOLD = -1e4


class ClassTargets(NamedTuple):
    """The second argument of the multinomial loss. Each array has an entry for each class.

    The offset is added to the scores. In z, one masked class would change every entry.
    """

    proportions: Array
    offset: Array | None


@dataclass(frozen=True)
class Multinomial(BaseFamily):
    """Adding a constant to all scores changes no probability, so z omits one entry.

    Attributes:
        is_overparameterized: Whether z has an entry for every class. An L1 penalty applies to the
            scores themselves, and requires this.
    """

    class_count: int = 0
    is_overparameterized: bool = False

    name = "multinomial"
    title = "Multinomial logistic regression"
    response_type = ResponseType.NOMINAL
    y_range = (0, 1)
    predictor_scale = 2.0
    has_log_odds = True
    is_convex = True

    def compute_loss(self, z: Array, targets: ClassTargets) -> Array:
        # Omitting the top class from the sum preserves the curvature that logsumexp rounds to 0.
        scores = self._add_class_offsets(z, targets)
        is_top = _find_top_class(scores)
        gaps = _subtract_top_value(scores, is_top)
        log_partition = jnp.log1p(jnp.sum(jnp.where(is_top, 0, jnp.exp(gaps)), -1))
        return log_partition - jnp.sum(targets.proportions * gaps, -1)

    def compute_mean(self, z: Any) -> Any:
        return compute_softmax(z)

    def compute_step_metrics(
        self, z: Array, change: Array, targets: ClassTargets, predictor_scale: Array
    ) -> StepMetrics:
        scores, change = self._add_class_offsets(z, targets), self.expand_scores(change)
        is_top = _find_top_class(scores)
        size = jnp.abs(_subtract_top_value(change, is_top))
        size /= predictor_scale - _subtract_top_value(scores, is_top)
        max_change = jnp.max(jnp.where(is_unmasked(targets), change, -jnp.inf), -1)
        min_observed_change = jnp.min(jnp.where(targets.proportions > 0, change, jnp.inf), -1)
        return StepMetrics(size, (max_change - min_observed_change) / predictor_scale)

    def compute_saturated_loss(self, y: Any) -> Any:
        if y.ndim == 1:
            return super().compute_saturated_loss(y)
        return get_special_functions(y).entr(y).sum(axis=-1)

    def specialize(self, class_count: int, has_l1: bool) -> Self:
        return replace(self, class_count=class_count, is_overparameterized=has_l1)

    @property
    def predictor_shape(self) -> tuple[int, ...]:
        return (self.predictor_count,)

    @property
    def predictor_count(self) -> int:
        return self.class_count if self.is_overparameterized else self.class_count - 1

    @property
    def score_count(self) -> int:
        return self.class_count

    def expand_scores(self, z: Array) -> Array:
        """Return scores that, once centered, have the norm of z, and so the same L2 penalty."""
        if z.shape[-1] == self.class_count:
            return z
        first = jnp.sum(z, -1, keepdims=True) / -(math.sqrt(self.class_count) + 1)
        return jnp.concatenate([first, z], -1)

    def reduce_scores(self, scores: Array) -> Array:
        if self.is_overparameterized:
            return scores
        first, others, root = scores[..., :1], scores[..., 1:], math.sqrt(self.class_count)
        return others - (first + jnp.sum(others, -1, keepdims=True) / (root + 1)) / root

    def estimate_intercept(self, y: Array, offset: Array | None, weights: Array) -> Array:
        """Cancel each class's maximum offset. Its median can be the value of a mask."""
        if offset is None:
            return super().estimate_intercept(y, offset, weights)
        maxima = jnp.max(jnp.where(weights[:, None] > 0, subtract_row_max(offset), -jnp.inf), 0)
        return -self.reduce_scores(jnp.where(maxima > MASK_THRESHOLD, maxima, 0))

    def find_valid_responses(self, y: Array) -> Array:
        return super().find_valid_responses(y) & (jnp.abs(jnp.sum(y, 1, keepdims=True) - 1) < 1e-5)

    def encode_targets(
        self,
        y: Array,
        offset: Array | None,
        offset_center: Array,
        absent_classes: Array | None = None,
    ) -> tuple[ClassTargets, Array]:
        if y.ndim == 1:
            y = (y[:, None] == jnp.arange(self.class_count, dtype=y.dtype)[None]).astype(y.dtype)
        if offset is not None:
            y = jnp.where(jnp.isneginf(offset) & (y > 0), jnp.nan, y)
            offset = subtract_row_max(offset) - self.expand_scores(offset_center)[None]
            offset = jnp.maximum(offset, _MASK_OFFSET)
        if absent_classes is not None:
            unmasked = jnp.zeros_like(y) if offset is None else offset
            offset = jnp.where(absent_classes[None], _MASK_OFFSET, unmasked)
        return ClassTargets(y, offset), jnp.zeros((len(y), self.predictor_count), y.dtype)

    def clear_target_offsets(self, targets: ClassTargets, condition: Array | bool) -> ClassTargets:
        if targets.offset is None:
            return targets
        is_cleared = condition & is_unmasked(targets)
        return targets._replace(offset=jnp.where(is_cleared, 0, targets.offset))

    def _add_class_offsets(self, z: Array, targets: ClassTargets) -> Array:
        scores = self.expand_scores(z)
        return scores if targets.offset is None else scores + targets.offset


def subtract_row_max(offset: Array) -> Array:
    """Remove the constant of each row of class offsets, which changes no probability."""
    return offset - lax.stop_gradient(jnp.max(offset, -1, keepdims=True))


def is_unmasked(targets: ClassTargets) -> Array:
    if targets.offset is None:
        return jnp.ones_like(targets.proportions, bool)
    return (targets.offset > MASK_THRESHOLD) | (targets.proportions > 0)


def _find_top_class(scores: Array) -> Array:
    indices = jnp.broadcast_to(jnp.arange(scores.shape[-1]), scores.shape)
    return indices == jnp.argmax(scores, -1, keepdims=True)


def _subtract_top_value(values: Array, is_top: Array) -> Array:
    return jnp.where(is_top, 0, values - jnp.sum(jnp.where(is_top, values, 0), -1, keepdims=True))
