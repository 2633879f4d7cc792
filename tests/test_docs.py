"""The docs against the source. test_doc_commands.py and test_plugin_example.py run their examples."""

import dataclasses
import re
import runpy

import pytest
from support import ROOT

import trainmark
import trainmark.plugin
from trainmark import all_settings, registry
from trainmark.core import keys
from trainmark.core.keys import TIME_KEYS
from trainmark.workload.schema import Workload

DOCS, SOURCE = ROOT / "docs", ROOT / "src" / "trainmark"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.S | re.M)


def rows(text):
    """Return the names that begin a row of a table."""
    return set(re.findall(r"^\| `([\w.]+)` \|", text, re.M))


def links(page):
    """Return the file and the anchor of each relative link."""
    found = re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_generated_files_are_current():
    generated = runpy.run_path(str(DOCS / "generate.py"))["generated"]()
    assert {"settings.md", "workloads.md", "metrics.md", "result.schema.json"} <= {p.name for p in generated}
    assert [path.name for path, text in generated.items() if read(path) != text] == [], "run `make docs`"


def test_every_setting_is_documented():
    fields = all_settings.fields()
    assert fields.keys() - rows(read(DOCS / "reference" / "settings.md")) == set()
    assert [key for key, field in fields.items() if not field.description] == []


def test_every_key_of_a_workload_is_documented():
    """One row stands for the keys of a distribution. `device` has no row, because it is always emulated."""
    wanted = {key for key, _ in keys.fields(Workload) if not key.startswith((*TIME_KEYS, "device"))}
    assert (wanted | set(TIME_KEYS)) - rows(read(DOCS / "reference" / "workloads.md")) == set()


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_every_metric_and_check_is_documented(name):
    """The runner refuses undeclared metrics only if a benchmark declares some, so each must declare some."""
    declared = registry.built_in(name).declared
    section = read(DOCS / "reference" / "metrics.md").partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    assert declared.metrics
    assert rows(section) == {each.name for each in (*declared.metrics, *declared.checks)}
    assert [each.name for each in (*declared.metrics, *declared.checks) if not each.definition] == []


def test_every_field_of_a_result_is_documented():
    named = re.findall(r"`(\w+)`", read(DOCS / "reference" / "results.md"))
    stored = trainmark.Result.model_json_schema(mode="serialization")["properties"]
    assert stored.keys() - set(named) == set()


def test_every_public_name_exists_and_is_documented():
    page = read(DOCS / "reference" / "python.md")
    for name in trainmark.__all__:
        assert getattr(trainmark, name).__name__ == name
        assert re.search(rf"`(trainmark\.)?{name}\b", page), name


def test_every_name_for_plug_ins_is_documented():
    named = re.findall(r"`(\w+)", prose(DOCS / "plugins.md"))
    fields = [each.name for each in dataclasses.fields(trainmark.plugin.Benchmark)]
    public_fields = fields[: fields.index("view") + 1]
    assert {*trainmark.plugin.__all__, *public_fields} - set(named) == set()


@each_page
def test_links_lead_somewhere(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [
        (path.name, anchor) for path, anchor in links(page) if anchor and anchor not in anchors(path)
    ] == []


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} - {path for path, _ in links(PAGES[0])} == set()


@each_page
def test_source_paths_exist(page):
    """A source path is code that ends in a script's suffix, or that begins with a folder of the project."""
    shell = re.findall(r"^```sh\n(.*?)^```", read(page), re.S | re.M)
    words = " ".join([*re.findall(r"`([^`]+)`", prose(page)), *shell]).split()
    folders = tuple(f"{each.name}/" for base in (ROOT, SOURCE) for each in base.iterdir() if each.is_dir())
    folders = tuple(set(folders) - {"runs/", ".venv/"})  # these are made by the commands in the docs
    paths = [word for word in words if word.startswith(folders) or word.endswith((".py", ".sh", ".sbatch"))]
    paths = [each for each in paths if each != "train.py"]  # it stands for the reader's own script
    bases = (ROOT, SOURCE, SOURCE / "benchmarks" / "scaling")  # the last has the files of any benchmark
    assert [path for path in paths if not any((base / path).exists() for base in bases)] == []


def test_the_pages_that_the_source_names_exist():
    named = {each for file in SOURCE.rglob("*.py") for each in re.findall(r"docs/[\w/-]+\.md", read(file))}
    assert [each for each in named if not (ROOT / each).exists()] == []
