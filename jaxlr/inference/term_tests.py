"""Type II tests: each term is tested in the model without the interactions that contain it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxlr.host.errors import format_items, warn
from jaxlr.host.validation.arrays import FloatArray, IndexArray
from jaxlr.inference import hypotheses
from jaxlr.inference.estimability import NullSpace, build_omission_contrasts
from jaxlr.inference.hypotheses import Test, Tests
from jaxlr.inference.likelihood import NO_COLUMNS, Likelihood
from jaxlr.inference.training_data import TrainingData


class TermStructure(NamedTuple):
    """The terms of a model. It holds no training data."""

    columns: dict[str, IndexArray]
    # The factors of each term in the formula's order, with an empty set for the intercept.
    factor_sets: list[frozenset[str]]
    categorical_factors: frozenset[str]


def build_term_structure(training: TrainingData) -> TermStructure:
    columns = training.term_columns
    if training.source is None:
        return TermStructure(columns, [frozenset([name]) for name in columns], frozenset())
    design_spec = training.source.design_spec
    factor_sets = [
        frozenset(factor.expression for factor in term if factor.method != "literal")
        for term in design_spec.terms
    ]
    return TermStructure(columns, factor_sets, frozenset(design_spec.levels))


def compute_lr_tests(likelihood: Likelihood, terms: TermStructure, nobs: float) -> Tests:
    return _test_each_term(terms, partial(hypotheses.compute_omission_test, likelihood, nobs))


def compute_wald_tests(
    terms: TermStructure,
    null_space: NullSpace,
    deviations: FloatArray,
    covariance_factor: FloatArray,
    residual_df: float | None,
) -> Tests:
    """`deviations` is coef minus its value under the hypothesis: (predictor_count, column_count).

    `covariance_factor` has one more axis. Aliased entries are not used.
    """
    deviations, factor = deviations[..., None].copy(), covariance_factor.copy()
    deviations[:, null_space.aliased], factor[:, null_space.aliased] = 0, 0

    def compute_statistic(columns: IndexArray) -> tuple[float, int]:
        contrasts = build_omission_contrasts(null_space, columns)
        values = (contrasts @ deviations).ravel()
        contrast_factor = (contrasts @ factor).reshape(len(values), factor.shape[-1])
        return hypotheses.compute_wald_statistic(values, contrast_factor), len(values)

    def test_columns(columns: IndexArray, excluded_columns: IndexArray) -> Test:
        # The statistic of the contrasts that are uncorrelated with those of `excluded_columns`.
        joint, joint_df = compute_statistic(np.union1d(columns, excluded_columns))
        excluded, excluded_df = compute_statistic(excluded_columns)
        return hypotheses.build_wald_test(joint - excluded, joint_df - excluded_df, residual_df)

    return _test_each_term(terms, test_columns)


def _test_each_term(
    terms: TermStructure, test_columns: Callable[[IndexArray, IndexArray], Test]
) -> Tests:
    term_factors = dict(zip(terms.columns, filter(None, terms.factor_sets), strict=True))
    tests, untestable_names = Tests(), []
    for name, factors in term_factors.items():
        if _omits_shared_margin(factors, terms.factor_sets, terms.categorical_factors):
            tests[name] = Test(np.nan, 0, np.nan)
            untestable_names.append(name)
        else:
            interactions = [
                terms.columns[other]
                for other, other_factors in term_factors.items()
                if factors < other_factors
            ]
            tests[name] = test_columns(
                terms.columns[name], np.concatenate([NO_COLUMNS, *interactions])
            )
    if untestable_names:
        warn(
            UserWarning(
                f"The test is NaN for {format_items('term', untestable_names)}: it would depend "
                "on the reference level of another term. Add the intercept, or the lower-order "
                "term that the two have in common, to the formula."
            )
        )
    return tests


def _omits_shared_margin(
    tested: frozenset[str], terms: list[frozenset[str]], categorical: frozenset[str]
) -> bool:
    """Return whether omitting `tested` and its interactions removes a margin of another term.

    In "0 + g + h" the columns of g span the intercept, so h has none for its reference level, and
    the span of h alone depends on that level. A margin belongs to the first term that spans it.
    """

    def spans_margin(term: frozenset[str], margin: frozenset[str]) -> bool:
        return margin <= term and term - margin <= categorical

    for index, omitted in enumerate(terms):
        if tested <= omitted:
            for later in terms[index + 1 :]:
                margin = omitted & later
                if (
                    not tested <= later
                    and spans_margin(omitted, margin)
                    and spans_margin(later, margin)
                ):
                    owner = next(term for term in terms if spans_margin(term, margin))
                    if tested <= owner:
                        return True
    return False
