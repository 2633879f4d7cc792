import gc
import importlib.util
import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest
from io_plugins import ENTRY_POINTS
from support import Command, require_containment

from trainmark.cli.main import main

pytest_plugins = ["tiers", "guards", "isolation", "fork_servers", "caches"]
_HAVE_THE_LONGEST_TESTS = ("test_planted.py", "test_scaling_layouts.py")

if importlib.util.find_spec("hypothesis"):  # `make test-gpu` does without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        max_examples=60,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )
    settings.load_profile("seeded")
gc.set_threshold(50_000)  # or importing torch and TensorFlow is much slower


def pytest_collection_modifyitems(items):
    """Run long tests first and quick files last, and within a file the cases of one loader together.

    That keeps all workers busy until the end. A loader's library has its own fork servers, which
    take seconds to start, and only the last four are kept.
    """

    def loader_of(item):
        return str(item.callspec.params.get("loader", "")) if hasattr(item, "callspec") else ""

    def place(file):
        is_quick = not any(item.get_closest_marker(name) for item in file for name in ("ranks", "slow"))
        return file[0].path.name not in _HAVE_THE_LONGEST_TESTS, is_quick

    files = [list(group) for _, group in itertools.groupby(items, key=lambda item: item.path)]
    items[:] = [item for file in sorted(files, key=place) for item in sorted(file, key=loader_of)]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start():
    """Starts programs, and requires that none of them leaves a process behind."""
    commands = []

    def start(*args, **options):
        commands.append(Command(args, **options))
        return commands[-1]

    yield start
    assert [process for command in commands for process in command.clean_up()] == []


@pytest.fixture
def cli(start):
    return lambda *args, **options: start("-m", "trainmark", *args, **options).finish()


@pytest.fixture
def cli_here(monkeypatch, capfd):
    """As `cli`, but in this process, which spares a command and its fork server the import of torch."""

    def cli_here(*args):
        monkeypatch.setattr(sys, "argv", ["trainmark", *map(str, args)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capfd.readouterr()
        return SimpleNamespace(code=ending.value.code, out=out, err=err)

    return cli_here


@pytest.fixture
def plug_ins(tmp_path, monkeypatch):
    (info := tmp_path / "site" / "io_plugins-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: io-plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(info.parent)


@pytest.fixture
def mount(tmp_path):
    """Mounts a file system in memory on `data`."""
    require_containment()

    def mount(kind, options="defaults"):
        (tmp_path / "data").mkdir()
        subprocess.run(["mount", "-t", kind, "-o", options, kind, tmp_path / "data"], check=True)

    yield mount
    subprocess.run(["umount", "-l", tmp_path / "data"], check=False, capture_output=True)
