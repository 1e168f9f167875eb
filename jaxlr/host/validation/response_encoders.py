"""For each `ResponseType`, the map from y to the solver's values, and from z to a prediction."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from jaxlr.core.families.base import BaseFamily, ResponseType
from jaxlr.core.families.binary import BinaryFamily
from jaxlr.core.families.registry import BINOMIAL, get_family
from jaxlr.core.shape_validation import check_row_values
from jaxlr.host.errors import MAX_LISTED_VALUES, format_items, format_value
from jaxlr.host.prediction import compute_mean
from jaxlr.host.validation.arrays import BoolArray, FloatArray, read_vector
from jaxlr.host.validation.response import (
    GAUSSIAN_REMEDY,
    RawResponse,
    Response,
    check_discrete,
    compute_finite_range,
    drop_empty_classes,
    encode_class_proportions,
    encode_labels,
    unbox_numbers,
)

SMALL_CLASS_THRESHOLD = 20  # This many classes are accepted for any row count.
MAX_ORDINAL_CLASS_COUNT = 128


@dataclass(frozen=True)
class ResponseEncoder(ABC):
    """`get_response_encoder` returns the encoder of a family."""

    family: BaseFamily

    has_classes: ClassVar[bool] = True

    @abstractmethod
    def encode_response(self, y: RawResponse, active_mask: BoolArray | None) -> Response:
        """Validate and encode y. `active_mask` marks the rows of positive weight."""

    def decode_prediction(self, z: FloatArray, classes: Any, threshold: float) -> NDArray[Any]:
        """Return the result of `Model.predict`. By default it is the most probable class."""
        return classes[np.argmax(self.family.compute_probabilities(z), axis=1)]

    def check_threshold(self, threshold: float) -> None:
        if np.ndim(threshold) or threshold != 0.5:
            raise ValueError(
                f"threshold has no meaning for family={self.family.name!r}, but is "
                f"{format_value(threshold)}. Omit it. An offset must be passed as offset=."
            )

    def check_shape(self, values: NDArray[Any], row_count: int) -> None:
        check_row_values("y", values, row_count)

    def check_values(self, y: RawResponse) -> None:  # noqa: B027
        """Raise for a value that is invalid whatever the other partitions of y contain."""

    def is_encoded(self, minimum: float, maximum: float) -> bool:
        """Return whether a finite y with this range is valid, and needs no encoding."""
        return False


class BinaryEncoder(ResponseEncoder):
    def encode_response(self, y: RawResponse, active_mask: BoolArray | None) -> Response:
        response = encode_labels(y, active_mask, allows_proportions=True)
        assert response.classes is not None
        if len(response.classes) > 2:
            self._check_class_count(y, response.values, response.classes)
        return response

    def decode_prediction(self, z: FloatArray, classes: Any, threshold: float) -> NDArray[Any]:
        assert isinstance(self.family, BinaryFamily)
        with np.errstate(divide="ignore"):
            cutoff = self.family.compute_link(np.asarray(threshold, np.float64))
        return classes[(z > cutoff).astype(np.intp)]

    def check_threshold(self, threshold: float) -> None:
        if np.ndim(threshold) or not 0 <= threshold <= 1:
            raise ValueError(
                f"threshold must be a probability from 0 to 1, not {format_value(threshold)}."
            )

    def check_values(self, y: RawResponse) -> None:
        if y.levels is None and y.values.dtype.kind == "f":
            minimum, maximum = compute_finite_range(y)
            if minimum < 0 or maximum > 1:
                check_discrete(y, allows_proportions=True)

    def is_encoded(self, minimum: float, maximum: float) -> bool:
        return 0 <= minimum < maximum <= 1

    def _check_class_count(self, y: RawResponse, indices: Any, classes: NDArray[Any]) -> None:
        labels, counts = classes.tolist(), np.bincount(indices, minlength=len(classes))
        rarest, second, first = np.argsort(counts, kind="stable")[[0, -2, -1]]
        location = y.format_location(np.argmax(indices == rarest))
        raise ValueError(
            f"{_describe_classes(classes)}, but the {self.family.name} family needs two. The "
            f"rarest is {format_value(labels[rarest])}{location}. Correct it, or recode y, as in "
            f"y == {format_value(labels[max(first, second)])}, or use jaxlr.fit with "
            f'family="multinomial".{_suggest_gaussian(classes)}'
        )


class DefaultEncoder(BinaryEncoder):
    """For family=None: two classes or proportions, or more classes if that is plausible."""

    def _check_class_count(self, y: RawResponse, indices: Any, classes: NDArray[Any]) -> None:
        row_count = len(indices)
        if len(classes) > max(row_count / 2, SMALL_CLASS_THRESHOLD):
            raise ValueError(
                f"{_describe_classes(classes)} in {row_count} rows, so it looks like a measurement "
                'or an identifier. If these are classes, pass family="multinomial".'
                f"{_suggest_gaussian(classes)}"
            )


class NominalEncoder(ResponseEncoder):
    def encode_response(self, y: RawResponse, active_mask: BoolArray | None) -> Response:
        if y.values.ndim == 2:
            return encode_class_proportions(y, active_mask)
        return encode_labels(y, active_mask, allows_proportions=False)

    def decode_prediction(self, z: FloatArray, classes: Any, threshold: float) -> NDArray[Any]:
        return classes[np.argmax(z, axis=1)]

    def check_shape(self, values: NDArray[Any], row_count: int) -> None:
        check_row_values("y", values, row_count, values.shape[1] if values.ndim == 2 else 0)


class OrdinalEncoder(ResponseEncoder):
    def encode_response(self, y: RawResponse, active_mask: BoolArray | None) -> Response:
        values = unbox_numbers(y.values)
        is_numeric = values.dtype.kind in "biuf"
        if is_numeric and not y.has_explicit_order:
            compute_finite_range(y._replace(values=values))
            classes, codes = np.unique(values, return_inverse=True)
            response = drop_empty_classes(Response(codes, classes), active_mask)
        else:
            response = encode_labels(y, active_mask, allows_proportions=False)
        assert response.classes is not None
        classes = response.classes
        if len(classes) > MAX_ORDINAL_CLASS_COUNT:
            raise ValueError(
                f'{_describe_classes(classes)}, but family="ordinal" fits a threshold between each '
                f"two, and its limit is {MAX_ORDINAL_CLASS_COUNT} classes. Group the values into "
                f"fewer classes.{_suggest_gaussian(classes)}"
            )
        if not (is_numeric or y.has_explicit_order):
            raise ValueError(
                f'{_describe_classes(classes)} with no stated order, which family="ordinal" '
                "requires: alphabetical order would put 'high' before 'low' and 'medium'. Pass "
                "numbers, pandas.Categorical(y, categories=[...], ordered=True) or a polars Enum."
            )
        return response


class RealEncoder(ResponseEncoder):
    has_classes = False

    def encode_response(self, y: RawResponse, active_mask: BoolArray | None) -> Response:
        y = y._replace(values=read_vector("y", y.values))
        self.check_values(y)
        return Response(y.values, None)

    def decode_prediction(self, z: FloatArray, classes: Any, threshold: float) -> NDArray[Any]:
        return compute_mean(self.family, z)

    def check_values(self, y: RawResponse) -> None:
        values = read_vector("y", y.values)
        if not (is_valid := self.family.find_valid_responses(values)).all():
            index, (lower, upper) = np.argmin(is_valid), self.family.y_range
            cause = "negative" if values[index] < 0 <= lower else "out of range"
            raise ValueError(
                f"y is {cause}{y.format_location(index)} ({values[index]:g}), but "
                f"family={self.family.name!r} requires values from {lower:g} to {upper:g}. "
                f"{GAUSSIAN_REMEDY}"
            )

    def is_encoded(self, minimum: float, maximum: float) -> bool:
        return self.family.y_range[0] <= minimum and maximum <= self.family.y_range[1]


class CountEncoder(RealEncoder):
    """Non-integer counts are valid, as in R's glm."""

    def encode_response(self, y: RawResponse, active_mask: BoolArray | None) -> Response:
        counts = super().encode_response(y, active_mask).values
        if not (counts if active_mask is None else counts[active_mask]).any():
            scope = "" if active_mask is None else " of positive weight"
            raise ValueError(
                f"y is 0 in every row{scope}, so family={self.family.name!r} has no finite "
                "optimum. Pass rows with a positive count."
            )
        return Response(counts, None)

    def is_encoded(self, minimum: float, maximum: float) -> bool:
        return super().is_encoded(minimum, maximum) and maximum > 0


