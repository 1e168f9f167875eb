"""What a fitted formula stores: plain data, with none of the training rows.

Pickles refer to these classes by module path and fill their fields by position, so a new field
goes last and has a default.
"""

from collections.abc import Mapping
from datetime import tzinfo
from typing import Any, NamedTuple, TypedDict


class Factor(NamedTuple):
    expression: str
    method: str  # "lookup" for a column, "literal" for a number, or "python".


INTERCEPT = [Factor("1", "literal")]


class VariableType(NamedTuple):
    """The type of a column in the fit, to which prediction converts it."""

    # "number", "integer", "boolean", "text", "datetime", "timedelta" or "other". Format version 1
    # recorded less, which gives "number or time", "integer or time" and "label".
    kind: str
    is_categorical: bool = False  # If so, `kind` describes the categories.
    is_ordered: bool = False
    categories: list[Any] | None = None  # None unless prediction depends on them.
    unit: str | None = None
    timezone: tzinfo | None = None


class OffsetTerm(TypedDict):
    """The sum of a formula's offset(...) terms. Saved files hold these keys."""

    expression: str
    variables: list[str]  # They are all numeric.


class DesignSpec(NamedTuple):
    """The mapping from the columns of a data frame to X."""

    text: str  # The formula.
    outcome: str  # Its left-hand side.
    terms: list[list[Factor]]
    columns: dict[str, list[str]]  # The names of each term's columns of X.
    variables: list[str]  # The columns of the data that `terms` use.
    categories: dict[str, list[Any]]  # Version 1 only: the values of each non-numeric variable.
    booleans: list[str]  # Version 1 only: the boolean variables.
    levels: dict[str, list[Any]]  # The levels of each categorical factor, by its expression.
    state: dict[str, Any]  # The state of each transform, as state[expression][call_site].
    offset: str | OffsetTerm | None  # A str is the name of a column.
    row_wise: bool  # Whether each row of X depends only on the same row of the data.
    context: Mapping[str, Any]  # The caller's functions and constants.
    types: dict[str, VariableType] | None = None  # None in format version 1: see version1.py.

    @property
    def column_names(self) -> list[str]:
        return [name for names in self.columns.values() for name in names]

    @property
    def is_grouped(self) -> bool:
        """Whether the response is cbind(successes, failures)."""
        return self.outcome.startswith("cbind(")

    @property
    def factors(self) -> list[Factor]:
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    def build_offset_spec(self) -> DesignSpec | None:
        """Return the spec whose only column is the offset term, or None if there is none."""
        if not isinstance(self.offset, dict):
            return None
        expression, variables = self.offset["expression"], self.offset["variables"]
        return self._replace(
            terms=[[Factor(expression, "python")]],
            columns={expression: [expression]},
            variables=variables,
            levels={},
            state={},
            offset=None,
            row_wise=True,
            types=dict.fromkeys(variables, VariableType("number")),
        )


class FormulaSource(NamedTuple):
    """The training data of a formula, for inference."""

    design_spec: DesignSpec
    table: Any  # All of the caller's rows and columns.
    row_mask: Any  # Whether each row of `table` is in the fit.
    frame: Any  # `design_spec.variables`, in the rows of `row_mask`.
    groups: Any
    frequency_weights: Any  # With cbind, the weights before multiplication by the trial counts.


Recipe = DesignSpec  # The class name in stored pickles.
