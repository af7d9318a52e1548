"""docs/findings.md is generated from the code."""

from mmguard.findings import Code
from scripts import finding_docs


def test_each_code_is_described_once():
    described = [code for code, text in finding_docs.descriptions() if text.strip()]
    assert sorted(described) == sorted(Code)


def test_the_page_is_current():
    current = finding_docs.PAGE.read_text(encoding="utf-8") == finding_docs.page()
    assert current, "run: python -m scripts.finding_docs"