_ENCODER_TYPES: dict[ResponseType, type[ResponseEncoder]] = {
    ResponseType.BINARY: BinaryEncoder,
    ResponseType.NOMINAL: NominalEncoder,
    ResponseType.ORDINAL: OrdinalEncoder,
    ResponseType.COUNT: CountEncoder,
    ResponseType.REAL: RealEncoder,
}
_DEFAULT_ENCODER = DefaultEncoder(BINOMIAL)
# For a y that is known to hold labels. Two classes are encoded as the binomial family requires.
LABEL_ENCODER = NominalEncoder(get_family("multinomial"))


def get_response_encoder(family: Any) -> ResponseEncoder:
    """`family` is a family object, or any value of the `family` argument."""
    if family is None:
        return _DEFAULT_ENCODER
    family = get_family(family)
    return _ENCODER_TYPES[family.response_type](family)


def _describe_classes(classes: NDArray[Any]) -> str:
    labels = format_items(
        "label", classes[:MAX_LISTED_VALUES].tolist(), len(classes), MAX_LISTED_VALUES
    )
    return f"y has {len(classes)} classes ({labels})"


def _suggest_gaussian(classes: NDArray[Any]) -> str:
    return f" {GAUSSIAN_REMEDY}" if classes.dtype.kind in "iuf" else ""
