"""Running programs for real, and small settings that several tests share."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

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
        self._files = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        self.process = subprocess.Popen(
            [*[sys.executable] * python, *map(str, args)],
            stdin=subprocess.DEVNULL,
            stdout=self._files[0],
            stderr=self._files[1],
            env=os.environ | (env or {}) | {"TEST_MARK": self._mark},
        )

    def finish(self):
        self.code = self.process.wait(240)
        for file in self._files:
            file.seek(0)
        self.out, self.err = (file.read() for file in self._files)
        return self

    def family(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TEST_MARK") == self._mark
        ]

    def clean_up(self):
        """Kill what is still there after some seconds, and return it."""
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not self.family(), within_s=10)
        left = self.family()
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        for file in self._files:
            file.close()
        return left


def program(name):
    """Its path. A test that lacks it is skipped."""
    found = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    if not found:
        pytest.skip(f"needs the program {name}")
    return found
