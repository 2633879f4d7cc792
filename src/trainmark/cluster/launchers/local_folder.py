"""The folder in which a launcher's processes on one host meet."""

import os
from pathlib import Path

from trainmark.core.launch_env import LaunchEnv
from trainmark.core.launch_parents import launcher_id


def private_folder(env: LaunchEnv) -> Path:
    """Return the path of a folder that the launcher's processes on this host share, also across restarts.

    It is not under TMPDIR, which may differ between ranks.
    """
    return Path(f"/tmp/trainmark-{os.getuid()}-{launcher_id(env.kind, env.marker)}")
