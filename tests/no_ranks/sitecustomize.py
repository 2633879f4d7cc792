"""Refuse to start a rank or a fork server, and leave a note for tests/guards.py.

Python runs this file at the start of each process that a test without the `ranks` marker starts.
"""

import os
import sys


def _refuse(what):
    if path := os.environ.get("TEST_NOTE_OF_RANKS"):
        with open(path, "w") as note:  # noqa: PTH123 (pathlib would slow each start)
            note.write(what)
        raise SystemExit(f"This test may not start {what}.")


def _refuse_a_fork_server(event, args):
    if event == "subprocess.Popen" and "forkserver import main" in str(args[1]):
        _refuse("a fork server")


sys.addaudithook(_refuse_a_fork_server)
if not os.environ.keys().isdisjoint(("TORCHELASTIC_RUN_ID", "PMI_RANK", "OMPI_COMM_WORLD_RANK")):
    _refuse("a rank under a launcher")
