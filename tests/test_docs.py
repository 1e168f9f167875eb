"""The manual's examples, links and API reference, and the import order of the packages."""

import re
from pathlib import Path

import jax
import pytest

from docs import generate_api

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
EXAMPLES = {
    page: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for page, text in PAGES.items()
}


@pytest.mark.parametrize("page", [page for page, blocks in EXAMPLES.items() if blocks])
def test_examples_run(page):
    """Each new shape or option compiles a program, so examples use 300 x 4 data where possible."""
    with jax.numpy_rank_promotion("allow"):
        exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {})


def test_api_reference_matches_docstrings():
    assert PAGES["docs/api.md"] == generate_api.generate_page(), "Run python docs/generate_api.py."


def remove_code_blocks(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def find_anchors(text):
    """Return the anchor that GitHub generates for each heading."""
    headings = re.findall(r"^#+ (.+)", remove_code_blocks(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, link):
    relative_path, _, anchor = link.partition("#")
    target = (ROOT / page).parent / relative_path if relative_path else ROOT / page
    return target.exists() and (
        not anchor or anchor in find_anchors(target.read_text(encoding="utf-8"))
    )


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", remove_code_blocks(PAGES[page]))
    assert [link for link in links if not is_valid_link(page, link)] == []


LAYERS = ["core", "host", "formula", "inference", "api", "estimators"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    source = "\n".join(
        path.read_text(encoding="utf-8") for path in (ROOT / "jaxlr" / layer).rglob("*.py")
    )
    used = set(re.findall(r"(?:from|import) jaxlr\.?(\w*)", source))
    assert layer in used <= set(LAYERS[: LAYERS.index(layer) + 1])
