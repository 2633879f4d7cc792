"""A pytest plug-in that fails a test which starts a rank without a marker, or whose run lost its report."""

import os
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest
from no_ranks import sitecustomize  # the import guards pytest's own process too
from support import Command

_MAY_START_RANKS = ("ranks", "idle", "alone", "root", "cuda")
_NEEDS_MARKER = (
    "This test started {}, so it cannot be part of `make check`. Mark it with @pytest.mark.ranks, or its "
    "module with `pytestmark = pytest.mark.ranks`. `trainmark io` starts a fork server even for input that "
    "it then refuses."
)
_BROKEN_REPORT = "could not be drawn"
_REPORT_IS_MISSING = (
    "A run in this test survived a fault in its report. If the test plants that fault, mark it with "
    "@pytest.mark.breaks_report. The run said:\n{}"
)
_NOTE = pytest.StashKey[Path]()
_OUTPUT = pytest.StashKey[list]()
_SECTIONS_SEEN = pytest.StashKey[int]()
_HAS_FAILED = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """This is no fixture, since it must also cover the fixtures of a whole module."""
    with pytest.MonkeyPatch.context() as patch:
        _record_output(item, patch)
        if not any(map(item.get_closest_marker, _MAY_START_RANKS)):
            _forbid_ranks(item, patch)
        return (yield)


def _forbid_ranks(item, patch):
    """Have each new Python process run no_ranks/sitecustomize.py.

    A fork server that an earlier test left is not reused, since it was started with another PYTHONPATH.
    """
    item.stash[_NOTE] = Path(tempfile.gettempdir(), f"started-{uuid.uuid4().hex}")
    patch.setenv("TEST_NOTE_OF_RANKS", str(item.stash[_NOTE]))
    patch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)


def _record_output(item, patch):
    """Keep a copy of the output that the test reads itself, which pytest's own capture never gets."""
    output = item.stash[_OUTPUT] = []

    def record(owner, name):
        original = getattr(owner, name)

        def recording(*args, **options):
            result = original(*args, **options)
            for text in filter(None, result):
                output.append(text.decode(errors="replace") if isinstance(text, bytes) else text)
            return result

        patch.setattr(owner, name, recording)

    record(pytest.CaptureFixture, "readouterr")
    record(subprocess.Popen, "communicate")
    record(Command, "output")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    complaint = _started_ranks(item) or _broken_report(item, report)
    if complaint and _HAS_FAILED not in item.stash:
        item.stash[_HAS_FAILED] = True
        report.outcome, report.longrepr = "failed", complaint
    return report


def _started_ranks(item):
    note = item.stash.get(_NOTE, None)
    if note is None or not note.exists():
        return None
    return _NEEDS_MARKER.format(note.read_text())


def _broken_report(item, report):
    """Search what was printed or logged since the last phase of the test."""
    sections = report.sections[item.stash.get(_SECTIONS_SEEN, 0) :]
    texts = [*item.stash[_OUTPUT], *(text for _, text in sections)]
    item.stash[_SECTIONS_SEEN] = len(report.sections)
    item.stash[_OUTPUT].clear()
    if report.failed or item.get_closest_marker("breaks_report"):
        return None
    lines = [line for text in texts for line in text.splitlines() if _BROKEN_REPORT in line]
    return _REPORT_IS_MISSING.format(lines[0]) if lines else None
