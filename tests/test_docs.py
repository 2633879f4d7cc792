import re

import pytest
import workloads
from support import ROOT

import trainmark
import trainmark.plugin
from trainmark.core import keys
from trainmark.core.settings import Settings
from trainmark.workload.names import TIME_KEYS
from trainmark.workload.schema import Workload


def test_every_setting_is_documented():
    named = set(
        re.findall(
            r"`([\w.]+)`",
            "".join(
                (ROOT / "docs" / page).read_text()
                for page in ("settings.md", "collectives.md", "clusters.md", "rehearsal.md")
            ),
        )
    )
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


def test_every_name_for_plug_ins_is_documented():
    page = (ROOT / "docs" / "plugins.md").read_text()
    assert [name for name in trainmark.plugin.__all__ if f"`{name}`" not in page] == []


def test_every_key_of_a_workload_is_documented():
    """In a table's row, `.name` stands for a key of the section named before it."""
    named, section = set(), ""
    for page in ("workloads.md", "checkpoints.md", "stores.md"):
        for word in re.findall(r"`([\w.]+)`", (ROOT / "docs" / page).read_text()):
            section = section if word.startswith(".") else word.rpartition(".")[0]
            named.add(section + word if word.startswith(".") else word)
    wanted = {key for key, field in keys.fields(Workload) if field.description}
    assert (wanted | set(TIME_KEYS)) - named == set()


@pytest.mark.ranks
def test_every_figure_of_a_workload_is_documented():
    asked = {"generate": True, "compute": "1ms", "workflow__profiling": True}
    results = workloads.run(**asked), workloads.run(plan=True, **asked)
    results += (workloads.checkpoint(), workloads.checkpoint(plan=True))
    pages = "".join(
        (ROOT / "docs" / page).read_text() for page in ("loading.md", "checkpoints.md", "clusters.md")
    )
    named = set(re.findall(r"`(\w+)`", pages))
    assert {each.name for result in results for each in (*result.metrics, *result.checks)} - named == set()


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        page.parent / link for page in pages for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
