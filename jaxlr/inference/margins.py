"""Average marginal effects, and their gradients in theta for the delta method."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlr.core.arrays import dot
from jaxlr.core.families.base import BaseFamily
from jaxlr.core.objective import apply_coefficients
from jaxlr.formula.recipe import FormulaSource
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.fitting.column_padding import ColumnPadding
from jaxlr.host.runtime.compilation import CompiledFunction
from jaxlr.host.runtime.devices import enable_float64
from jaxlr.host.runtime.shape_buckets import round_up_to_column_bucket
from jaxlr.host.validation.arrays import BoolArray, FloatArray, iterate_row_chunks
from jaxlr.host.validation.features import FeatureMatrix
from jaxlr.inference.estimability import NullSpace, warn_not_estimable
from jaxlr.inference.estimates import Estimates
from jaxlr.inference.padding import choose_padded_length, pad_with_last_row
from jaxlr.inference.summary import prefix_class_labels
from jaxlr.inference.training_data import TrainingData
lazy from jaxlr.formula.perturbation import build_perturbations


class Effect(NamedTuple):
    """The effect on each entry of the mean, which has one entry or one for each class."""

    value: Any
    gradient: Any  # Its last axes have the layout of theta.

    def mask_unless(self, is_estimable: bool) -> Effect:
        return self if is_estimable else self._replace(value=self.value * np.nan)


class EffectRows(NamedTuple):
    """A chunk of rows. Over all chunks, the weights sum to 1."""

    X: Any
    dX: Any  # The change in X, or its derivative. It is None for the effects of single columns.
    weights: Any
    offset: Any


def _sum_effect(
    family: BaseFamily,
    theta: Array,
    rows: EffectRows,
    is_discrete: Array,
    compute_changes: Callable[[Array], tuple[Array, Array]],
) -> Effect:
    """Sum the change in the mean for a change in X @ coef, or the derivative along that change.

    `compute_changes` maps coef to the shift from X @ coef to the baseline, and that change.
    """
    layout = family.layout

    def compute_value(theta: Array) -> Array:
        shift, change = compute_changes(layout.get_coefficients(theta))
        z = apply_coefficients(theta, rows.X, layout)
        z += layout.expand_row_values(rows.offset + shift)
        change = jnp.broadcast_to(layout.expand_row_values(change), z.shape)
        mean, derivative = jax.jvp(family.compute_mean, (z,), (change,))
        # For a derivative, the mean at z + change can overflow and make the gradient NaN.
        difference = family.compute_mean(z + jnp.where(is_discrete, change, 0)) - mean
        return jnp.atleast_1d(dot(rows.weights, jnp.where(is_discrete, difference, derivative)))

    return Effect(compute_value(theta), jax.jacrev(compute_value)(theta))


def _sum_column_effects(
    family: BaseFamily, theta: Array, rows: EffectRows, discrete_mask: Array
) -> Effect:
    """Return the effect of each column on a leading axis. A discrete one changes from 0 to 1."""

    def sum_for_column(index: Array) -> Effect:
        def compute_changes(coef: Array) -> tuple[Array, Array]:
            shift = -jnp.tensordot(rows.X[:, index] * discrete_mask[index], coef[..., index], 0)
            return shift, coef[..., index]

        return _sum_effect(family, theta, rows, discrete_mask[index], compute_changes)

    return lax.map(sum_for_column, jnp.arange(rows.X.shape[1]))


def _sum_perturbation_effect(
    family: BaseFamily, theta: Array, rows: EffectRows, is_discrete: Array
) -> Effect:
    def compute_changes(coef: Array) -> tuple[Array, Array]:
        return jnp.zeros((), coef.dtype), dot(rows.dX, coef.T)

    return _sum_effect(family, theta, rows, is_discrete, compute_changes)


_column_program = CompiledFunction(_sum_column_effects, static_argnums=(0,))
_perturbation_program = CompiledFunction(_sum_perturbation_effect, static_argnums=(0,))


def _average_effect(
    program: CompiledFunction,
    training: TrainingData,
    is_discrete: Any,
    X: FeatureMatrix,
    dX: FloatArray | None = None,
) -> Effect:
    """Run `program` on chunks of the rows of positive weight, and sum the results."""
    dataset, theta = training.dataset, training.theta
    weights, offset = dataset.row_weights / training.total_weight, dataset.offset
    offset = np.zeros((len(weights), *theta.shape[:-1])) if offset is None else offset
    active_rows = None if dataset.active_mask is None else np.flatnonzero(dataset.active_mask)
    column_count, family = X.column_count, training.spec.family
    padded_count = round_up_to_column_bucket(X.row_count, column_count, family.predictor_count)
    # On more data, the effects of the padding would take longer than a compilation.
    padding = ColumnPadding(padded_count - column_count if dataset.is_small else 0)
    is_discrete = padding.pad(is_discrete) if dX is None else is_discrete
    chunk_effects = []
    for chunk in iterate_row_chunks(dataset.row_count, theta.size):
        indices = chunk if active_rows is None else active_rows[chunk]
        length = choose_padded_length(len(weights), chunk)
        rows = EffectRows(
            X=padding.pad(pad_with_last_row(X.get_dense_block(indices), length)),
            dX=None if dX is None else padding.pad(pad_with_last_row(dX[indices], length)),
            weights=np.pad(weights[indices], (0, length - len(weights[indices]))),
            offset=pad_with_last_row(offset[indices], length),
        )
        with enable_float64():
            effect = program(family, padding.pad(theta), rows, is_discrete)
            chunk_effects.append(jax.device_get(effect))
    value, gradient = (np.sum(terms, axis=0) for terms in zip(*chunk_effects, strict=True))
    return Effect(value, padding.trim(gradient))


def compute_marginal_effects(
    training: TrainingData,
    null_space: NullSpace,
    covariance_factor: FloatArray,
    residual_df: float | None,
    variables: Sequence[str] | None,
    discrete: bool,
) -> Estimates:
    if training.dataset.X.encoding is not None:
        raise ValueError(
            "marginal_effects must change all the levels of a factor together, which it cannot do "
            "after jaxlr.fit on categorical columns. Fit the same model with fit_formula."
        )
    source = training.source
    model_variables = training.column_names if source is None else source.design_spec.variables
    requested = model_variables if variables is None else np.atleast_1d(variables).tolist()
    if not requested or not set(requested) <= set(model_variables):
        raise ValueError(
            f"variables must be a non-empty subset of the model's variables, {model_variables}, "
            f"but variables={variables!r}."
        )
    if source is None:
        column_effects = dict(_iterate_column_effects(training, null_space, discrete))
        effects = {name: column_effects[name] for name in requested}
    else:
        effects = dict(_iterate_variable_effects(training, null_space, source, requested, discrete))
    if len(training.aliased) and (
        nan_names := [name for name, effect in effects.items() if np.isnan(effect.value).any()]
    ):
        warn_not_estimable("effect", nan_names, null_space)

    # If the mean is a vector, the effects are grouped by class, and include the first class.
    values, gradients = (np.swapaxes(field, 0, 1) for field in zip(*effects.values(), strict=True))
    names = list(effects)
    if training.spec.family.predictor_shape:
        names = prefix_class_labels(names, training.dataset.classes)
    factor = gradients.reshape(len(names), -1) @ covariance_factor.reshape(training.theta.size, -1)
    return Estimates(names, values.ravel(), factor, residual_df, np.isnan(values.ravel()))


def _iterate_variable_effects(
    training: TrainingData,
    null_space: NullSpace,
    source: FormulaSource,
    variables: list[str],
    discrete: bool,
) -> Iterator[tuple[str, Effect]]:
    """Yield the effect of each variable of a formula, or of each level but the reference."""
    training_X = training.dataset.X.get_dense_block(slice(None))
    for variable in variables:
        perturbations = build_perturbations(source, variable, training_X, discrete)
        for name, X, dX, is_discrete in perturbations:
            effect = _average_effect(
                _perturbation_program, training, is_discrete, FeatureMatrix(X, None), dX
            )
            yield name, effect.mask_unless(_is_effect_estimable(training, null_space, X, dX))


def _is_effect_estimable(
    training: TrainingData, null_space: NullSpace, X: FloatArray, dX: FloatArray
) -> bool:
    """Test the average change in the mean from X to X + dX, or its derivative along dX."""
    if len(training.aliased) == 0:
        return True
    weights = training.dataset.row_weights
    if training.spec.family.is_quadratic:  # The effect is linear in theta.
        return null_space.is_change_estimable(dX, weights)
    is_changed = (weights > 0) & dX.any(axis=1)
    return not is_changed.any() or (
        null_space.is_change_estimable(dX[is_changed])
        and bool(null_space.find_estimable_rows(FeatureMatrix(X[is_changed], None)).all())
    )


def _iterate_column_effects(
    training: TrainingData, null_space: NullSpace, discrete: bool
) -> Iterator[tuple[str, Effect]]:
    """Yield the effect of each column. With `discrete`, that of a 0/1 column is a difference."""
    discrete_mask = _find_indicator_columns(training.dataset) & discrete
    effects = _average_effect(_column_program, training, discrete_mask, training.dataset.X)
    for index, name in enumerate(training.column_names):
        effect = Effect(effects.value[index], effects.gradient[index])
        yield name, effect.mask_unless(not null_space.basis[index + 1].any())


def _find_indicator_columns(dataset: Dataset) -> BoolArray:
    mask, weights = np.ones(dataset.X.column_count, bool), dataset.row_weights
    for rows in iterate_row_chunks(dataset.X.row_count, dataset.X.column_count):
        values = dataset.X.get_dense_block(rows)[weights[rows] > 0]
        mask &= np.all((values == 0) | (values == 1), axis=0)
    return mask
