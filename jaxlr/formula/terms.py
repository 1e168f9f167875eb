"""Parsing a formula into its response, terms and offset.

formulaic expands the algebra of terms. It sees a placeholder for each column name and Python
expression, so it never rewrites or evaluates their text.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.utils.layered_mapping import LayeredMapping

from jaxlr.formula.expressions import parse_factor
from jaxlr.formula.recipe import Factor
from jaxlr.formula.syntax import QUOTED_NAME_PATTERN, STRING_PATTERN, format_python, parse_python

_QUOTED = rf"{STRING_PATTERN}|{QUOTED_NAME_PATTERN}"
_TOKEN = re.compile(rf"{_QUOTED}|%\w*%|[\w.]+|.", re.DOTALL)
_BRACKET = re.compile(rf"{_QUOTED}|(?P<open>[(\[{{])|(?P<close>[)\]}}])", re.DOTALL)
_NAME = re.compile(r"[0-9.]*+[\w.]+")
_ATTRIBUTES = re.compile(r"(?:\.\w+)*")
_PLACEHOLDER = re.compile(r"_factor(\d+)_")
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*m")


class ParsedFormula(NamedTuple):
    response: Factor
    terms: list[list[Factor]]
    offset: Factor | None  # The sum of the arguments of the offset(...) terms.


def parse_formula(text: str, columns: Sequence[str], extracts_offsets: bool) -> ParsedFormula:
    """Parse a formula, in which "." expands to the `columns` that the response does not use."""
    if not isinstance(text, str):
        raise TypeError(f'formula must be text such as "y ~ a + b", not {type(text).__name__}.')
    placeholders: dict[Factor, str] = {}

    def get_placeholder(factor: Factor) -> str:
        return placeholders.setdefault(factor, f"_factor{len(placeholders)}_")

    try:
        tokens = list(_scan_tokens(text))
        source = "".join(get_placeholder(t) if isinstance(t, Factor) else t for t in tokens)
        response_names = {
            name
            for factor in list(placeholders)[:1]
            for name in parse_factor(factor, frozenset(columns), frozenset()).variables
        }
        dot_factors = [Factor(name, "lookup") for name in columns if name not in response_names]
        data_layer = LayeredMapping(dict.fromkeys(map(get_placeholder, dot_factors)), name="data")
        parsed: Any = Formula.from_spec(source, context=LayeredMapping(data_layer))
    except (FormulaicError, SyntaxError, RecursionError) as error:
        factors = list(placeholders)
        cause = _ANSI_ESCAPE.sub("", error.msg if isinstance(error, SyntaxError) else str(error))
        cause = _PLACEHOLDER.sub(lambda match: factors[int(match[1])].expression, cause)
        raise ValueError(f"The formula {text!r} cannot be parsed. {cause}") from None

    by_placeholder = {placeholder: factor for factor, placeholder in placeholders.items()}
    sides: list[Any] = [getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)]
    if all(isinstance(side, SimpleFormula) for side in sides):
        left, right = (
            [
                [by_placeholder.get(f.expr, Factor(f.expr, "literal")) for f in term.factors]
                for term in side
            ]
            for side in sides
        )
        if len(left) == 1 and len(left[0]) == 1 and left[0][0].method != "literal":
            formula = ParsedFormula(left[0][0], right, None)
            if not extracts_offsets:
                return formula
            return _extract_offsets(formula, [t for t in tokens if isinstance(t, Factor)])
    raise ValueError(
        f'The formula {text!r} must have one outcome, then "~", then one sum of terms. For '
        'counts, write "cbind(successes, failures) ~ ...".'
    )


def _extract_offsets(formula: ParsedFormula, written_factors: list[Factor]) -> ParsedFormula:
    """Move the offset(...) terms from `formula.terms` to `formula.offset`."""
    arguments = {
        factor: argument
        for factor in written_factors[1:]
        if (argument := _find_offset_argument(factor)) is not None
    }
    for factor in arguments:
        if [term for term in formula.terms if factor in term] != [[factor]]:
            raise ValueError(
                f"In the formula, {factor.expression} is subtracted or is in an interaction, but "
                "an offset can only be added. Move the arithmetic inside it, as in + offset(-z)."
            )
    if not arguments:
        return formula
    total = reduce(lambda left, right: ast.BinOp(left, ast.Add(), right), arguments.values())
    return formula._replace(
        terms=[term for term in formula.terms if term[0] not in arguments],
        offset=Factor(format_python(total), "python"),
    )


def _find_offset_argument(factor: Factor) -> ast.expr | None:
    if factor.method == "python" and factor.expression.startswith("offset("):
        match parse_python(factor.expression):
            case ast.Call(ast.Name("offset"), [argument], []):
                return argument
    return None


def _scan_tokens(text: str) -> Iterator[Factor | str]:
    """Yield a Factor for each name or Python expression, and the text between them unchanged."""
    start = 0
    while match := _TOKEN.match(text, start):
        token, end = match[0], match.end()
        if token == "`":
            raise SyntaxError("A backtick is not closed.")
        if token == "{":
            end = _find_closing_bracket(text, start)
            factor = _make_python_factor(text[start + 1 : end - 1])
        elif token[0] == "`":
            factor = Factor(token[1:-1], "lookup")
        elif _NAME.fullmatch(token):
            while text.startswith(("(", "["), end):
                end = _find_closing_bracket(text, end)
                end = _ATTRIBUTES.match(text, end).end()  # type: ignore[union-attr]
            is_name = end == match.end()
            factor = Factor(token, "lookup") if is_name else _make_python_factor(text[start:end])
        else:
            factor = None
        if factor is None:
            yield token
        else:
            yield factor
            yield " " * bool(re.match(r"[\w.`{(\[]", text[end : end + 1]))  # End the placeholder.
        start = end


def _find_closing_bracket(text: str, start: int) -> int:
    """Return the index after the bracket that closes the one at `start`."""
    depth = 0
    for match in _BRACKET.finditer(text, start):
        depth += bool(match["open"]) - bool(match["close"])
        if depth == 0:
            return match.end()
    raise SyntaxError(f"The {text[start]!r} at position {start} is not closed.")


def _make_python_factor(text: str) -> Factor:
    root = parse_python(text)
    if isinstance(root, ast.Name):
        return Factor(root.id, "lookup")
    return Factor(format_python(root), "python")
