"""The variables that a rank of a GPU job sets before it joins, and what NCCL's log says of its transports."""

import os
import re
import tempfile
from typing import IO

# NCCL logs each connection, as in `Channel 00/0 : 7[7] -> 8[0] [send] via NET/IB/3/GDRDMA`.
_CONNECTION = re.compile(r"\bvia (P2P|SHM|(?:COLL)?NET/[^/\n]+)")
# aws-ofi-nccl has one name for all of libfabric's providers, of which `tcp` is one.
_PROVIDER = re.compile(r"NET/OFI Selected provider is (\w+)", re.IGNORECASE)


def connect_gloo_lazily() -> None:
    """Or Gloo, which a GPU job has only for CPU tensors, connects each rank to every other at its start."""
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")


def share_gpu(rank: int) -> None:
    """NCCL refuses two ranks on one GPU unless it takes them for different hosts, which meet over sockets."""
    os.environ.update(
        NCCL_HOSTID=f"trainmark-{rank}", NCCL_NET="Socket", NCCL_NVLS_ENABLE="0", NCCL_MNNVL_ENABLE="0"
    )


def capture_log() -> IO[str]:
    """Send NCCL's log to a file without a name. NCCL reads these variables once, when it first logs."""
    log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (it lasts as long as the rank)
    path = f"/proc/self/fd/{log.fileno()}"
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=path)
    return log


def transports_in(log: str) -> set[str]:
    """Return the transports of the connections in a log, such as `P2P`, `NET/IB` and `NET/Libfabric/efa`."""
    found, provider = set(_CONNECTION.findall(log)), _PROVIDER.search(log)
    return {f"{each}/{provider[1]}" if provider and "Libfabric" in each else each for each in found}
