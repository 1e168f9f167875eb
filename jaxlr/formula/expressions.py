"""Parsing a factor into a tree of operations. The tree that is checked is the one that runs.

Parsing evaluates nothing but arithmetic on constants. Syntax outside `operations.py` becomes a
`PythonCode` node, and makes the expression require trust.
"""

import ast
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxlr.formula import operations
from jaxlr.formula.operations import Operation
from jaxlr.formula.recipe import DesignSpec, Factor
from jaxlr.formula.syntax import number_call_sites, parse_python

type Node = Constant | Variable | ExternalName | Call | PythonCode


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any


@dataclass(frozen=True, eq=False)
class Variable:
    name: str


@dataclass(frozen=True, eq=False)
class ExternalName:
    """A name from the caller's context, or else from formulaic's transforms or the builtins."""

    name: str
    call_site: int | None  # None unless the name is called.


@dataclass(frozen=True, eq=False)
class Call:
    operation: Operation
    arguments: dict[str, Node]  # By parameter name, the positional ones first.
    positional_count: int
    call_site: int | None  # None for an operator.


@dataclass(frozen=True, eq=False)
class PythonCode:
    syntax: ast.expr  # Its free names are the keys of `arguments`.
    arguments: dict[str, Node]
    calls_context: bool  # Whether it is a call to a function from the caller's context.


class Expression(NamedTuple):
    root: Node
    nodes: list[Node]
    variables: list[str]
    requires_trust: bool

    @property
    def external_names(self) -> list[str]:
        return [node.name for node in self.nodes if isinstance(node, ExternalName)]

    @property
    def calls(self) -> list[Call]:
        return [node for node in self.nodes if isinstance(node, Call)]


def parse_factors(spec: DesignSpec) -> dict[Factor, Expression]:
    columns, context_names = frozenset(spec.variables), frozenset(spec.context)
    return {factor: parse_factor(factor, columns, context_names) for factor in spec.factors}


@lru_cache(maxsize=512)
def parse_factor(
    factor: Factor, columns: frozenset[str], context_names: frozenset[str]
) -> Expression:
    """Parse a factor. A name that is not called refers to one of `columns` before anything else."""
    parser = _Parser(columns, context_names)
    root: Node
    if factor.method == "python":
        syntax = parse_python(factor.expression)
        parser.call_sites = number_call_sites(syntax)
        root = parser.parse_node(syntax)
    elif factor.method == "lookup":
        root = Variable(factor.expression)
    elif factor.method == "literal" and _LITERAL.fullmatch(factor.expression):
        root = Constant(float(factor.expression))
    else:
        raise SyntaxError("A factor is neither a name, a number nor an expression.")
    nodes = list(walk_nodes(root))
    variables = list(dict.fromkeys(node.name for node in nodes if isinstance(node, Variable)))
    has_code = any(isinstance(node, PythonCode | ExternalName) for node in nodes)
    is_allowed = _is_row_argument(root) and not (has_code or parser.has_misplaced_argument)
    return Expression(root, nodes, variables, not is_allowed)


def walk_nodes(root: Node) -> Iterator[Node]:
    """Yield the nodes depth-first, from left to right."""
    stack = [root]
    while stack:
        yield (node := stack.pop())
        if isinstance(node, Call | PythonCode):
            stack.extend(reversed(node.arguments.values()))


_LITERAL = re.compile(r"[0-9]+\.?[0-9]*+|\.[0-9]+")
_MODULES = ("np", "contr")
_SCALAR_TYPES = (bool, int, float, str, bytes, type(None), np.generic)
_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# These stay in their parent's code: they are valid only there, or are not values of a column.
_INLINE_SYNTAX = (
    ast.Starred,
    ast.Slice,
    ast.Tuple,
    ast.Attribute,
    ast.JoinedStr,
    ast.FormattedValue,
)


