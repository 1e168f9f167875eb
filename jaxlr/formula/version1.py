"""Upgrading the DesignSpec of a version 1 file, or of a pickle from the same release."""

import ast
import copy
import re
from typing import Any

from jaxlr.formula import variables
from jaxlr.formula.expressions import parse_factors
from jaxlr.formula.recipe import DesignSpec, Factor, VariableType
from jaxlr.formula.syntax import format_python, number_call_sites, parse_python

_ALIAS = re.compile(r"_((?:[0-9a-f]{2})*)_")


def upgrade_design_spec(spec: DesignSpec) -> DesignSpec:
    """Return a spec with variable types, and a state for each call site."""
    if spec.types is not None:
        return spec
    saved_states = {_normalize_state_key(key): state for key, state in spec.state.items()}
    factors, state = {}, {}
    for factor in spec.factors:
        factors[factor] = factor
        if factor.method != "python":
            continue
        root = _merge_colliding_names(parse_python(factor.expression))
        states = {
            site: saved_states[key]
            for call, site in number_call_sites(root).items()
            if (key := _compute_state_key(call)) in saved_states
        }
        if "exp10" not in spec.context:
            _replace_exp10(root)
        factors[factor] = Factor(format_python(root), "python")
        state[factors[factor].expression] = states
    renamed = {old.expression: new.expression for old, new in factors.items()}
    upgraded = spec._replace(
        terms=[[factors[factor] for factor in term] for term in spec.terms],
        levels={renamed.get(key, key): levels for key, levels in spec.levels.items()},
        state={expression: states for expression, states in state.items() if states},
        categories={},
        booleans=[],
    )
    return upgraded._replace(types=_infer_types(spec, upgraded))


def _infer_types(spec: DesignSpec, upgraded: DesignSpec) -> dict[str, VariableType]:
    expressions = parse_factors(upgraded)
    coded, booleans = variables.find_coded_variables(expressions), set(spec.booleans)
    order_dependent = variables.find_order_dependent_variables(expressions)
    types = {}
    for name in spec.variables:
        categories = spec.categories.get(name)
        if categories is None:
            kind = "integer or time" if name in coded else "number or time"
            types[name] = VariableType("boolean" if name in booleans else kind)
        elif name in order_dependent and _is_custom_order(categories):
            types[name] = VariableType("other", True, True, categories)
        else:
            types[name] = VariableType("label")
    return types


def _is_custom_order(categories: list[Any]) -> bool:
    """Return whether the order of text categories shows that the column was categorical."""
    return all(isinstance(value, str) for value in categories) and categories != sorted(categories)


def _normalize_state_key(key: str) -> str:
    """Undo the rewriting in a key, which is a call's text with `_float` calls and hex aliases."""
    root = ast.parse(key, mode="eval").body
    for node in ast.walk(root):
        if isinstance(node, ast.Name) and (match := _ALIAS.fullmatch(node.id)):
            node.id = bytes.fromhex(match[1]).decode()
    return _compute_state_key(root)


def _compute_state_key(call: ast.AST) -> str:
    return ast.dump(_WrapperRemover().visit(copy.deepcopy(call)))


class _WrapperRemover(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("_float"), [argument]):
                return argument
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return ast.Call(ast.Name("I"), [ast.Name(name)])
        return node


def _merge_colliding_names(root: ast.expr) -> ast.expr:
    """Version 1 read a_b as `a b` in an expression that had both, and the fit used that column."""
    nodes = [node for node in ast.walk(root) if isinstance(node, ast.Name)]
    quoted = {re.sub(r"\W|^(?=\d)", "_", n.id): n.id for n in nodes if not n.id.isidentifier()}
    for node in nodes:
        node.id = quoted.get(node.id, node.id)
    return root


def _replace_exp10(root: ast.expr) -> None:
    """Version 1 computed exp10(x) as x ** 10."""
    for node in ast.walk(root):
        match node:
            case ast.Call(ast.Name("exp10"), [argument]):
                node.func = ast.Attribute(ast.Name("np"), "power")
                node.args = [argument, ast.Constant(10)]
