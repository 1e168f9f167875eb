"""Checking that a loaded DesignSpec runs no code, and has a cost proportional to its file size.

A prediction from a spec that passes takes time and memory of the order of the row count times
the size of the file. The limits are far above what a formula of practical use needs.
"""

import itertools
import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np

from jaxlr.formula.expressions import Call, Constant, parse_factors, walk_nodes
from jaxlr.formula.recipe import DesignSpec, Factor

MAX_BASIS_SIZE = 1000  # The degree of poly, or the knot count of a spline.
MAX_SPLINE_DEGREE = 20
MAX_RANGE_ELEMENT_COUNT = 100_000  # Over all calls to range.
MAX_CONTRAST_LEVEL_COUNT = 2000  # A contrast matrix has this many rows and columns.
MAX_TERM_FACTOR_COUNT = 32
MAX_TERM_CATEGORICAL_COUNT = 8  # formulaic enumerates the subsets of these factors.
# Terms may compute this many columns for each coefficient, plus the base count.
MAX_COLUMN_RATIO, BASE_COLUMN_COUNT = 32, 1024
BASE_NAME_LENGTH = 10**6
# formulaic compares pairs of the subsets that a term spans and no earlier term does.
MAX_SUBSET_PAIR_RATIO, BASE_SUBSET_PAIR_COUNT = 64, 4**MAX_TERM_CATEGORICAL_COUNT


def find_code(spec: DesignSpec) -> list[str]:
    """Return the expressions that use more than the allowed operations."""
    return [
        factor.expression
        for evaluated_spec in _list_evaluated_specs(spec)
        for factor, expression in parse_factors(evaluated_spec).items()
        if expression.requires_trust
    ]


def find_exceeded_limit(spec: DesignSpec) -> str | None:
    """Describe the first limit that a spec without code exceeds, or return None."""
    violations = map(_find_violations, _list_evaluated_specs(spec))
    return next(itertools.chain.from_iterable(violations), None)


def _list_evaluated_specs(spec: DesignSpec) -> list[DesignSpec]:
    offset_spec = spec.build_offset_spec()
    return [spec] if offset_spec is None else [spec, offset_spec]


def _find_violations(spec: DesignSpec) -> Iterator[str]:
    expressions = parse_factors(spec)
    nodes = [node for expression in expressions.values() for node in expression.nodes]
    constants = [item for n in nodes if isinstance(n, Constant) for item in _flatten(n.value)]
    range_lengths = (_get_length(value) for value in constants if isinstance(value, range))
    if sum(range_lengths) > MAX_RANGE_ELEMENT_COUNT:
        yield f"its ranges have more than {MAX_RANGE_ELEMENT_COUNT} elements"

    widths, label_lengths, categorical = {}, {}, set()
    for factor, expression in expressions.items():
        levels = spec.levels.get(factor.expression, [])
        widths[factor] = max(len(levels), 1)
        label_lengths[factor] = len(factor.expression) + max(map(len, map(str, levels)), default=0)
        if factor.expression in spec.levels:
            categorical.add(factor)
        basis_size = 0
        for call in expression.calls:
            if call.operation.state_keys:
                state = spec.state.get(factor.expression, {}).get(call.call_site, {})
                yield from _find_transform_violations(call, state)
                basis_size += _get_basis_size(call, state)
                if call.operation.name == "bs" and "include_intercept" in call.arguments:
                    categorical.add(factor)
            elif call.operation.name == "C" and "contrasts" in call.arguments:
                contrast_width = _get_contrast_width(call, len(levels))
                if contrast_width > MAX_CONTRAST_LEVEL_COUNT:
                    yield f"a contrast has more than {MAX_CONTRAST_LEVEL_COUNT} levels"
                widths[factor] = max(widths[factor], contrast_width)
        widths[factor] = max(widths[factor], basis_size, 2 * (factor in categorical))

    column_count = name_length = 0
    for term in spec.terms:
        if len(term) > MAX_TERM_FACTOR_COUNT:
            yield f"a term has more than {MAX_TERM_FACTOR_COUNT} factors"
        if len(categorical.intersection(term)) > MAX_TERM_CATEGORICAL_COUNT:
            yield f"a term has more than {MAX_TERM_CATEGORICAL_COUNT} categorical factors"
        width = math.prod(widths[factor] for factor in term)
        column_count += width
        name_length += width * sum(label_lengths[factor] for factor in term)
    names = spec.column_names
    if column_count > MAX_COLUMN_RATIO * len(names) + BASE_COLUMN_COUNT:
        yield f"its terms compute far more columns than its {len(names)} coefficients"
    if name_length > MAX_COLUMN_RATIO * sum(map(len, names)) + BASE_NAME_LENGTH:
        yield "its terms give far longer column names than those that it stores"
    max_pair_count = MAX_SUBSET_PAIR_RATIO * len(names) + BASE_SUBSET_PAIR_COUNT
    if _count_subset_pairs(spec.terms, categorical) > max_pair_count:
        yield "it has too many high-order interactions without their lower-order terms"


