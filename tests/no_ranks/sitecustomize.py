"""End a fork server or a launcher's rank at once, and leave a note for tests/guards.py.

Python runs this file at the start of each process that a test without the `ranks` marker starts.
"""

import os
import sys


def _refuse(what):
    with open(os.environ["TEST_NOTE_OF_RANKS"], "w") as note:  # noqa: PTH123 (pathlib would slow each start)
        note.write(what)
    os._exit(1)


if any("trainmark.cluster.forkserver" in word for word in sys.orig_argv):
    _refuse("a fork server")
if not os.environ.keys().isdisjoint(("TORCHELASTIC_RUN_ID", "PMI_RANK", "OMPI_COMM_WORLD_RANK")):
    _refuse("a rank under a launcher")
