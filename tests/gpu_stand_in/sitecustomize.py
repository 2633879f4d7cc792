"""A stand-in for CUDA and NCCL, under which the code of a GPU job runs on CPUs.

It shows that the code runs, what it asks of Gloo and the store, and how it meets a wait that spins. It shows
nothing about a GPU's kernels, streams, memory or speed. Put this folder on PYTHONPATH, and set:

    STAND_IN_GPUS      The number of GPUs. Default: 2.
    STAND_IN_GEMM_S    The seconds that a large matrix product takes. Default: 0.0003.
    STAND_IN_HOST      The host's name, so that processes on one machine count as several hosts.
    STAND_IN_SYSFS     The folder that stands for /sys/class/infiniband.
    STAND_IN_NET       The network that NCCL logs between hosts. Default: Socket. If empty, it logs nothing.
    STAND_IN_STALL_AT  In jobs of several ranks, the all-reduce that never finishes. The first starts NCCL.
"""

import importlib.util
import os
import socket
import sys
from pathlib import Path


def _patch_torch(_):
    sys.path.append(str(Path(__file__).parent))  # a fork server takes its supervisor's path
    import stand_in_cuda
    import stand_in_nccl

    stand_in_cuda.install()
    stand_in_nccl.install()


def _patch_facts(facts):
    facts._INFINIBAND = Path(os.environ.get("STAND_IN_SYSFS", facts._INFINIBAND))


class _AfterImport:
    """Patches a module once it is imported, so that a process without torch stays without it."""

    def __init__(self, patches):
        self._patches = patches

    def find_spec(self, name, *_):
        if not (patch := self._patches.pop(name, None)):
            return None
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), patch(module))
        self._patches[name] = patch  # the caller may only have asked whether the module exists
        return spec


sys.meta_path.insert(0, _AfterImport({"torch": _patch_torch, "trainmark.cluster.host.facts": _patch_facts}))
if "STAND_IN_HOST" in os.environ:
    socket.gethostname = lambda: os.environ["STAND_IN_HOST"]
