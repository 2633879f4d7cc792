import gc
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from io_plugins import ENTRY_POINTS
from support import Command

from trainmark.cli.main import main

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


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _every_report_is_drawn(caplog):
    """A run survives a fault in its report, so without this no test's run would show one."""
    yield
    said = [each.getMessage() for each in caplog.get_records("call") if each.name == "trainmark"]
    assert [each for each in said if "could not be drawn" in each] == []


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

    def mount(kind, options="defaults"):
        (tmp_path / "data").mkdir()
        if subprocess.run(
            ["mount", "-t", kind, "-o", options, kind, tmp_path / "data"], check=False
        ).returncode:
            pytest.skip("mounting needs root")

    yield mount
    subprocess.run(["umount", "-l", tmp_path / "data"], check=False, capture_output=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        needed = item.get_closest_marker("cuda").kwargs.get("gpus", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} GPU(s)")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("cuda") else _refuse_a_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_a_skip_in_ci((yield))


def _refuse_a_skip_in_ci(report):
    """CI has all that the tests need but GPUs, so a skip there is a test that was lost."""
    if os.environ.get("TRAINMARK_CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[-1]}; CI may skip only the tests marked cuda"
    return report


for _name in ("FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS", "OMP_NUM_THREADS"):
    os.environ.pop(_name, None)
