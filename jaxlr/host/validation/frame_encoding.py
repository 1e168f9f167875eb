"""`FrameEncoding`: the map from a frame with categorical columns to the columns of a model."""

from collections.abc import Hashable
from typing import Any, NamedTuple


class ColumnEncoding(NamedTuple):
    """One column of the frame.

    Attributes:
        levels: The levels that occur in the fitted rows, or None for a numeric column.
        has_reference: Whether the first level has no coefficient.
        allows_unseen: Whether any other level contributes 0, which is its penalized estimate.
    """

    name: Hashable
    levels: list[Any] | None = None
    has_reference: bool = False
    allows_unseen: bool = False

    @property
    def coefficient_names(self) -> list[Hashable]:
        """They are those that a formula would give."""
        if self.levels is None:
            return [self.name]
        prefix = "T." if self.has_reference else ""
        return [f"{self.name}[{prefix}{level}]" for level in self.levels[self.has_reference :]]

    @property
    def coefficient_count(self) -> int:
        return 1 if self.levels is None else len(self.levels) - self.has_reference


class FrameEncoding(NamedTuple):
    """`coefficient_names` is stored, so that a prediction does not format every level again."""

    columns: list[ColumnEncoding]
    coefficient_names: list[Hashable]


def build_frame_encoding(columns: list[ColumnEncoding]) -> FrameEncoding:
    return FrameEncoding(columns, [name for each in columns for name in each.coefficient_names])
