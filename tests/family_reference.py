"""Hand-derived gradients and Hessians of the probit, cloglog, Poisson, gamma and ordinal models.

The summed loss is a sum of scalar functions of linear forms in theta. A scalar family has one such
term for each row. An ordinal row has up to three: its two cumulative logits, and their difference.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import erfcx, expit, exprel, ndtr

import jaxlr

# Gamma regression with the log link. The loss is not finite at y = 0, the value of padding.
GAMMA = jaxlr.Family(loss=lambda z, y: y * jnp.exp(-z) + z - jnp.log(y), mean=jnp.exp)
FAMILY_NAMES = ("probit", "cloglog", "poisson", "ordinal", "gamma")


def get_family_argument(name):
    return GAMMA if name == "gamma" else name


def differentiate_probit(z, y):
    success, failure = (np.sqrt(2 / np.pi) / erfcx(sign * z / np.sqrt(2)) for sign in (-1, 1))
    curvature = y * success * (success + z) + (1 - y) * failure * (failure - z)
    return (1 - y) * failure - y * success, curvature


def differentiate_cloglog(z, y):
    hazard = np.exp(np.minimum(z, 700))
    ratio = 1 / exprel(hazard)  # hazard / (exp(hazard) - 1)
    return (1 - y) * hazard - y * ratio, (1 - y) * hazard + y * ratio * (hazard + ratio - 1)


def differentiate_logistic(z, y):
    return (1 - y) * expit(z) - y * expit(-z), expit(z) * expit(-z)


def differentiate_log_width(width, _):
    """Differentiate -log(1 - exp(-width))."""
    return -1 / np.expm1(width), 1 / (4 * np.sinh(width / 2) ** 2)


DERIVATIVES = {
    "probit": differentiate_probit,
    "cloglog": differentiate_cloglog,
    "poisson": lambda z, y: (np.exp(z) - y, np.exp(z)),
    "gamma": lambda z, y: (1 - y * np.exp(-z), y * np.exp(-z)),
}


class Term(NamedTuple):
    differentiate: object
    design: np.ndarray
    offset: np.ndarray
    y: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Regression:
    """The linear forms are evaluated in extended precision."""

    family: str
    X: np.ndarray
    y: np.ndarray
    l2: float = 0.0
    l1: float = 0.0
    weights: np.ndarray | None = None
    offset: np.ndarray | float = 0.0

    @property
    def intercept_count(self):
        return int(self.y.max()) if self.family == "ordinal" else 1

    def expand_penalty(self, penalty):
        return np.append(np.zeros(self.intercept_count), np.full(self.X.shape[1], penalty))

    def build_terms(self):
        X, y = self.X.astype(np.longdouble), self.y
        weights = np.ones(len(y)) if self.weights is None else self.weights
        offset, ones = np.broadcast_to(self.offset, len(y)), np.ones(len(y))
        if self.family != "ordinal":
            return [Term(DERIVATIVES[self.family], np.c_[ones, X], offset, y, weights)]
        indices = np.arange(self.intercept_count)
        lower, upper = (np.c_[-1.0 * (k[:, None] == indices), X] for k in (y - 1, y))
        has_lower, has_upper = y > 0, y < self.intercept_count
        terms = [
            (has_lower, differentiate_logistic, lower, offset, ones),
            (has_upper, differentiate_logistic, upper, offset, 0 * ones),
            (has_lower & has_upper, differentiate_log_width, lower - upper, 0 * ones, ones),
        ]
        return [Term(f, *(x[mask] for x in (*arrays, weights))) for mask, f, *arrays in terms]

    def differentiate(self, theta):
        """Return the gradient of the summed smooth cost, and R such that its Hessian is R' R."""
        l2 = self.expand_penalty(self.l2)
        gradient, factors = l2 * theta, [np.diag(np.sqrt(l2))]
        for differentiate, design, offset, y, weights in self.build_terms():
            with np.errstate(over="ignore", under="ignore"):
                first, second = differentiate((design @ theta + offset).astype(float), y)
            gradient = gradient + (weights * first) @ design
            factors.append(np.sqrt(weights * np.maximum(second, 0))[:, None] * design)
        return gradient, np.vstack(factors)

    def compute_means(self, theta):
        theta, count = theta.astype(np.longdouble), self.intercept_count
        product = self.X.astype(np.longdouble) @ theta[count:] + self.offset
        if self.family == "ordinal":
            cumulative = expit((theta[:count] - product[:, None]).astype(float))
            return np.diff(cumulative, prepend=0, append=1)
        z = (theta[0] + product).astype(float)
        if self.family == "cloglog":
            return -np.expm1(-np.exp(np.minimum(z, 700)))
        return ndtr(z) if self.family == "probit" else np.exp(z)

    def compute_kkt_residual(self, theta):
        """Return the largest entry of the smallest subgradient of J."""
        gradient, l1 = self.differentiate(theta)[0], self.expand_penalty(self.l1)
        at_zero = np.maximum(np.abs(gradient) - l1, 0)
        residuals = np.where(theta == 0, at_zero, gradient + l1 * np.sign(theta))
        total_weight = len(self.y) if self.weights is None else self.weights.sum()
        return float(np.abs(residuals).max() / total_weight)

    def compute_error(self, theta):
        """Return the largest error in a probability, or relative error in another mean.

        The optimum comes from Newton steps from `theta` on its nonzero entries. An entry at 0
        whose gradient exceeds its L1 penalty joins them.
        """
        l1, optimum = self.expand_penalty(self.l1), theta.astype(np.longdouble)
        for _ in range(10):
            gradient, factor = self.differentiate(optimum)
            norms = np.sqrt(np.sum(factor**2, axis=0)) + 1e-150
            is_active = (optimum != 0) | (np.abs(gradient) > l1 * (1 + 1e-9) + 1e-11 * norms)
            signs = np.where(l1 > 0, np.sign(np.where(optimum == 0, -gradient, optimum)), 0)
            damped = np.vstack([factor / norms, 1e-14 * np.eye(len(norms))])[:, is_active]
            R = np.linalg.qr(damped.astype(float), mode="r")
            rhs = ((gradient + l1 * signs) / norms)[is_active].astype(float)
            step = np.zeros_like(optimum)
            step[is_active] = -solve_triangular(R, solve_triangular(R, rhs, trans="T"))
            step /= norms
            distances = np.full_like(step, np.inf)
            np.divide(-optimum, step, out=distances, where=signs * step < 0)
            length = min(distances.min(), 1)
            optimum = np.where(distances <= length, 0, optimum + length * step)
        if self.family in ("poisson", "gamma"):  # The change in z is that of the log of the mean.
            design = self.build_terms()[0].design
            is_representable = np.abs(design @ optimum + self.offset) < 700
            return float(np.abs(design @ (optimum - theta))[is_representable].max())
        return float(np.abs(self.compute_means(theta) - self.compute_means(optimum)).max())


def draw_response(rng, family, z):
    if family == "ordinal":
        return np.digitize(z + rng.logistic(size=len(z)), [-1.5, 0, 0.5, 2])
    if family in ("probit", "cloglog"):
        noise = rng.normal(size=len(z)) if family == "probit" else -rng.gumbel(size=len(z))
        return (noise < z).astype(float)
    return rng.poisson(np.exp(z)) if family == "poisson" else rng.exponential(np.exp(z))
