"""Reading y, and converting labels or class proportions to the values that the solver reads."""

from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import narwhals as nw

from jaxlr.host.errors import MAX_LISTED_VALUES, format_items, format_value
from jaxlr.host.validation.arrays import (
    BoolArray,
    IndexArray,
    as_table,
    drop_stored_index,
    is_missing,
    is_pandas,
    make_nonfinite_error,
    read_vector,
    squeeze_column,
    to_numbers,
    to_numpy,
)

GAUSSIAN_REMEDY = 'For linear regression pass family="gaussian".'
_LABEL_REMEDY = "Pass labels, or proportions in [0, 1]."


class RawResponse(NamedTuple):
    """y before it is encoded.

    Attributes:
        levels: The categories of a categorical y, or the column names of a data frame.
        is_ordered: Whether the type of y declares that `levels` are ordered.
        format_location: Maps an index of `values` to its location in an error message.
    """

    values: NDArray[Any]
    levels: tuple[Any, ...] | None = None
    is_ordered: bool = False
    format_location: Callable[[Any], str] = " in row {}".format

    @property
    def has_explicit_order(self) -> bool:
        """Whether the order of `levels` is declared. That of an unordered type can be arbitrary."""
        return self.levels is not None and self.is_ordered


class Response(NamedTuple):
    """An encoded y, in the form that its family's `ResponseType` describes."""

    values: NDArray[Any]
    classes: NDArray[Any] | None


def read_raw_response(y: Any) -> RawResponse:
    values = squeeze_column(to_numpy("y", y))
    if values.ndim == 2:
        frame = as_table("y", y)
        return RawResponse(values, None if frame is None else (*drop_stored_index(frame).columns,))
    if values.ndim != 1 or (levels := get_category_order(y)) is None:
        return RawResponse(values)
    column = y.iloc[:, 0] if is_pandas(y) and y.ndim == 2 else y
    # Only pandas has an unordered type for which `get_category_order` returns levels.
    is_ordered = getattr(getattr(column, "dtype", None), "ordered", True)
    return RawResponse(values, tuple(levels), bool(is_ordered))


def encode_labels(
    y: RawResponse, active_mask: BoolArray | None, *, allows_proportions: bool
) -> Response:
    """Return class indices. If `allows_proportions`, numbers in [0, 1] are returned unchanged."""
    labels = unbox_numbers(y.values)
    y = y if labels is y.values else y._replace(values=labels)
    if labels.dtype.kind in "biuf" and y.levels is None:
        return drop_empty_classes(_encode_numbers(y, allows_proportions), active_mask)
    response = drop_empty_classes(_encode_categories(y), active_mask)
    _check_text_labels(np.asarray(response.classes), y)
    return response


def encode_class_proportions(y: RawResponse, active_mask: BoolArray | None) -> Response:
    """Validate a multinomial y that has a column for each class."""
    proportions = read_vector("y", y.values)
    active = proportions if active_mask is None else proportions[active_mask]
    if active.min() < 0 or np.abs(active.sum(axis=1) - 1).max() > 1e-6:
        raise ValueError(
            "Each row of y must hold proportions that are at least 0 and sum to 1. For counts, "
            "divide each row by its total and pass the totals as weights."
        )
    classes = np.arange(proportions.shape[1]) if y.levels is None else np.array(y.levels)
    if empty_classes := classes[~active.any(axis=0)].tolist():
        raise ValueError(
            f"y is 0 throughout {format_items('column', empty_classes)}. Drop each such class."
        )
    return Response(proportions, classes)


def drop_empty_classes(response: Response, active_mask: BoolArray | None) -> Response:
    """Remove the classes that have no active row, and raise unless at least two remain."""
    values, classes = response
    assert classes is not None
    if active_mask is not None and len(classes) > 2:
        is_present = np.bincount(values[active_mask], minlength=len(classes)) > 0
        values, classes = np.maximum(np.cumsum(is_present) - 1, 0)[values], classes[is_present]
    active = values if active_mask is None else values[active_mask]
    if active.max() == 0 or (len(classes) == 2 and active.min() == 1):
        scope = "" if active_mask is None else " among the rows of positive weight"
        label = format_value(classes.tolist()[int(active[0])])
        raise ValueError(f"y has only one class ({label}){scope}. Pass rows of at least two.")
    return Response(values, classes)


def factorize_labels(labels: NDArray[Any]) -> tuple[NDArray[Any], IndexArray]:
    """Return (values, codes) with labels == values[codes]. Non-integer values can repeat."""
    labels = unbox_numbers(labels)
    if labels.dtype.kind not in "biuf":
        codes, classes = _encode_categories(RawResponse(labels))
        return np.asarray(classes), codes
    minimum, maximum = compute_finite_range(RawResponse(labels))
    if np.all((is_maximum := labels == maximum) | (labels == minimum)):
        return np.array([minimum, maximum]), is_maximum.astype(np.intp)
    if np.any(labels != np.round(labels)):
        return labels, np.arange(len(labels))
    return np.unique(labels, return_inverse=True)


def unbox_numbers(labels: NDArray[Any]) -> NDArray[Any]:
    """Convert an object array of numbers or booleans to their dtype. Other labels are unchanged."""
    if labels.dtype.kind in "biufUST":
        return labels
    if labels.dtype.kind != "O":
        return to_numbers("y", labels, _LABEL_REMEDY)
    if not all(issubclass(label_type, Number | np.bool_) for label_type in set(map(type, labels))):
        return labels
    return to_numbers("y", np.array(labels.tolist()), _LABEL_REMEDY)  # Decimals become floats.


