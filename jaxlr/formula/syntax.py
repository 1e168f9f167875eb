"""Conversion between the text of a Python expression with `quoted names` and its syntax tree."""

import ast
import copy
import hashlib
import keyword
import re
import unicodedata

# The closing quote is optional, so that an unterminated literal is scanned only once.
STRING_PATTERN = "|".join(
    rf"{quote}(?:\\.|(?!{quote})[^\\])*+(?:{quote})?" for quote in ("'''", '"""', "'", '"')
)
QUOTED_NAME_PATTERN = r"`[^`]*`"
_TOKEN = re.compile(rf"{STRING_PATTERN}|(?P<name>{QUOTED_NAME_PATTERN}|\w+)", re.DOTALL)


def parse_python(text: str) -> ast.expr:
    """Return the syntax tree, in which the `id` of a quoted name is the text between the quotes."""
    prefix = "_" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    names: dict[str, str] = {}

    def substitute_name(match: re.Match[str]) -> str:
        name = match["name"]
        # Python would normalize an identifier such as µg to another name.
        if name is None or (name[0] != "`" and unicodedata.is_normalized("NFKC", name)):
            return match[0]
        placeholder = f"{prefix}_{len(names)}"
        names[placeholder] = name.strip("`")
        return f" {placeholder} "

    root = ast.parse(f"({_TOKEN.sub(substitute_name, text)}\n)", mode="eval").body
    for node in ast.walk(root):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return root


def format_python(root: ast.expr) -> str:
    """Return the canonical text of a tree from `parse_python`."""
    root = copy.deepcopy(root)
    for node in ast.walk(root):
        if isinstance(node, ast.Name) and (
            not node.id.isidentifier() or keyword.iskeyword(node.id)
        ):
            node.id = f"`{node.id}`"
    return ast.unparse(root)


def number_call_sites(root: ast.expr) -> dict[ast.AST, int]:
    """Number the calls breadth-first. Saved states are keyed by these numbers."""
    calls = (node for node in ast.walk(root) if isinstance(node, ast.Call))
    return {call: index for index, call in enumerate(calls)}
