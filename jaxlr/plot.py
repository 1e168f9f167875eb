"""Plots of a fit. Each function draws on a matplotlib Axes, or a new one, and returns it."""

from collections.abc import Callable
from itertools import cycle
from numbers import Integral
from typing import Any

import numpy as np
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes
lazy from matplotlib.ticker import MaxNLocator

from jaxlr.api.model import Model
from jaxlr.core.shape_validation import check_row_values
from jaxlr.host.errors import require_extra
from jaxlr.host.validation.arrays import (
    FloatArray,
    check_aligned,
    read_vector,
    squeeze_column,
    to_numpy,
)
from jaxlr.host.validation.column_values import check_not_negative
from jaxlr.host.validation.features import read_features
lazy from jaxlr.api.path import Path

_GRID_POINT_COUNT = 300
_MAX_LABELED_CURVE_COUNT = 10


def decision_boundary(
    model: Model,
    X: Any,
    y: Any,
    *,
    transform: Callable[[Any], Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the rows of a two-column X, the model's probabilities, and the lines between classes.

    `transform` maps an array of the two columns to the model's, as `polynomial_features` does.
    """
    if not isinstance(model, Model):
        raise TypeError(
            "model must be a jaxlr.Model. For an estimator, use scikit-learn's "
            "DecisionBoundaryDisplay."
        )
    classes = _get_classes(model)
    if model._encoding is not None and transform is None:
        raise ValueError(
            "The model has categorical columns, so two numeric axes do not determine its "
            "probabilities. Pass as transform a function that builds its frame from two columns."
        )
    columns = model.feature_names if model._recipe is None else model._recipe.variables
    points = read_features(X, columns if transform is None else None)
    if points.values.shape[1:] != (2,):
        raise ValueError(
            f"X must have two columns to be drawn, but has shape {points.values.shape}. Pass the "
            "two raw columns, and as transform the function that makes the model's from them."
        )
    points.check_finite()
    values = np.asarray(points.get_dense_block(slice(None)), float)
    labels = _read_labels(classes, y, len(values))
    check_aligned(X=X, y=y)

    margin = 0.08 * np.where(np.ptp(values, axis=0) > 0, np.ptp(values, axis=0), 1)
    edges = np.linspace(values.min(axis=0) - margin, values.max(axis=0) + margin, _GRID_POINT_COUNT)
    u, v = np.meshgrid(*edges.T)
    grid = np.column_stack([u.ravel(), v.ravel()])
    features = grid if model._recipe is None else dict(zip(columns or (), grid.T, strict=False))
    features = features if transform is None else transform(grid)
    offset = 0 if model.has_offset else None
    probabilities = model.predict_proba(features, offset=offset).T.reshape(-1, *u.shape)

    ax = _get_axes(ax)
    colors = _draw_class_regions(ax, u, v, probabilities)
    handles = []
    for label, color, marker in zip(classes, colors, cycle("o+^xs")):
        horizontal, vertical = values[labels == label].T
        handles.append(ax.scatter(horizontal, vertical, s=22, color=color, marker=marker))
    _draw_legend(ax, handles, [f"y = {label}" for label in classes], loc="upper right")
    names = points.names or ["column 0", "column 1"]
    ax.set_xlabel(str(names[0]), parse_math=False)
    ax.set_ylabel(str(names[1]), parse_math=False)
    return ax


def convergence(model: Model, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the cost after each step. With a `label`, add the curve to the legend."""
    ax = _get_axes(ax)
    ax.plot(model.cost_history, marker="o", markersize=4, label=label)
    ax.set(xlabel="step", ylabel="cost J")
    ax.locator_params(axis="x", integer=True)
    if label is not None:
        _draw_legend(ax)
    return ax


def path(path: Path, *, ax: Axes | None = None) -> Axes:
    """Draw each coefficient against the penalty, and label the ten of largest magnitude."""
    order = np.argsort(path.alphas)
    curves, first_model = path.coef[order].reshape(len(path), -1), path[0]
    names = [str(name) for name in path.feature_names or range(first_model.coef.shape[-1])]
    if first_model.coef.ndim == 2:
        names = [
            f"{name} (y = {label})" for label in np.asarray(first_model.classes) for name in names
        ]
    magnitudes = np.abs(curves).max(axis=0)
    ranked = np.argsort(-magnitudes, kind="stable")[: np.count_nonzero(magnitudes)]
    labeled, unlabeled = ranked[:_MAX_LABELED_CURVE_COUNT], ranked[_MAX_LABELED_CURVE_COUNT:]

    ax = _get_axes(ax)
    ax.plot(path.alphas[order], curves[:, unlabeled], color="0.75", linewidth=0.7)
    lines = ax.plot(path.alphas[order], curves[:, labeled])
    _format_alpha_axis(ax, path.alphas)
    ax.set_ylabel("coefficient")
    _draw_legend(ax, lines, [names[j] for j in labeled], fontsize="small")
    return ax


def cross_validation(path: Path, *, ax: Axes | None = None) -> Axes:
    """Draw the held-out deviance with its standard error, and mark the two selected penalties."""
    if not isinstance(path, Path):
        raise TypeError(f"path must be a Path from fit_path(cv=...), not a {type(path).__name__}.")
    deviances, stderr = path._get_cv_results()
    ax = _get_axes(ax)
    ax.errorbar(path.alphas, deviances, stderr, fmt="o", markersize=3, ecolor="0.75")
    selections = (("best", path.best_index, "--"), ("one standard error", path.one_se_index, ":"))
    for label, index, style in selections:
        count = np.count_nonzero(path.coef[index])
        label = f"{label}: alpha = {path.alphas[index]:.3g}, {count} nonzero"
        ax.axvline(path.alphas[index], color="0.3", linestyle=style, linewidth=1, label=label)
    _format_alpha_axis(ax, path.alphas)
    ax.set_ylabel("mean held-out deviance")
    _draw_legend(ax, fontsize="small")
    return ax


def _format_alpha_axis(ax: Axes, alphas: FloatArray) -> None:
    if alphas.all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=min(alphas[alphas > 0], default=1))
    ax.set_xlabel("penalty alpha")


def odds_ratios(
    model: Any, *, level: float = 0.95, method: str = "wald", ax: Axes | None = None
) -> Axes:
    """Draw a forest plot of a `Model` or an `Inference`, without the intercept or thresholds."""
    inference = model.inference() if isinstance(model, Model) else model
    ratios = inference.odds_ratios(level, method)
    indices = inference._find_slope_odds_ratios()
    positions = np.arange(len(indices))

    ax = _get_axes(ax)
    ax.axvline(1, color="0.5", linewidth=1, linestyle="--")
    ax.hlines(positions, ratios.conf_int[indices, 0], ratios.conf_int[indices, 1], color="C0")
    ax.plot(ratios.estimate[indices], positions, "s", color="C0", markersize=5)
    ax.set_yticks(positions, [ratios.names[j] for j in indices], parse_math=False)
    ax.set(
        xscale="log",
        ylim=(len(indices) - 0.5, -0.5),
        xlabel=f"odds ratio, with its {100 * level:g}% interval",
    )
    ticks = _choose_log_ticks(ax)
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    return ax


def calibration(
    model: Any,
    X: Any,
    y: Any,
    *,
    bins: int = 10,
    weights: Any = None,
    offset: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw observed proportions against predicted probabilities, with 95% Wilson intervals.

    `model` is a `Model` or an estimator. The bins have equal weight. For grouped data, y holds
    proportions and `weights` trial counts. More than two classes have one curve each.
    """
    if not isinstance(bins, Integral) or bins < 1:
        raise ValueError(f"bins must be an integer of at least 1, not {bins!r}.")
    classes = _get_classes(model)
    probabilities = np.asarray(model.predict_proba(X, offset=offset))
    row_count = len(probabilities)
    proportions = _read_class_proportions(classes, y, row_count)
    row_weights = np.ones(row_count) if weights is None else read_vector("weights", weights)
    check_row_values("weights", row_weights, row_count)
    check_not_negative("weights", row_weights)
    check_aligned(X=X, y=y, weights=weights)
    rows = row_weights > 0

    ax = _get_axes(ax)
    ax.plot([0, 1], [0, 1], color="0.5", linewidth=1, linestyle="--")
    for k in range(len(classes) == 2, len(classes)):
        predicted, observed, bin_weights = _average_in_bins(
            probabilities[rows, k], proportions[rows, k], row_weights[rows], int(bins)
        )
        (line,) = ax.plot(predicted, observed, marker="o", markersize=4, label=f"y = {classes[k]}")
        lower, upper = _compute_wilson_interval(observed, bin_weights)
        ax.vlines(predicted, lower, upper, color=line.get_color(), alpha=0.5)
    ax.set(xlabel="predicted probability", ylabel="observed proportion")
    _draw_legend(ax)
    return ax


def _average_in_bins(
    probabilities: FloatArray, proportions: FloatArray, weights: FloatArray, bin_count: int
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each non-empty bin's mean probability, mean proportion and total weight."""
    levels = np.arange(1, bin_count) / bin_count
    edges = np.quantile(probabilities, levels, method="inverted_cdf", weights=weights)
    _, bin_indices = np.unique(np.digitize(probabilities, edges, right=True), return_inverse=True)
    bin_weights = np.bincount(bin_indices, weights).astype(np.float64)
    predicted = np.bincount(bin_indices, weights * probabilities) / bin_weights
    return predicted, np.bincount(bin_indices, weights * proportions) / bin_weights, bin_weights


def _compute_wilson_interval(p: FloatArray, count: FloatArray) -> tuple[FloatArray, FloatArray]:
    shrinkage = 1.96**2 / count
    center = (p + shrinkage / 2) / (1 + shrinkage)
    half_width = np.sqrt(shrinkage * (p * (1 - p) + shrinkage / 4)) / (1 + shrinkage)
    return center - half_width, center + half_width


def _draw_legend(ax: Axes, *entries: Any, **options: Any) -> None:
    for text in ax.legend(*entries, **options).get_texts():
        text.set_parse_math(False)  # Dollar signs in a name are not mathtext.


def _draw_class_regions(ax: Axes, u: Any, v: Any, probabilities: Any) -> list[str]:
    """Draw each class's region on a grid, and return the classes' colors."""
    is_binary = len(probabilities) == 2
    colors = ["#b2182b", "#2166ac"] if is_binary else [f"C{k}" for k in range(len(probabilities))]
    if is_binary:
        ax.contourf(u, v, probabilities[1], levels=np.linspace(0, 1, 11), cmap="RdBu", alpha=0.3)
    for k in range(is_binary, len(probabilities)):
        margin = probabilities[k] - np.delete(probabilities, k, axis=0).max(axis=0)
        ax.contour(u, v, margin, levels=[0], colors="black", linewidths=1.5)
        if not is_binary:
            ax.contourf(u, v, margin, levels=[0, 1], colors=colors[k], alpha=0.2)
    return colors


def _get_classes(model: Any) -> Any:
    if not isinstance(model, Model):
        return model.classes_
    if model.classes is None:
        raise ValueError(
            f"This plot requires a model with classes, but a {model._resolved_family.name} model "
            "has none. Plot model.predict(X) instead."
        )
    return model.classes


def _read_labels(classes: Any, y: Any, row_count: int) -> Any:
    labels = squeeze_column(to_numpy("y", y))
    check_row_values("y", labels, row_count)
    if not np.isin(labels, classes).all():
        raise ValueError(f"y must hold only the model's classes, {classes.tolist()}.")
    return labels


def _read_class_proportions(classes: Any, y: Any, row_count: int) -> Any:
    """Return (rows, classes), for a y of labels or, with the classes 0 and 1, of proportions."""
    values = squeeze_column(to_numpy("y", y))
    check_row_values("y", values, row_count)
    is_binary = values.dtype.kind == "f" and classes.tolist() == [0, 1]
    if is_binary and np.all((values >= 0) & (values <= 1)):
        return np.column_stack([1 - values, values])
    return _read_labels(classes, values, row_count)[:, None] == classes


def _choose_log_ticks(ax: Axes) -> list[float]:
    """Return ticks for the x axis. Over less than two decades, powers of ten are too few."""
    low, high = ax.get_xlim()
    ticks: Any
    if high / low >= 100:
        ticks = ax.get_xticks()
    elif high / low > 4:
        ticks = np.outer([0.01, 0.1, 1, 10], [1, 2, 5]).ravel()
    else:
        ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high)
    return [tick for tick in ticks if low <= tick <= high]


def _get_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    with require_extra("plot"):
        return pyplot.subplots()[1]