def compute_finite_range(y: RawResponse) -> tuple[Any, Any]:
    """Return the minimum and the maximum of a numeric y, or raise if either is not finite."""
    minimum, maximum = y.values.min(), y.values.max()
    if not (np.isfinite(minimum) and np.isfinite(maximum)):
        index = np.argmin(np.isfinite(y.values))
        raise make_nonfinite_error("y", y.values[index], y.format_location(index))
    return minimum, maximum


def check_discrete(y: RawResponse, allows_proportions: bool) -> None:
    """Raise if a numeric y has non-integer values, unless they are all valid proportions."""
    values = y.values
    if values.dtype.kind != "f" or not (is_invalid := values != np.round(values)).any():
        return
    expected = "labels, or a column for each class"
    if allows_proportions:
        is_invalid, expected = (values < 0) | (values > 1), "labels, or proportions in [0, 1]"
    if is_invalid.any():
        index = np.argmax(is_invalid)
        raise ValueError(
            f"y is continuous, from {values.min():g} to {values.max():g}, and has the value "
            f"{values[index]:g}{y.format_location(index)}, but a classifier needs {expected}. "
            f"{GAUSSIAN_REMEDY}"
        )


def _encode_numbers(y: RawResponse, allows_proportions: bool) -> Response:
    labels, (minimum, maximum) = y.values, compute_finite_range(y)
    if allows_proportions and minimum >= 0 and maximum <= 1:
        return Response(labels, np.array([0, 1], labels.dtype))
    check_discrete(y, allows_proportions)
    is_maximum = labels == maximum
    if minimum < maximum and np.all(is_maximum | (labels == minimum)):
        return Response(is_maximum, np.array([minimum, maximum]))
    classes = np.unique(labels)
    return Response(np.searchsorted(classes, labels), classes)


def _encode_categories(y: RawResponse) -> Response:
    labels = y.values.tolist()
    try:
        distinct = set(labels)
    except TypeError:  # An unhashable value: numpy.ma.masked, or a container.
        distinct = None
    if any(map(is_missing, labels if distinct is None else distinct)):
        index = next(index for index, label in enumerate(y.values) if is_missing(label))
        raise make_nonfinite_error("y", np.nan, y.format_location(index))
    if distinct is None:
        raise TypeError("y holds lists or other unhashable values. Pass one label for each row.")
    try:
        classes = sorted(distinct) if y.levels is None else [c for c in y.levels if c in distinct]
    except TypeError as error:
        examples = list({type(label): label for label in labels}.values())
        raise TypeError(
            f"y mixes types ({format_items('label', examples, limit=MAX_LISTED_VALUES)}). Give all "
            "labels one sortable type."
        ) from error
    class_indices = {label: index for index, label in enumerate(classes)}
    return Response(np.fromiter(map(class_indices.__getitem__, labels), np.intp), np.array(classes))


def _check_text_labels(classes: NDArray[Any], y: RawResponse) -> None:
    """Raise if a class is blank, or equals another after removing case and whitespace."""
    label_by_key: dict[str, str | bytes] = {}
    for label in classes.tolist():
        if not isinstance(label, str | bytes):
            continue
        text = label.decode(errors="surrogateescape") if isinstance(label, bytes) else label
        key = "".join(text.casefold().split())
        if not key:
            location = y.format_location(np.argmax(y.values == label))
            raise ValueError(
                f"y has a blank label ({format_value(label)}){location}. Drop such rows if the "
                "outcome is missing, or give the class a name."
            )
        if (first_label := label_by_key.setdefault(key, label)) != label:
            raise ValueError(
                f"y has the labels {format_value(first_label)} and {format_value(label)}, which "
                "differ only by case or spaces. Use one spelling, or rename one of them if they "
                "are distinct classes."
            )


def is_sorted(levels: tuple[Any, ...]) -> bool:
    try:
        return list(levels) == sorted(levels)
    except TypeError:
        return False


def get_category_order(y: Any) -> list[Any] | None:
    """Return the levels of a categorical y, if their order is the caller's choice."""
    if isinstance(y, np.ndarray):
        return None
    if is_pandas(y) and y.ndim == 2:
        y = y.iloc[:, 0]
    dtype: Any = getattr(y, "dtype", None)
    if hasattr(dtype, "ordered"):  # pandas, ordered or not.
        return list(dtype.categories)
    if hasattr(dtype, "pyarrow_dtype"):  # A pandas Series, Index or array backed by Arrow.
        y = getattr(y, "array", y).__arrow_array__()
    column = as_table("y", y)
    column = drop_stored_index(column)[:, 0] if isinstance(column, nw.DataFrame) else column
    if column is not None and isinstance(column.dtype, nw.Enum):  # polars
        return list(column.dtype.categories)
    native = y if column is None else column.to_native()
    if getattr(getattr(native, "type", None), "ordered", False):  # Arrow
        chunks = getattr(native, "chunks", [native])
        return merge_level_orders([chunk.dictionary.to_pylist() for chunk in chunks])
    return None


def merge_level_orders(orders: list[list[Any]]) -> list[Any]:
    """Return the only order of all levels that is consistent with each of `orders`, or raise."""
    orders = [list(dict.fromkeys(order)) for order in orders]
    successive_pairs = {pair for order in orders for pair in pairwise(order)}
    sorter = TopologicalSorter[Any]({level: () for order in orders for level in order})
    for earlier, later in successive_pairs:
        sorter.add(later, earlier)
    message = (
        "The chunks of a categorical column have levels in conflicting or incomplete orders. Give "
        "every chunk the same categories."
    )
    try:
        levels = list(sorter.static_order())
    except CycleError:
        raise ValueError(message) from None
    if not successive_pairs.issuperset(pairwise(levels)):
        raise ValueError(message)
    return levels
