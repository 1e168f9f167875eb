"""The rows that determine which classes a multinomial offset connects.

The solver derives `ClassComponents` from the sample, and fixes parameters in each component. The
sample must therefore connect the same classes as all rows do.
"""

import numpy as np

from jaxlr.core.families.multinomial import MASK_THRESHOLD
from jaxlr.host.datasets.batch import Batch
from jaxlr.host.validation.arrays import IndexArray


class ClassLinks:
    """Keeps the first row that masks a class, and each row that merges two components."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self._components: IndexArray | None = None
        self._has_mask = False

    def add_batch(self, batch: Batch) -> None:
        if batch.offset is None or batch.offset.ndim == 1:
            return
        if self._components is None:
            self._components = np.arange(batch.offset.shape[1])
        components, rows = self._components, np.flatnonzero(batch.weights > 0)
        offset = batch.offset[rows]
        is_unmasked = offset > offset.max(axis=1, keepdims=True) + MASK_THRESHOLD
        selected = []
        if not self._has_mask and not is_unmasked.all():
            self._has_mask = True
            selected.append(np.argmin(is_unmasked.all(axis=1)))
        while True:
            first_components = components[np.argmax(is_unmasked, axis=1)]
            is_link = (is_unmasked & (components != first_components[:, None])).any(axis=1)
            if not is_link.any():
                break
            selected.append(np.argmax(is_link))
            linked = components[is_unmasked[selected[-1]]]
            components[np.isin(components, linked)] = linked.min()
        if selected:
            self.batches.append(batch.take_rows(rows[np.unique(selected)]))
