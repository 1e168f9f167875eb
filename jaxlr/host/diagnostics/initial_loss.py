"""The check that names a row whose y is outside the domain of a loss with no stated range."""

import jax.numpy as jnp
import numpy as np

from jaxlr.host.datasets.base import Dataset
from jaxlr.host.diagnostics.margin_constraints import has_margin_constraints
from jaxlr.host.model_spec import ModelSpec


def check_initial_loss(dataset: Dataset, spec: ModelSpec) -> None:
    """Raise if some row's loss is not finite at the start. Call with 64-bit types enabled."""
    family, theta = spec.family, spec.build_initial_theta()
    if has_margin_constraints(family) or family.is_quadratic:  # The range of y was validated.
        return

    def find_invalid_row(partition: Dataset) -> tuple[int, tuple[int, float, float] | None]:
        y, z = partition.y, partition.compute_linear_predictor(theta, spec.layout)
        targets, _ = family.encode_targets(jnp.asarray(y, float), None, jnp.zeros(()))
        losses = np.asarray(family.compute_loss(jnp.asarray(z), targets))
        rows = np.flatnonzero(~np.isfinite(losses) & (partition.row_weights > 0))
        return len(y), (int(rows[0]), y[rows[0]], z[rows[0]]) if len(rows) else None

    first_row = 0
    for row_count, invalid in dataset.map_partitions(find_invalid_row):
        if invalid is not None:
            row, y, z = invalid
            raise ValueError(
                f"The family's loss is not finite in row {first_row + row}, where y is {y:g} and "
                f"the initial z is {z:g}. Correct that y if it is outside the domain of the loss, "
                "or pass an init at which the loss is finite."
            )
        first_row += row_count
