"""A table of numbers for a terminal, a notebook or a data frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
lazy import narwhals as nw

from jaxlr.host.validation.arrays import FloatArray


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Named rows of numbers, with lines of text above and below."""

    names: list[str]
    columns: dict[str, FloatArray]
    above: Sequence[str] = ()
    below: Sequence[str] = ()

    def to_frame(self, backend: str = "pandas") -> Any:
        """Return a pandas frame indexed by term, or a "polars" or "pyarrow" one."""
        frame = nw.from_dict({"term": self.names, **self.columns}, backend=backend)  # type: ignore[arg-type]
        return nw.maybe_set_index(frame, "term").to_native()

    def __repr__(self) -> str:
        rows = [[_escape_unprintable(cell) for cell in row] for row in self._format_cells()]
        name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        body = [
            "  ".join([row[0].ljust(name_width), *map(str.rjust, row[1:], widths, strict=True)])
            for row in rows
        ]
        sections = (
            [*map(_escape_unprintable, self.above)],
            body,
            [*map(_escape_unprintable, self.below)],
        )
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _repr_html_(self) -> str:
        header, *body = self._format_cells()
        cells = (_wrap_in_tags("th", row[:1]) + _wrap_in_tags("td", row[1:]) for row in body)
        header_row = f"<tr>{_wrap_in_tags('th', header)}</tr>"
        body_rows = "".join(f"<tr>{row_cells}</tr>" for row_cells in cells)
        table = f"<table><thead>{header_row}</thead><tbody>{body_rows}</tbody></table>"
        # These CSS classes prevent MathJax from parsing dollar signs in names.
        content = _wrap_in_tags("div", self.above) + table + _wrap_in_tags("div", self.below)
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'

    def _compute_interval_widths(self) -> FloatArray:
        """Return the distance between each row's bounds, or NaN if the table has none."""
        bounds = [values for title, values in self.columns.items() if title.endswith("%")]
        if not bounds:
            return np.full(len(self.names), np.nan)
        with np.errstate(invalid="ignore"):  # Both bounds can be infinite.
            return bounds[-1] - bounds[0]

    def _format_cells(self) -> list[list[str]]:
        widths = self._compute_interval_widths()
        texts = [
            [
                _format_number(title, value, width)
                for value, width in zip(values, widths, strict=True)
            ]
            for title, values in self.columns.items()
        ]
        return [["", *self.columns], *map(list, zip(self.names, *texts, strict=True))]


def _format_number(title: str, value: float, interval_width: float) -> str:
    """Format a cell. An estimate or a bound resolves two digits of `interval_width`."""
    if np.isnan(value):
        return "NaN"
    if title == "p":
        return "<2e-16" if value < 2e-16 else f"{value:.4f}" if value >= 1e-4 else f"{value:.1e}"
    if title in ("z", "t", "df"):
        return f"{value:.{0 if title == 'df' else 2}f}"
    is_fixed_point = value == 0 or 1e-3 <= abs(value) < 1e5
    decimal_count = 5 if is_fixed_point else 3
    if title != "stderr" and 0 < interval_width < abs(value) < np.inf:
        exponent = 0 if is_fixed_point else math.floor(math.log10(abs(value)))
        decimal_count = max(decimal_count, exponent - math.floor(math.log10(interval_width)) + 1)
    return f"{value:.{decimal_count}{'f' if is_fixed_point else 'e'}}"


def _escape_unprintable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def _wrap_in_tags(tag: str, texts: Sequence[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
