"""Reading `cv`: the assignment of rows to folds."""

from collections.abc import Sized
from numbers import Integral
from typing import Any

import numpy as np

from jaxlr.core.families.base import BaseFamily, ResponseType
from jaxlr.core.shape_validation import check_row_values
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.errors import format_items, format_value
from jaxlr.host.validation.arrays import (
    IndexArray,
    check_aligned,
    read_vector,
    squeeze_column,
    to_numpy,
)


def read_folds(cv: Any, dataset: Dataset, family: BaseFamily) -> IndexArray:
    """Return each row's fold, counted from 0. It is -1 for a row of weight 0."""
    active_rows = np.flatnonzero(dataset.row_weights)
    folds = np.full(dataset.X.row_count, -1)
    if is_fold_count(cv):
        folds[active_rows] = _assign_folds(int(cv), dataset, active_rows)
        labels = np.arange(int(cv))
    else:
        labels, folds[active_rows] = np.unique(
            _read_fold_labels(cv, dataset)[active_rows], return_inverse=True
        )
        if len(labels) < 2:
            raise ValueError("cv puts every row of positive weight in one fold. Use at least 2.")
    if dataset.classes is not None:
        _check_training_classes(dataset, folds[active_rows], labels, active_rows)
    elif family.response_type == ResponseType.COUNT:
        _check_spread("whose y is positive", folds[active_rows][dataset.y[active_rows] > 0], labels)
    return folds


def is_fold_count(cv: Any) -> bool:
    """Return False for what may be a value for each row, and raise for any other type."""
    if isinstance(cv, Integral) and not isinstance(cv, bool):
        return True
    is_scalar = isinstance(cv, str) or not isinstance(cv, Sized) or getattr(cv, "ndim", 1) == 0
    if is_scalar or (isinstance(cv, list | tuple) and isinstance(next(iter(cv), 0), list | tuple)):
        raise TypeError(
            "cv must be a number of folds or a fold label for each row, but "
            f"cv={format_value(cv)}. For a splitter or (train, test) pairs, use "
            "LogisticRegressionCV."
        )
    return False


def _assign_folds(fold_count: int, dataset: Dataset, rows: IndexArray) -> IndexArray:
    """Return folds of equal size, in a fixed pseudo-random order, and stratified by any classes."""
    if not 2 <= fold_count <= len(rows):
        raise ValueError(
            f"cv must be from 2 to the number of rows of positive weight, {len(rows)}, but "
            f"cv={fold_count}."
        )
    order = np.random.default_rng(0).permutation(len(rows))
    if dataset.classes is not None:
        y = dataset.y[rows[order]]
        order = order[np.argsort(y if y.ndim == 1 else y.argmax(axis=1), kind="stable")]
    return np.argsort(order) % fold_count


def _read_fold_labels(cv: Any, dataset: Dataset) -> Any:
    if dataset.index is not None:
        check_aligned(X=dataset.index.to_frame(), cv=cv)
    labels = squeeze_column(to_numpy("cv", cv))
    check_row_values("cv", labels, dataset.X.row_count)
    if labels.dtype.kind in "OUT" and all(isinstance(label, str) for label in labels):
        return labels
    labels = read_vector("cv", labels)
    # scikit-learn's -1 is no fold, but a row that is always in the training set.
    if len(invalid := labels[(labels < 0) | (labels % 1 != 0)]):
        raise ValueError(f"cv has the label {invalid[0]:g}. Use text, or whole numbers from 0.")
    return labels.astype(np.int64)


def _check_training_classes(
    dataset: Dataset, folds: IndexArray, labels: Any, rows: IndexArray
) -> None:
    """Raise if one fold holds every row of a class, whose intercept would then be infinite."""
    y, classes = dataset.y[rows], np.asarray(dataset.classes).tolist()
    for index, class_label in enumerate(classes):
        # A binary y can be a proportion, and then the row belongs to both classes.
        class_folds = folds[y[:, index] > 0 if y.ndim == 2 else np.abs(y - index) < 1]
        _check_spread(f"of y's {format_items('class', [class_label])}", class_folds, labels)


def _check_spread(description: str, folds: IndexArray, labels: Any) -> None:
    if len(folds) and folds.min() == folds.max():
        raise ValueError(
            f"Fold {format_value(labels.tolist()[folds[0]])} of cv holds every row {description}, "
            "so the fit without that fold has no optimum. Spread those rows over two folds."
        )
