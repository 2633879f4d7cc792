import os
import subprocess

import pytest
from hypothesis import HealthCheck, settings
from io_plugins import ENTRY_POINTS
from support import Command

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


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


for _name in ("FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS", "OMP_NUM_THREADS"):
    os.environ.pop(_name, None)
