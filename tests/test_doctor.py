"""`trainmark doctor`, with problems planted."""

import json
import subprocess
import sys

import pytest

from trainmark.cluster.host import limits

pytestmark = pytest.mark.ranks

PLANTED = """if True:
    import resource, sys
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    sys.modules["pyarrow"] = None
    sys.argv = ["trainmark", "doctor", "--json"]
    from trainmark.__main__ import main
    main()
"""


def test_a_missing_extra_and_a_low_limit_are_named_with_their_remedies(start):
    command = start("-c", PLANTED).finish()
    signs = {sign["subject"]: sign for sign in json.loads(command.out)}
    assert command.code == 1 and (signs["backends"]["state"], signs["extra s3"]["state"]) == ("ok", "ok")
    assert signs["open files"]["state"] == "problem" and "ulimit -n" in signs["open files"]["remedy"]
    assert (
        signs["extra parquet"]["state"] == "note" and "trainmark[parquet]" in signs["extra parquet"]["remedy"]
    )


@pytest.mark.root
def test_a_tiny_shared_memory_folder_is_named():
    script = 'mount -t tmpfs -o size=4m tmpfs /dev/shm && exec "$0" -m trainmark doctor'
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, sys.executable],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1 and "PROBLEM  shared memory" in done.stdout and "--shm-size" in done.stdout


def test_an_ample_folder_is_no_problem(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "_SHARED_MEMORY", tmp_path)
    assert limits._shared_memory().state == "ok"
