"""A pytest plug-in that lets the runs in pytest's own process share their fork servers.

trainmark keeps a server for each list of modules, and only the last four. The tests use dozens of lists, and
would import torch again for most of them. A command that a test starts is not affected.
"""

import pytest

from trainmark.cluster import node_agent, spawner

_LOADERS = "trainmark.data.loaders"
# For each module that imports a large library, the module by which the shared server is known.
_LARGE = {
    spawner.GROUP_LIBRARIES[0]: spawner.GROUP_LIBRARIES[0],
    f"{_LOADERS}.pytorch": spawner.GROUP_LIBRARIES[0],
    f"{_LOADERS}.tensorflow": f"{_LOADERS}.tensorflow",
    f"{_LOADERS}.dali": f"{_LOADERS}.dali",
    f"{_LOADERS}.native_dali": f"{_LOADERS}.dali",
}


def _get_shared_server(libraries):
    """Return the server that has the same large libraries, and have it import the other modules too."""
    server = spawner.get_fork_server(
        tuple(dict.fromkeys(_LARGE[name] for name in libraries if name in _LARGE))
    )
    if server.libraries != libraries:
        server.extend(libraries)
    return server


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setattr(node_agent, "get_fork_server", _get_shared_server)
    # A server outlives the test that starts it, and torch cannot be imported in a folder that was removed.
    patch.setattr(spawner, "_BOOT", f"import os; os.chdir('/'); {spawner._BOOT}")
