"""Connected components of a multinomial model's classes.

A row connects the classes that its offset does not mask. Adding a constant to the scores of one
component changes no probability, so one class of each component has fixed parameters.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import dot
from jaxlr.core.families.multinomial import ClassTargets, is_unmasked


class ClassComponents(NamedTuple):
    first_classes: Array  # For each class, the smallest class index in its component.

    @property
    def is_first(self) -> Array:
        return self.first_classes == jnp.arange(len(self.first_classes))

    def find_unidentified(self, penalized_mask: Array) -> Array:
        """Mark the unpenalized parameters of each component's first class.

        `penalized_mask` has a row for each entry of z, which can omit class 0.
        """
        return self.is_first[-len(penalized_mask) :, None] & ~penalized_mask

    def drop_redundant(self, active_mask: Array, has_l2: Array) -> Array:
        """Deactivate a component's first class in each column where L1 leaves all of it active."""
        is_same_component = self.first_classes[:, None] == self.first_classes[None]
        inactive_counts = dot(*(x.astype(jnp.float32) for x in (is_same_component, ~active_mask)))
        return active_mask & ~((inactive_counts == 0) & ~has_l2[None] & self.is_first[:, None])


def find_class_components(
    class_count: int, targets: ClassTargets | None, weights: Array, absent_classes: Array | None
) -> ClassComponents:
    """`targets` is None if there is no offset. Then only each absent class is disconnected."""
    indices = jnp.arange(class_count, dtype=jnp.int32)
    if targets is None:
        is_absent = jnp.zeros(class_count, bool) if absent_classes is None else absent_classes
        first_present = jnp.argmin(is_absent).astype(jnp.int32)
        return ClassComponents(jnp.where(is_absent, indices, first_present))
    indicators = (is_unmasked(targets) & (weights > 0)[:, None]).astype(jnp.float32)
    is_adjacent = dot(indicators.T, indicators) > 0

    def merge_neighbors(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        labels = carry[0]
        merged = jnp.min(jnp.where(is_adjacent, labels[None], labels[:, None]), axis=1)
        return merged, jnp.any(merged != labels)

    initial = (indices, jnp.ones((), bool))
    return ClassComponents(lax.while_loop(lambda carry: carry[1], merge_neighbors, initial)[0])
