"""What users see of the stored results, and the help pages, against the files in tests/snapshots.

After a change that you chose, run `make snapshots` and read the difference with `git diff`.
"""

import io
import os
import re
from pathlib import Path

import pytest
from reports import DATA, KINDS, stored
from rich.console import Console
from support import COMMANDS, ROOT

from trainmark.report import terminal

SNAPSHOTS = ROOT / "tests" / "snapshots"
RENEWING = bool(os.environ.get("TRAINMARK_RENEW_SNAPSHOTS"))
SUFFIXES = {
    "html": "html",
    "markdown": "md",
    "csv": "csv",
    "junit": "xml",
    "trace": "json",
    "prometheus": "prom",
}
SHOWN = (*KINDS, "accept", "plan", "profile", "breakdown")
ONLY_FOR = {"trace": "io", "prometheus": "validate"}


def snapshot(name, text):
    """The lines of `text`, and those of its snapshot."""
    lines = [line.rstrip() for line in text.splitlines()]
    if RENEWING:
        (SNAPSHOTS / name).write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return lines, (SNAPSHOTS / name).read_text(encoding="utf-8").splitlines()


def path_of(kind):
    return DATA / "result-1.json" if kind == "validate" else DATA / "reports" / kind


@pytest.mark.parametrize("kind", SHOWN)
def test_the_terminal(kind):
    console = Console(file=io.StringIO(), width=100, highlight=False)
    console.print(terminal.render(stored(kind), console.width))
    found, expected = snapshot(f"{kind}.txt", console.file.getvalue())
    assert found == expected


@pytest.mark.parametrize(
    ("kind", "export"),
    [(kind, export) for kind in KINDS for export in SUFFIXES if ONLY_FOR.get(export, kind) == kind]
    + [(kind, "html") for kind in SHOWN if kind not in KINDS],
)
def test_the_page_and_the_exports(cli_here, kind, export):
    done = cli_here("report", path_of(kind), "--format", export, "-o", "out")
    assert done.code == 0, done.err
    text = Path("out").read_text(encoding="utf-8")
    if export == "html":  # one element on a line, so that a difference can be read
        text = re.sub(r"<style>.*</style>", "", text, flags=re.DOTALL).replace("><", ">\n<")
    found, expected = snapshot(f"{kind}.{SUFFIXES[export]}", text)
    assert found == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_comparison(cli_here, kind):
    done = cli_here("compare", path_of(kind), path_of(kind))
    found, expected = snapshot(f"{kind}-compared.txt", f"{done.out}exit {done.code}")
    assert found == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_help_loses_no_line(cli_here, command):
    """A new benchmark adds its settings to the help, so more lines are allowed."""
    done = cli_here(*command.split(), "--help")
    found, expected = snapshot(f"help-{command or 'trainmark'}.txt", done.out)
    assert [line for line in expected if line not in found] == []
