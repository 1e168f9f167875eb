"""The standard errors of the fits of `fit_many`, for a family whose z is a scalar."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxlr.core.arrays import dot
from jaxlr.core.families.base import ResponseType
from jaxlr.core.solve_many import StackedEstimates, StackedFitOptions
from jaxlr.host.errors import format_value
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.compilation import CompiledFunction
from jaxlr.host.validation.arrays import FloatArray
from jaxlr.host.validation.stacked_arguments import StackedArguments
from jaxlr.host.validation.weights import (
    check_counts,
    classify_weights,
    format_ambiguous_weights_message,
    select_default_covariance,
)
from jaxlr.inference.distributions import estimate_dispersion


class StackedCovariance(NamedTuple):
    kind: str | None  # None if there are no standard errors.
    counts: bool = False
    error_message: str = ""  # Why `kind` is None.


def select_stacked_covariance(
    stacked: StackedArguments, spec: ModelSpec, cov: str | None, counts: bool
) -> StackedCovariance:
    if cov not in (None, "model", "hc0", "hc1"):
        raise ValueError(
            f'cov must be "model", "hc0", "hc1" or None, not {format_value(cov)}. For "hc3" and '
            '"cluster", call jaxlr.fit in a loop.'
        )
    if not spec.unpenalized_mask.all():
        message = (
            "Penalized estimates are biased, so they have no standard errors or p-values. Fit "
            "with l2=0 and l1=0."
        )
    else:
        weight_kind = classify_weights(stacked.arrays.get("weights"))
        check_counts(weight_kind, counts)
        kind = cov or select_default_covariance(weight_kind, counts)
        if kind is None:
            message = format_ambiguous_weights_message("fit_many")
        elif spec.family.is_firth and kind != "model":
            message = (
                "firth=True has no robust covariance, which cov or non-integer weights request. "
                'Pass cov="model" if the weights are precisions.'
            )
        else:
            return StackedCovariance(kind, bool(counts))
    if cov is not None:
        raise ValueError(message)
    return StackedCovariance(None, error_message=message)


def compute_stacked_stderr(
    estimates: StackedEstimates,
    stacked: StackedArguments,
    spec: ModelSpec,
    covariance: StackedCovariance,
    weight_scale: FloatArray,
) -> tuple[FloatArray, FloatArray | None]:
    """Return standard errors, and the residual degrees of freedom if they estimate a dispersion."""
    _, variances, cost, total_weight, _, _ = map(np.asarray, estimates)
    arrays, has_dispersion = stacked.arrays, spec.family.has_dispersion
    row_count: Any = arrays["y"].shape[-1]
    if covariance.counts:
        row_count = total_weight * weight_scale
    elif "weights" in arrays and (has_dispersion or covariance.kind == "hc1"):
        row_count = np.count_nonzero(arrays["weights"], axis=-1)
    residual_df = np.full(stacked.fit_count, row_count - len(arrays["init"]), np.float64)
    residual_df[residual_df <= 0] = np.nan

    if covariance.kind != "model":
        factor = np.sqrt(row_count / residual_df) if covariance.kind == "hc1" else 1.0
        factor = factor / np.sqrt(weight_scale if covariance.counts else np.ones(stacked.fit_count))
    elif has_dispersion:  # The dispersion is estimated from the residuals.
        factor = np.sqrt(estimate_dispersion(cost * total_weight, residual_df))
    else:
        factor = 1 / np.sqrt(weight_scale)
    return np.sqrt(variances) * factor[:, None], residual_df if has_dispersion else None


def _compute_hc0_variances(
    varying: dict[str, Array],
    shared: dict[str, Array],
    theta: Array,
    options: StackedFitOptions,
    as_counts: bool,
) -> Array:
    """Return HC0 variances in the layout of `theta`, which is (fits, 1 + columns).

    The dictionaries are those of `solve_stacked_fits`. With `as_counts`, a weight is a count of
    rows.
    """
    family = options.family
    assert not family.predictor_shape

    def compute_for_fit(arguments: tuple[dict[str, Array], Array]) -> Array:
        fit_arrays, parameters = arguments
        arrays = {name: array.astype(theta.dtype) for name, array in (shared | fit_arrays).items()}
        y, ones = arrays["y"], jnp.ones_like(arrays["y"])
        weights = arrays.get("weights", ones)
        is_active = weights > 0
        design = jnp.column_stack([ones, *(arrays[key] for key in ("X", "scan") if key in arrays)])
        design, y = jnp.where(is_active[:, None], design, 0), jnp.where(is_active, y, 0)
        z = dot(design, parameters) + jnp.where(is_active, arrays.get("offset", 0), 0)

        def compute_derivatives(y: Array) -> tuple[Array, Array]:
            """Return the loss gradient and curvature, which need not be finite in padding."""
            targets = family.encode_targets(y, None, jnp.zeros((), y.dtype))[0]
            gradient = jax.vmap(jax.grad(family.compute_loss))(z, targets)
            curvature = jax.vmap(jax.hessian(family.compute_loss))(z, targets)
            return jnp.where(is_active, gradient, 0), jnp.where(is_active, curvature, 0)

        gradient, curvature = compute_derivatives(y)
        if not as_counts:
            squared_scores = (weights * gradient) ** 2
        elif family.response_type is ResponseType.BINARY:
            # A proportion y represents weights * y rows with label 1, and the rest with label 0.
            positive, negative = (compute_derivatives(label * ones)[0] for label in (1, 0))
            squared_scores = weights * (y * positive**2 + (1 - y) * negative**2)
        else:
            squared_scores = weights * gradient**2

        # The Hessian is R' Q' diag(sign(curvature)) Q R. QR avoids squaring the condition number.
        design = design if options.intercept else design[:, 1:]
        weighted_design = jnp.sqrt(weights * jnp.abs(curvature))[:, None] * design
        Q, R = jnp.linalg.qr(weighted_design)
        influence = solve_triangular(R, design.T, trans="T")
        if not family.is_convex:
            influence = jnp.linalg.solve(dot(Q.T * jnp.sign(curvature)[None], Q), influence)
        influence = solve_triangular(R, influence)
        return jnp.pad(dot(influence**2, squared_scores), (1 - options.intercept, 0))

    if len(shared["init"]) > (shared | varying)["y"].shape[-1]:  # R would not be square.
        return jnp.full_like(theta, jnp.nan)
    if options.config.vectorizes_fits:
        return jax.vmap(compute_for_fit)((varying, theta))
    return lax.map(compute_for_fit, (varying, theta))


compute_hc0_variances = CompiledFunction(_compute_hc0_variances, static_argnums=(3, 4))
