"""Run one benchmark after another on namespace hosts, whose ranks join only once."""

import contextlib
import itertools
import json
import os
import tempfile
from pathlib import Path

from support import ROOT, Command, wait_for

import trainmark


@contextlib.contextmanager
def joined(hosts, numbers):
    """Yield a function like `trainmark.run`. `numbers` has the host of each rank."""
    folder = Path(tempfile.mkdtemp(dir=hosts.shared))
    os.mkfifo(orders := folder / "orders")
    script = ROOT / "tests" / "shaped_runs.py"
    commands = [Command([*words[:-2], script, orders], python=False) for words in hosts.by_hand(numbers)]
    folders = (folder / str(number) for number in itertools.count())
    with open(os.open(orders, os.O_RDWR), "w", buffering=1) as pipe:  # noqa: PTH123

        def run(*names, within_s=60, **settings):
            pipe.write(
                json.dumps([names, {"device": "emulated"} | settings, str(out := next(folders))]) + "\n"
            )
            wait_for(
                lambda: (out / "done").exists() or commands[0].process.poll() is not None, within_s=within_s
            )
            result = trainmark.load(out)
            assert result.status == "complete", result.errors
            return result

        yield run
    assert [command.finish().code for command in commands] == [0] * len(commands)
    assert [process for command in commands for process in command.clean_up()] == []
