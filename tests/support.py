"""Running programs for real, and small settings that several tests share."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

COMMANDS = (
    *("", "accept", "plan", "profile", "validate", "run", "tune", "io"),
    *("report", "compare", "history", "doctor", "list"),
)
ROOT = Path(__file__).parent.parent
MODELS = Path(__file__).parent / "own_models.py"

BRIEF = {"steps": 3, "warmup": 2, "duration": "200ms"}
TINY = {"device": "emulated", "step_time": "5ms", "tensor_dims": [32, 32]}
SMALL_MODELS = {
    "tensors": {"step_time": "2ms", "tensor_dims": [33, 17]},
    "mlp": {"mlp": {"layers": 2, "width": 33}},
    "cnn": {"cnn": {"blocks": [1, 1], "width": 4, "image_size": 32, "classes": 5}},
    "transformer": {
        "transformer": {"layers": 2, "width": 16, "heads": 2, "vocab_size": 51, "context": 16},
        "sequence_length": 8,
    },
}
TINY_WORDS = ["--device", "emulated", "step_time=5ms", "tensor_dims=[32,32]", "steps=3", "warmup=2"]


def wait_for(condition, within_s=120):
    deadline = time.monotonic() + within_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


class Command:
    """A process, by default of Python. It and all that descend from it carry a mark in their environment."""

    def __init__(self, args, env=None, python=True):
        self._mark = uuid.uuid4().hex
        self._files = [tempfile.TemporaryFile("w+", errors="replace") for _ in range(2)]  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, *map(str, args)] if python else list(map(str, args)),
            stdin=subprocess.DEVNULL,
            stdout=self._files[0],
            stderr=self._files[1],
            env=os.environ | (env or {}) | {"TEST_MARK": self._mark},
        )

    def finish(self):
        self.code = self.process.wait(240)
        self.out, self.err = self.output()
        return self

    def output(self):
        """Return what it has written to standard output and to standard error."""
        for file in self._files:
            file.seek(0)
        return [file.read() for file in self._files]

    def family(self):
        return [
            process
            for process in psutil.process_iter(["environ", "name"])
            if (process.info["environ"] or {}).get("TEST_MARK") == self._mark
        ]

    def clean_up(self):
        """Kill what is still there after some seconds, and return it."""
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not self.family(), within_s=10)
        signal_all(left := self.family())
        self.process.wait()
        self.output()  # guards.py reads along, also if the test never asked for it
        for file in self._files:
            file.close()
        return left


def signal_all(processes, number=signal.SIGKILL):
    """Any of them may have ended since it was listed, as a child does when its parent is killed."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def program(name):
    """Its path. A test that lacks it is skipped."""
    found = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    if not found:
        pytest.skip(f"needs the program {name}")
    return found


def unpack_h100_ports(folder):
    """Fill the folder with a real host's /sys/class/infiniband. A test that lacks the sample is skipped."""
    sample = ROOT.parent / "shared" / "samples" / "infiniband" / "sys-class-infiniband-h100.tar.gz"
    if not sample.exists():
        pytest.skip(f"needs {sample}")
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-xzf", sample, "--no-same-owner", "-C", folder], check=True)
    return folder


def is_contained():
    """Say whether this process runs in the private namespaces that contained.sh makes."""
    try:
        outer = Path("/run/trainmark-outer-namespaces").read_text().split()
    except OSError:
        return False
    own = [str(Path("/proc/self/ns", kind).readlink()) for kind in ("mnt", "net", "pid")]
    return len(outer) == len(own) and set(outer).isdisjoint(own)


def require_containment():
    """Call this before any work as root. A test that is marked gets here only inside the namespaces."""
    if not is_contained():
        pytest.fail("This test needs root. Mark it with @pytest.mark.root, and run `make test-root`.")
