import re

from support import ROOT

import trainmark
from trainmark.core import keys
from trainmark.core.settings import Settings


def test_every_setting_is_documented():
    named = set(re.findall(r"`([\w.]+)`", (ROOT / "docs" / "settings.md").read_text()))
    assert {key for key, _ in keys.fields(Settings)} - named == set()


def test_every_metric_and_check_is_documented():
    result = trainmark.load(ROOT / "tests" / "data" / "result-1.json")
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "method.md").read_text()))
    assert {each.name for each in (*result.metrics, *result.checks)} - named == set()


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs" / "python.md").read_text()
    for name in trainmark.__all__:
        assert getattr(trainmark, name).__name__ == name
        assert re.search(rf"`(trainmark\.)?{name}\b", page), name


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        page.parent / link for page in pages for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
