"""The documentation's links resolve, and its reference matches the source code."""

import functools
import re
import runpy
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

import toughen
from toughen.cli import app

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PARSER = MarkdownIt().enable("table")


@functools.cache
def list_anchors(page):
    """Return the anchor that GitHub generates for each heading of `page`."""
    tokens = PARSER.parse(page.read_text(encoding="utf-8"))
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_relative_links(page):
    tokens = [child for token in PARSER.parse(page.read_text(encoding="utf-8")) for child in token.children or ()]
    links = [token.attrs.get("href") or token.attrs.get("src") for token in tokens]
    return [link for link in links if link and "://" not in link]


def find_broken_links(page):
    broken_links = []
    for link in list_relative_links(page):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert find_broken_links(page) == []


def test_missing_files_and_headings_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `--size` option\n\n```sh\n# comment\n```\n\n"
        "[a](#the---size-option) [b](page.md#comment) [link on\ntwo lines](missing.md) ![c](missing.png)"
    )
    assert find_broken_links(page) == ["page.md#comment", "missing.md", "missing.png"]


def test_every_page_is_linked_from_another_page():
    linked_pages = {
        (page.parent / link.partition("#")[0]).resolve() for page in PAGES for link in list_relative_links(page)
    }
    assert [page.name for page in ROOT.glob("docs/*.md") if page.resolve() not in linked_pages] == []


def test_reference_is_current():
    generator = runpy.run_path(str(ROOT / "tools" / "make_reference.py"))
    is_current = generator["build_reference"]() == generator["REFERENCE_PATH"].read_text(encoding="utf-8")
    assert is_current, "docs/reference.md is out of date. Run `python tools/make_reference.py`."


def test_reference_has_every_public_name_and_command():
    headings = re.findall(r"^### `toughen[. ](\w+)", (ROOT / "docs" / "reference.md").read_text(encoding="utf-8"), re.M)
    assert set(headings) == {*toughen.__all__, *typer.main.get_command(app).commands}
