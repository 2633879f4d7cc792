"""A pytest plug-in that spares each run in pytest's own process the reading of files that no test changes.

Reading them would take half of this process's time in a small run of `io`, and the tests make thousands.
"""

import copy
import functools
import sys
from importlib import metadata

import pytest

from trainmark.core.yamlfile import read_own_yaml
from trainmark.parallel import accelerators
from trainmark.workload import reading


@pytest.fixture(scope="session", autouse=True)
def _read_the_installation_once(tmp_path_factory):
    scan, tests_folders = metadata.entry_points, str(tmp_path_factory.getbasetemp())
    scan_once, read_once = functools.cache(scan), functools.cache(read_own_yaml)

    def entry_points(**selection):
        """A test that installs a plug-in adds a folder of its own to the path."""
        has_plug_ins = any(str(each).startswith(tests_folders) for each in sys.path)
        return (scan if has_plug_ins else scan_once)(**selection)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metadata, "entry_points", entry_points)
        for module in (accelerators, reading):
            patch.setattr(module, "read_own_yaml", lambda path: copy.deepcopy(read_once(path)))
        yield
