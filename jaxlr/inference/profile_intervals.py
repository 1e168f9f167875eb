"""Profile-likelihood intervals, and the likelihood-ratio tests that they invert."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from jaxlr.core.solution import Status
from jaxlr.host.validation.arrays import FloatArray
from jaxlr.inference.likelihood import Likelihood, find_min_cost
from jaxlr.inference.training_data import TrainingData

_MAX_ITERATIONS = 80
_RELATIVE_TOLERANCE = 1e-4  # On a Newton step. The error after that step is about its square.


class ProfiledParameter(NamedTuple):
    """A reported parameter that is not aliased.

    Attributes:
        contrast: The linear function of theta that equals the parameter divided by `stderr`.
        profile_tangent: The first-order change in the restricted optimum of theta, for an increase
            of one standard error in the parameter.
    """

    position: int
    estimate: float
    stderr: float
    contrast: FloatArray
    profile_tangent: FloatArray


def compute_profile_intervals(
    likelihood: Likelihood,
    covariance_factor: FloatArray,
    names: list[str],
    critical_value: float,
    start_index: int = 0,
) -> FloatArray:
    """Return where each profile deviance exceeds its minimum by `critical_value` squared.

    The bounds are NaN for aliased parameters, and for those before `start_index`.
    """
    bounds = np.full((len(names), 2), np.nan)
    for parameter in _iterate_parameters(likelihood.training, covariance_factor, start_index):
        for side, sign in enumerate((-1, 1)):
            contrast, tangent = sign * parameter.contrast, sign * parameter.profile_tangent
            distance = _find_bound_distance(likelihood, contrast, tangent, critical_value)
            if np.isnan(distance):
                raise ValueError(
                    f"The profile of {names[parameter.position]!r} did not converge. "
                    'Use method="wald".'
                )
            bounds[parameter.position, side] = (
                parameter.estimate + sign * parameter.stderr * distance
            )
    return bounds


def compute_profile_pvalues(
    likelihood: Likelihood, covariance_factor: FloatArray, names: list[str], start_index: int
) -> FloatArray:
    """Return the p-value of the likelihood-ratio test that each parameter is 0.

    `start_index` must exclude any thresholds, whose p-values are then NaN.
    """
    training, pvalues = likelihood.training, np.full(len(names), np.nan)
    for parameter in _iterate_parameters(training, covariance_factor, start_index):
        starts = [training.spec._replace(init=None).build_initial_theta()]
        if training.spec.family.is_firth:  # The penalized likelihood can have several local maxima.
            distance = parameter.estimate / parameter.stderr
            starts.append(training.theta - distance * parameter.profile_tangent)
        cost = find_min_cost(
            likelihood.minimize_restricted(start, contrast=parameter.contrast) for start in starts
        )
        if cost is None:
            raise ValueError(
                f"The fit with {names[parameter.position]!r} fixed at 0 did not converge. "
                'Use method="wald".'
            )
        statistic = 2 * training.unscaled_total_weight * (cost - likelihood.cost)
        pvalues[parameter.position] = chdtrc(1, max(statistic, 0))
    return pvalues


def _iterate_parameters(
    training: TrainingData, covariance_factor: FloatArray, start_index: int
) -> Iterator[ProfiledParameter]:
    theta = training.theta
    contrasts = training.convert_to_reported(np.eye(theta.size).reshape(*theta.shape, -1))
    factor_rows = training.convert_to_reported(covariance_factor)
    for index in range(start_index, len(contrasts)):
        if (stderr := float(np.linalg.norm(factor_rows[index]))) > 0:
            yield ProfiledParameter(
                position=index,
                estimate=contrasts[index] @ theta.ravel(),
                stderr=stderr,
                contrast=contrasts[index].reshape(theta.shape) / stderr,
                profile_tangent=covariance_factor @ (factor_rows[index] / stderr),
            )


def _find_bound_distance(
    likelihood: Likelihood, contrast: FloatArray, tangent: FloatArray, critical_value: float
) -> float:
    """Return the increase in the contrast at which the root deviance equals `critical_value`.

    The method is Newton's, safeguarded by bisection. The result is NaN if it does not converge.
    """
    total_weight = likelihood.training.unscaled_total_weight
    # The furthest restricted optimum that is known to be inside the interval.
    inner_theta, inner_distance = likelihood.training.theta, 0.0
    distance = critical_value
    for _ in range(_MAX_ITERATIONS):
        start = inner_theta + (distance - inner_distance) * tangent
        fit = likelihood.minimize_restricted(start, contrast=contrast)
        if fit.status != Status.CONVERGED:
            distance = (inner_distance + distance) / 2
            continue
        root_deviance = np.sqrt(max(2 * total_weight * (float(fit.cost) - likelihood.cost), 0))
        residual = critical_value - root_deviance
        step = residual * root_deviance / (total_weight * float(fit.profile_derivative) or np.nan)
        is_step_small = abs(step) < _RELATIVE_TOLERANCE * distance
        if is_step_small and abs(residual) < _RELATIVE_TOLERANCE * critical_value:
            return float(distance + step)
        if residual > 0:
            theta = np.asarray(fit.theta)
            tangent = (theta - inner_theta) / (distance - inner_distance)
            inner_theta, inner_distance = theta, distance
            distance += step if 0 < step < distance else distance
        # Restart from `inner_theta`: with Firth's term, this fit can be a poor local minimum.
        elif inner_distance < distance + step < distance:
            distance += step
        else:
            distance = (inner_distance + distance) / 2
    return np.nan
