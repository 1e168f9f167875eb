"""Write the reference section of docs/api.md from the signatures and docstrings of jaxlr."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import jaxlr

PAGE_PATH = Path(__file__).with_name("api.md")
REFERENCE_HEADING = "\n## Reference\n"
NOTICE = "<!-- `python docs/generate_api.py` writes the rest of this page from the docstrings. -->"
MAX_LINE_LENGTH = 100

# These require an optional dependency or a slow import, so `jaxlr.__all__` omits them.
LAZY_NAMES = ["Inference", "LogisticRegression", "LogisticRegressionCV"]
# Only the solver calls the methods of these classes.
CLASSES_WITH_INTERNAL_METHODS = [jaxlr.Family]
SECTION_TITLES = {
    "Args:": "Arguments",
    "Attributes:": "Attributes",
    "Raises:": "Raises",
    "Warns:": "Warns",
}


def escape_markdown(text: str) -> str:
    """Escape the characters that would start emphasis or an HTML tag, except in code spans."""
    return re.sub(r"(`[^`]*`)|\*|<(?=\w)", lambda match: match[1] or f"\\{match[0]}", text)


def format_list(title: str, items: list[tuple[str, str]]) -> str:
    """Format (names, description) pairs. `names` is comma-separated."""
    lines = [f"**{title}**", ""]
    for names, description in items:
        label = ", ".join(f"`{name}`" for name in names.split(", "))
        text = escape_markdown(" ".join(description.split()))
        lines.append(f"- {label}: {text}" if text else f"- {label}")
    return "\n".join(lines)


def format_docstring(value: Any) -> Iterator[str]:
    """Yield a Markdown block for each paragraph of a Google-style docstring."""
    for paragraph in filter(None, (inspect.getdoc(value) or "").split("\n\n")):
        first_line, _, body = paragraph.partition("\n")
        if first_line in SECTION_TITLES:
            entries = re.split(r"\n(?= {4}\S)", body)
            items = [entry.strip().partition(":")[::2] for entry in entries]
            yield format_list(SECTION_TITLES[first_line], items)
        else:
            yield paragraph if paragraph.startswith("    ") else escape_markdown(paragraph)


def format_signature(name: str, function: Callable[..., Any]) -> str:
    """Return a code block with the parameters and their defaults, without annotations or `self`."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    first_item, *items = str(inspect.Signature(parameters)).replace("'", '"').split(", ")
    lines = [name + first_item]
    for item in items:
        if len(f"{lines[-1]}, {item},") <= MAX_LINE_LENGTH:
            lines[-1] += f", {item}"
        else:
            lines[-1] += ","
            lines.append(f"    {item}")
    return "\n".join(["```text", *lines, "```"])


def format_function(name: str, function: Callable[..., Any], level: int = 4) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    yield format_signature(name, function)
    yield from format_docstring(function)


def get_public_members(cls: type) -> dict[str, Any]:
    """Return the members that `cls` defines or inherits from another class of jaxlr."""
    if cls in CLASSES_WITH_INTERNAL_METHODS:
        return {}
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("jaxlr."):
            members |= vars(base)
    return {name: members[name] for name in sorted(members) if not name.startswith("_")}


def read_enum_docstrings(cls: type) -> list[tuple[str, str]]:
    """Return the string after each member. It exists only in the source, not at run time."""
    match ast.parse(inspect.getsource(cls)).body:
        case [ast.ClassDef(body=statements)]:
            return [
                (ast.unparse(assignment.targets[0]), ast.literal_eval(docstring.value))
                for assignment, docstring in pairwise(statements)
                if isinstance(assignment, ast.Assign) and isinstance(docstring, ast.Expr)
            ]
    raise TypeError(f"The source of {cls.__name__} is not a single class definition.")


def format_class(name: str, cls: type) -> Iterator[str]:
    yield f"#### `{name}`"
    if "\nArgs:\n" in (inspect.getdoc(cls) or ""):  # Users do not construct the result classes.
        yield format_signature(name, cls)
    yield from format_docstring(cls)
    if issubclass(cls, Enum):
        yield format_list("Members", read_enum_docstrings(cls))
    members = get_public_members(cls)
    if properties := [
        (member_name, inspect.getdoc(member) or "")
        for member_name, member in members.items()
        if isinstance(member, property | cached_property)
    ]:
        yield format_list("Properties", properties)
    for member_name, member in members.items():
        if inspect.isfunction(member):
            yield from format_function(f"{name}.{member_name}", member, level=5)


def format_reference() -> Iterator[str]:
    values = {name: getattr(jaxlr, name) for name in sorted({*jaxlr.__all__, *LAZY_NAMES})}
    classes = {name: value for name, value in values.items() if inspect.isclass(value)}
    exceptions = {name: cls for name, cls in classes.items() if issubclass(cls, Exception)}

    yield "### Functions"
    for name, value in values.items():
        if callable(value) and name not in classes:
            yield from format_function(name, value)
    yield "### Classes"
    for name, cls in classes.items():
        if name not in exceptions:
            yield from format_class(name, cls)
    yield "### Exceptions and warnings"
    for name, cls in exceptions.items():
        yield from format_class(name, cls)
    yield "### Plots"
    yield from format_docstring(jaxlr.plot)
    for name, value in sorted(vars(jaxlr.plot).items()):
        is_public = inspect.isfunction(value) and not name.startswith("_")
        if is_public and value.__module__.startswith("jaxlr.plot"):
            yield from format_function(f"plot.{name}", value)


def generate_page() -> str:
    """Return the current page with a new reference section."""
    introduction, _ = PAGE_PATH.read_text(encoding="utf-8").split(REFERENCE_HEADING)
    return "\n".join(
        [introduction + REFERENCE_HEADING, "\n\n".join([NOTICE, *format_reference()]), ""]
    )


if __name__ == "__main__":
    PAGE_PATH.write_text(generate_page(), encoding="utf-8")
