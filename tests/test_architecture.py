"""Rules of the design that the import contracts in pyproject.toml cannot express."""

import ast
import subprocess
import sys

import pytest
from support import ROOT

from trainmark import registry

SOURCE = ROOT / "src" / "trainmark"
MAY_KNOW_NAMES = ("benchmarks/", "compat/", "core/old_results.py")
# These words name a benchmark or a metric too, but mean something else in these files.
OTHER_MEANINGS = {
    "__main__.py": {"io"},  # the command
    "cluster/launchers/membership.py": {"files"},  # a key of a message
    "comparison/verdict.py": {"steps"},  # a kind of noise
    "data/feed.py": {"memory"},  # a value of reader.read_type
    "runner/judging.py": {"throughput_drift"},  # a kind of finding
    "runner/notes.py": {"step_time"},  # the setting
    "training/benchmark_trainer.py": {"memory"},  # a value of balance
    "training/trainer/trainer.py": {"memory"},
    "workload/shards.py": {"files"},  # a value of checkpoint.mechanism
}


def compared_strings(source):
    """The strings that the code compares with, matches, or selects metrics by."""
    for node in ast.walk(ast.parse(source)):
        is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        is_lookup = is_call and node.func.attr in ("select", "metric", "check", "startswith")
        if is_lookup or isinstance(node, ast.Compare | ast.MatchValue):
            yield from (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))


@pytest.mark.parametrize("source", ['name == "a"', 'name in ("b", "a")', 'result.select("a")'])
def test_a_branch_on_a_name_is_seen(source):
    assert "a" in compared_strings(source)


def test_shared_code_branches_on_no_name_of_a_benchmark_or_a_metric():
    declared = [registry.built_in(name).declared for name in registry.BUILT_IN]
    names = {*registry.BUILT_IN, *(each.name for own in declared for each in (*own.metrics, *own.checks))}
    files = {file.relative_to(SOURCE).as_posix(): file for file in SOURCE.rglob("*.py")}
    found = {
        path: names.intersection(compared_strings(file.read_text())) - OTHER_MEANINGS.get(path, set())
        for path, file in files.items()
        if not path.startswith(MAY_KNOW_NAMES)
    }
    assert {path: words for path, words in found.items() if words} == {}


def test_no_declaration_imports_torch():
    code = "import sys; from trainmark.registry import *; [*map(built_in, BUILT_IN)]; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "trainmark.benchmarks.scaling.declaration" in modules and "torch" not in modules.split()