def _get_dotted_name(syntax: ast.expr) -> str | None:
    match syntax:
        case ast.Name(name) if "." not in name:
            return name
        case ast.Attribute(ast.Name(module), name) if module in _MODULES:
            return f"{module}.{name}"
    return None


def _concatenate_lists(syntax: ast.expr) -> list[ast.expr] | None:
    """Return the items of a sum of list displays, or None for any other expression."""
    match syntax:
        case ast.List(items):
            return items
        case ast.BinOp(left, ast.Add(), ast.List(items)):
            left_items = _concatenate_lists(left)
            return None if left_items is None else left_items + items
    return None


def depends_on_rows(node: Node) -> bool:
    return any(isinstance(child, Variable) for child in walk_nodes(node))


def _is_row_argument(node: Node) -> bool:
    """Return whether a node is a column or a scalar. A list would match rows by position."""
    if isinstance(node, Constant):
        return isinstance(node.value, _SCALAR_TYPES)
    return not isinstance(node, Call) or node.operation.row_parameter_count > 0


class _Parser:
    def __init__(self, columns: frozenset[str], context_names: frozenset[str]) -> None:
        self.columns, self.context_names = columns, context_names
        self.call_sites: dict[ast.AST, int] = {}
        self.has_misplaced_argument = False

    def parse_node(self, syntax: ast.expr) -> Node:
        node: Node | None = None
        match syntax:
            case ast.Constant(int(value)) if abs(value) >= 2**64:
                return Constant(float(value) if value.bit_length() < 1024 else np.inf)
            case ast.Constant(value) if isinstance(value, _SCALAR_TYPES):
                return Constant(value)
            case ast.Name(name) if name in self.columns:
                return Variable(name)
            case ast.Name(name) if name in self.context_names or name not in operations.CONSTANTS:
                return ExternalName(name, None)
            case ast.Name() | ast.Attribute() if _get_dotted_name(syntax) in operations.CONSTANTS:
                return Constant(operations.CONSTANTS[str(_get_dotted_name(syntax))])
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name) | int(name))], []):
                return Variable(str(name))
            case ast.BinOp(op=ast.Add()) if (items := _concatenate_lists(syntax)) is not None:
                return self._parse_sequence(ast.List(items, ast.Load()))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                node = self._parse_operator(op, [left, right])
            case ast.UnaryOp(op, operand):
                node = self._parse_operator(op, [operand])
            case ast.Call():
                node = self._parse_call(syntax)
            case ast.List() | ast.Tuple():
                return self._parse_sequence(syntax)
        return node or self._parse_code(syntax)

    def _parse_operator(self, op: ast.AST, operands: list[ast.expr]) -> Node | None:
        if (operation := operations.OPERATORS.get(type(op))) is None:
            return None
        arguments = dict(zip(operation.parameters, map(self.parse_node, operands), strict=True))
        return self._make_call(operation, arguments, len(operands), None)

    def _parse_call(self, syntax: ast.Call) -> Node | None:
        operation, positional = None, syntax.args
        if (name := _get_dotted_name(syntax.func)) is not None:
            operation = None if name in self.context_names else operations.find_function(name)
        elif isinstance(syntax.func, ast.Attribute) and not self._is_context(syntax.func.value):
            operation = operations.METHODS.get(syntax.func.attr)
            positional = [syntax.func.value, *positional]
        if operation is None or any(isinstance(value, ast.Starred) for value in positional):
            return None
        values = dict(zip(operation.parameters, positional, strict=False))
        values |= {str(keyword.arg): keyword.value for keyword in syntax.keywords}
        is_complete = len(values) == len(positional) + len(syntax.keywords)
        if not (is_complete and values.keys() <= set(operation.parameters)):
            return None
        arguments = {parameter: self.parse_node(value) for parameter, value in values.items()}
        return self._make_call(operation, arguments, len(positional), self.call_sites[syntax])

    def _make_call(
        self,
        operation: Operation,
        arguments: dict[str, Node],
        positional_count: int,
        call_site: int | None,
    ) -> Node:
        row_parameters = operation.parameters[: operation.row_parameter_count]
        is_valid = all(
            _is_row_argument(node) if name in row_parameters else not depends_on_rows(node)
            for name, node in arguments.items()
        )
        self.has_misplaced_argument |= not is_valid
        values = [node.value for node in arguments.values() if isinstance(node, Constant)]
        is_numeric = len(values) == len(arguments) and all(
            isinstance(value, int | float | np.number) for value in values
        )
        if is_numeric and (call_site is None or operation.name == "range"):
            try:
                with np.errstate(all="ignore"):
                    return Constant(operation.function(*values))
            except (TypeError, ValueError) as error:
                raise SyntaxError(f"A constant cannot be evaluated: {error}") from error
        self.has_misplaced_argument |= operation.name == "range"  # Its length is unknown.
        return Call(operation, arguments, positional_count, call_site)

    def _parse_sequence(self, syntax: ast.List | ast.Tuple) -> Node:
        if any(isinstance(item, ast.Starred) for item in syntax.elts):
            return self._parse_code(syntax)
        items = [self.parse_node(item) for item in syntax.elts]
        container = list if isinstance(syntax, ast.List) else tuple
        if all(isinstance(item, Constant) for item in items):
            return Constant(container(item.value for item in items))  # type: ignore[union-attr]
        arguments = {f"item{index}": item for index, item in enumerate(items)}
        operation = Operation("sequence", lambda *values: container(values), (*arguments,), 0)
        self.has_misplaced_argument |= any(map(depends_on_rows, items))
        return Call(operation, arguments, len(items), None)

    def _is_context(self, syntax: ast.expr) -> bool:
        while isinstance(syntax, ast.Attribute):
            syntax = syntax.value
        is_column = isinstance(syntax, ast.Name) and syntax.id in self.columns
        return isinstance(syntax, ast.Name) and syntax.id in self.context_names and not is_column

    def _parse_code(self, syntax: ast.expr) -> PythonCode:
        """Keep this node as Python, and replace each subexpression by a parsed argument."""
        arguments: dict[str, Node] = {}

        def add_argument(node: Node) -> ast.Name:
            arguments[name := f"_argument{len(arguments)}_"] = node
            return ast.Name(name, ast.Load())

        def replace_child(child: Any, parent: ast.AST, local_names: set[str] | None) -> Any:
            match child, parent:
                case list(), _:
                    return [replace_child(item, parent, local_names) for item in child]
                case ast.Name(name), _ if name in (local_names or ()):
                    return child
                case ast.Name(name), ast.Call(function) if function is child:
                    return add_argument(ExternalName(name, self.call_sites[parent]))
                case ast.Name(name), ast.Attribute() if name in _MODULES:
                    return add_argument(ExternalName(name, None))
                case ((ast.Name() | ast.Call(ast.Name("Q"), [ast.Constant()])), _):
                    return add_argument(self.parse_node(child))
                case ast.expr(), _ if local_names is None and not isinstance(
                    child, (*_INLINE_SYNTAX, ast.Constant)
                ):
                    return add_argument(self.parse_node(child))
                case ast.AST(), _:
                    return replace_children(child, local_names)
            return child

        def replace_children(parent: ast.AST, local_names: set[str] | None) -> Any:
            if isinstance(parent, _SCOPES) and local_names is None:
                local_names = _find_local_names(parent)
            result = copy.copy(parent)
            for field, child in ast.iter_fields(parent):
                setattr(result, field, replace_child(child, parent, local_names))
            return result

        calls_context = isinstance(syntax, ast.Call) and self._is_context(syntax.func)
        code = ast.fix_missing_locations(replace_children(syntax, None))
        return PythonCode(code, arguments, calls_context)


def _find_local_names(scope: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(scope):
        match node:
            case ast.arg(name) | ast.Name(name, ast.Store()):
                names.add(name)
    return names
