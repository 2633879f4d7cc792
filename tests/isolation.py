"""A pytest plug-in that gives the tests their own home and temporary folder, and starts watchdog.py."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# The user's terminal, threads, credentials, caches and pytest options must not reach the tests.
_HIDDEN_VARIABLES = (
    "FORCE_COLOR",
    "TTY_COMPATIBLE",
    "COLUMNS",
    "OMP_NUM_THREADS",
    "DLIO_MAX_AUTO_THREADS",
    "PYTEST_ADDOPTS",
)
_HIDDEN_PREFIXES = ("XDG_", "AWS_", "AIS_", "S3_", "S3DLIO_", "HF_", "JUPYTER", "IPYTHON")


def pytest_addoption(parser):
    parser.addoption(
        "--memory-limit",
        type=float,
        default=8.0,
        metavar="GB",
        help="End the run when its processes and files in memory take more than this. Default: 8.",
    )
    parser.addoption(
        "--measure-memory", action="store_true", help="Print the peak of that memory. This costs CPU time."
    )


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # a worker of xdist inherits all this
        return
    scratch = Path(tempfile.mkdtemp(prefix="tests-"))  # short, since it will hold Unix sockets
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    _set_environment(patch, scratch)
    _keep_s3_on_loopback(config, patch)
    watchdog = _Watchdog(config, scratch)
    config.add_cleanup(watchdog.stop)
    config.pluginmanager.register(watchdog)


def _set_environment(patch, scratch):
    for name in list(os.environ):
        if name in _HIDDEN_VARIABLES or name.startswith(_HIDDEN_PREFIXES):
            patch.delenv(name)
    # A failed test's `tmp_path` stays where pytest always keeps it.
    patch.setenv("PYTEST_DEBUG_TEMPROOT", os.environ.get("PYTEST_DEBUG_TEMPROOT", str(scratch.parent)))
    (scratch / "home").mkdir()
    patch.setenv("HOME", str(scratch / "home"))
    patch.setenv("TMPDIR", str(scratch))
    patch.setattr(tempfile, "tempdir", str(scratch))
    patch.setenv("TEST_RUN", str(scratch))  # the watchdog knows the run's orphans by this
    patch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(scratch / "hypothesis"))
    patch.setenv("HF_HUB_OFFLINE", "1")


def _keep_s3_on_loopback(config, patch):
    """An S3 client that its test gives no server gets a port that we hold, and that refuses connections."""
    closed = socket.socket()
    config.add_cleanup(closed.close)
    closed.bind(("127.0.0.1", 0))
    patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
    patch.setenv("AWS_ACCESS_KEY_ID", "no-key")
    patch.setenv("AWS_SECRET_ACCESS_KEY", "no-secret")
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")


class _Watchdog:
    """Starts watchdog.py, and tells it which tests are running."""

    def __init__(self, config, scratch):
        words = [os.getpid(), scratch, config.getoption("memory_limit")]
        if config.getoption("measure_memory"):
            words.append("--measure")
        self._process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("watchdog.py"), *map(str, words)],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # it must survive a signal to pytest's process group
        )

    def pytest_runtest_logstart(self, nodeid):
        self._send(f"start {nodeid}")

    def pytest_runtest_logfinish(self, nodeid):
        self._send(f"finish {nodeid}")

    def _send(self, line):
        try:
            self._process.stdin.write(f"{line}\n".encode())
        except BrokenPipeError:
            pytest.exit("tests/watchdog.py has ended, so nothing bounds the memory of the tests", 1)

    def stop(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(b"stop\n", timeout=30)
