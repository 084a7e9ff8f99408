"""The manual's links lead somewhere, and its reference tables match the code."""

import dataclasses
import re
from pathlib import Path

import pytest

import hotplate
from hotplate.options import Options

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [link for link in links if "://" not in link]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert [link for link in relative_links(page) if not resolves(link, page)] == []


def test_the_readme_links_every_page_of_the_manual():
    linked = {ROOT / link.partition("#")[0] for link in relative_links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= linked


@pytest.mark.parametrize(
    ("record", "page"),
    [(Options, "api.md"), (hotplate.Report, "api.md"), (hotplate.Quantize, "quantization.md")],
)
def test_every_public_field_is_documented(record, page):
    text = prose(ROOT / "docs" / page)
    assert [
        field.name for field in dataclasses.fields(record) if f"`{field.name}`" not in text
    ] == []


def test_the_changelog_begins_with_this_version():
    versions = re.findall(r"^## (\d.*)", prose(ROOT / "CHANGELOG.md"), flags=re.MULTILINE)
    assert versions[0] == hotplate.__version__
