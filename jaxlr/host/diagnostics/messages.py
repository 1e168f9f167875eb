"""The messages for separation, aliasing and non-convergence."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jaxlr.core.families.base import BaseFamily
from jaxlr.core.solution import Status
from jaxlr.core.solvers.solver_selection import Method
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.diagnostics.margin_constraints import has_margin_constraints
from jaxlr.host.diagnostics.separation_report import SeparationReport
from jaxlr.host.errors import SeparationError, format_items
from jaxlr.host.model_spec import ModelSpec


class ParameterNames(NamedTuple):
    """An entry point's spelling of the parameters in a remedy. The defaults are those of `fit`.

    Attributes:
        max_steps: The name of the step limit.
        positive_l2: The condition under which there is a ridge penalty.
        has_column_penalties: Whether that penalty can be set for each column.
        firth: The argument that selects Firth's method, or None if there is none.
        numeric_inputs: The arguments whose values can cause an overflow.
    """

    max_steps: str = "max_steps"
    positive_l2: str = "l2 > 0"
    has_column_penalties: bool = True
    firth: str | None = "firth=True"
    numeric_inputs: str = "X, y, offset and init"


def build_separation_error(
    dataset: Dataset, spec: ModelSpec, report: SeparationReport, names: ParameterNames
) -> SeparationError:
    labels = dataset.X.get_column_labels(report.columns)
    kind = "Complete" if report.predicted_row_count == dataset.row_count else "Quasi-complete"
    columns, count = format_items("column", labels), report.separated_row_count
    rows = f"{count} of {dataset.row_count} rows"
    if count < dataset.row_count:
        rows += f" ({format_items('row', report.rows.tolist(), count)})"
    if not spec.family.is_classifier:
        effect = f"y is 0 and the fitted mean tends to 0 in {rows}, which are isolated by {columns}"
    elif report.predicted_row_count == count:
        effect = f"y is predicted perfectly in {rows} by {columns}"
    else:
        effect = f"some class is ruled out perfectly in {rows} by {columns}"
    scope = " for these columns" if names.has_column_penalties else ""
    firth = f"use {names.firth}, " if names.firth and spec.family.supports_firth else ""
    other_remedy = firth if spec.bounds is None else "bound them on both sides, "
    return SeparationError(
        f"{kind} separation: {effect}, so the cost has no minimum and the coefficients would grow "
        f"without bound. Set {names.positive_l2}{scope}, {other_remedy}or drop or merge them.",
        labels,
        report.rows,
    )


def describe_aliasing(
    labels: Sequence[Hashable], has_intercept: bool, names: ParameterNames
) -> str:
    basis = "the intercept and earlier columns" if has_intercept else "earlier columns"
    return (
        f"X has aliased {format_items('column', labels)}: each is a linear combination of {basis}, "
        "and gets coefficient 0 and standard error NaN. Fitted values are not affected. Drop such "
        f"columns or set {names.positive_l2}."
    )


def describe_bounded_dependence(labels: Sequence[Hashable], names: ParameterNames) -> str:
    return (
        f"X's {format_items('column', labels)}: each is a linear combination of other columns, to "
        "rounding error. Because of bounds none is dropped, and the coefficients may not be "
        f"unique. Drop such columns or set {names.positive_l2}."
    )


def describe_nonconvergence(
    spec: ModelSpec, status: Status, step_count: int, method: Method, names: ParameterNames
) -> str:
    """Return the predicate of a sentence whose subject is the fit."""
    family, drop_columns = spec.family, f"Drop such columns or set {names.positive_l2}."
    match status:
        case Status.MAX_STEPS:
            use_auto = "" if method == "auto" else ', or use method="auto"'
            cause = f"it reached the step limit. Raise {names.max_steps}{use_auto}."
        case Status.STALLED:
            cause = (
                "rounding error stopped it, as columns are too nearly dependent on one another or "
                f"on the intercept for float64, or as weights or counts span too many orders of "
                f"magnitude. {drop_columns}"
            )
        case Status.SINGULAR:
            masks = ", or are nonzero only where offset masks a class" if family.score_count else ""
            cause = f"the Hessian is singular, as columns are dependent{masks}. {drop_columns}"
        case _:
            lower_rate = (
                "" if isinstance(method, str) else ", or lower the optimizer's learning rate"
            )
            cause = (
                "the cost or its gradient overflowed. Look for huge values in "
                f"{names.numeric_inputs}{lower_rate}."
            )
    note = _describe_unchecked_causes(family, status, names)
    return f"did not converge in {step_count} steps ({status.name}): {cause}{note}"


def _describe_unchecked_causes(family: BaseFamily, status: Status, names: ParameterNames) -> str:
    """Return the causes that are possible only in a family with no test for separation."""
    if has_margin_constraints(family) or family.is_quadratic:
        return ""
    if status == Status.NONFINITE:
        return (
            " Also check that the family's loss and its derivatives are finite for every y at the "
            "start, which is z = 0 unless you pass init. If the loss is unbounded below, the "
            "optimum does not exist."
        )
    return (
        " Alternatively, the optimum may not exist: this family is not tested for separation. If "
        f"the coefficients are very large, set {names.positive_l2}. If the loss is not convex, "
        "try another init."
    )
