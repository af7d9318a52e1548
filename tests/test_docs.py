"""Every relative link in the docs leads to a file, and to a heading in it."""

import re
from dataclasses import fields

import pytest

from mmguard.options import Options
from tests.conftest import ROOT

PAGES = sorted(
    [*ROOT.glob("*.md")]
    + [page for top in ("docs", "configs", "mmguard") for page in (ROOT / top).rglob("*.md")]
)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in headings}


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    links = re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'<img src="([^"]+)"', text)
    for link in links:
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `hook`'s cost\n[a](#the-hooks-cost) [b](page.md#cost) [c](gone.md)")
    assert list(broken_links(page)) == ["page.md#cost", "gone.md"]


def test_the_reference_has_every_option():
    documented = re.findall(r"(?m)^\| `(\w+)` \|", prose(ROOT / "docs/reference/options.md"))
    assert sorted(documented) == sorted(option.name for option in fields(Options))