def _count_subset_pairs(terms: list[list[Factor]], categorical: set[Factor]) -> int:
    spanned: set[frozenset[Factor]] = set()
    pair_count = 0
    for term in terms:
        optional = categorical.intersection(term)
        subsets = {
            frozenset(term).difference(omitted)
            for size in range(len(optional) + 1)
            for omitted in itertools.combinations(optional, size)
        }
        pair_count += len(subsets - spanned) ** 2
        spanned |= subsets
    return pair_count


def _find_transform_violations(call: Call, state: dict[Any, Any]) -> Iterator[str]:
    name = call.operation.name
    degree = _get_argument(call, "degree", 1)
    max_degree = MAX_SPLINE_DEGREE if name == "bs" else MAX_BASIS_SIZE
    if not (isinstance(degree, Real) and 0 <= float(degree) <= max_degree):
        yield f"the degree of {name} is not a constant from 0 to {max_degree}"
    if not _is_valid_state(call, state):
        yield f"the state of {name} is incomplete, or has more than {MAX_BASIS_SIZE} values"


def _is_valid_state(call: Call, state: dict[Any, Any]) -> bool:
    """Without a complete state, a transform would be fitted to the rows to predict."""
    if call.operation.name == "poly" and _get_argument(call, "raw", False):
        return True
    if state and all(isinstance(key, int) for key in state):  # One for each column of a spline.
        is_scaling = "scale" in call.operation.state_keys
        return is_scaling and all(_is_valid_state(call, value) for value in state.values())
    if not isinstance(state, dict) or any(key not in state for key in call.operation.state_keys):
        return False
    for key, value in state.items():
        if value is None and key not in ("center", "scale", "constraints"):
            return False
        items = list(value.values()) if isinstance(value, dict) else value
        array = np.asarray(0 if items is None else items, np.float64)
        max_ndim = 2 if key == "constraints" else 1
        if array.ndim > max_ndim or max(array.shape, default=0) > MAX_BASIS_SIZE + 1:
            return False
    return True


def _get_basis_size(call: Call, state: dict[Any, Any]) -> int:
    if call.operation.name == "poly":
        return int(_get_argument(call, "degree", 1))
    degree = _get_argument(call, "degree", 3) if call.operation.name == "bs" else 0
    return max(len(state.get("knots", ())) - int(degree), 0)


def _get_contrast_width(call: Call, level_count: int) -> int:
    """Return a bound on the column count of `C`'s contrast matrix, or 0 if it forms none."""
    contrasts = call.arguments["contrasts"]
    if isinstance(contrasts, Call) and contrasts.operation.name in ("Treatment", "contr.treatment"):
        return 0
    lengths = [
        len(node.arguments) if isinstance(node, Call) else _get_length(item)
        for node in walk_nodes(contrasts)
        for item in (_flatten(node.value) if isinstance(node, Constant) else [None])
    ]
    return max(level_count, *lengths)


def _get_argument(call: Call, name: str, default: Any) -> Any:
    """Return a constant argument, `default` if it is omitted, or None if it is not constant."""
    node = call.arguments.get(name, Constant(default))
    return node.value if isinstance(node, Constant) else None


def _get_length(value: Any) -> int:
    if isinstance(value, range):
        return len(value[: MAX_RANGE_ELEMENT_COUNT + 1])  # len overflows beyond sys.maxsize.
    return len(value) if isinstance(value, list | tuple) else 0


def _flatten(value: Any) -> Iterator[Any]:
    """Yield a constant, and everything in its lists and tuples."""
    yield value
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flatten(item)
