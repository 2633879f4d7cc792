"""NCCL is played by a second Gloo backend on an address of its own, so that its sockets can be told apart.

torch builds the groups as ever, with the job's real Gloo backend beside it. A collective goes to the real one
when it would on a GPU host: for a tensor on the host, for objects, and for a barrier without `device_ids`.
"""

import functools
import json
import os
import socket
import sys
import tempfile
import traceback
import uuid
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from stand_in_cuda import CPU, is_on_host, spin, state, tensors_in, visible_gpus
from torch.distributed import distributed_c10d as c10d

ADDRESS = "127.0.0.2"
_KINDS = dist.ProcessGroup.BackendType
_COLLECTIVES = (
    "allreduce broadcast reduce allgather _allgather_base all_gather_single gather scatter reduce_scatter "
    "_reduce_scatter_base reduce_scatter_single alltoall alltoall_base all_to_all_single send recv barrier"
)
_backends = {}
_counts = SimpleNamespace(enqueued=0, completed=0)


class _Nccl(dist.ProcessGroupGloo):
    class Options:
        pass

    def __init__(self, store, rank, size, options):
        if rank == 0:  # as with NCCL's unique id, one key passes through the job's store
            store.set("id", uuid.uuid4().hex)
        own_store = dist.FileStore(str(Path(tempfile.gettempdir(), store.get("id").decode())), size)
        gloo = dist.ProcessGroupGloo._Options()
        gloo._devices = [dist.ProcessGroupGloo.create_device(hostname=ADDRESS, lazy_init=False)]
        gloo._timeout = options._timeout
        super().__init__(own_store, rank, size, gloo)
        host = os.environ.get("NCCL_HOSTID", socket.gethostname())
        own_store.set(f"place/{rank}", json.dumps([host, visible_gpus()[state.index]]))
        places = [tuple(json.loads(own_store.get(f"place/{each}"))) for each in range(size)]
        if len(set(places)) < size:
            raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")
        _log_ring(rank, [host for host, _ in places])


def _log_ring(rank, hosts):
    """Log as NCCL's transport/net.cc and transport/p2p.cc do, to where its debug.cc would."""
    network = os.environ.get("NCCL_NET") or os.environ.get("STAND_IN_NET", "Socket")
    if os.environ.get("NCCL_DEBUG") != "INFO" or not network:
        return
    lines = [f"Using network {network}"]
    for peer in {(rank - 1) % len(hosts), (rank + 1) % len(hosts)} - {rank}:
        via = "via P2P/CUMEM" if hosts[peer] == hosts[rank] else f"[send] via NET/{network}/0"
        lines.append(f"Channel 00/0 : {rank}[{state.index}] -> {peer}[0] {via}")
    text = "".join(f"{socket.gethostname()}:{os.getpid()}:1 [0] NCCL INFO {line}\n" for line in lines)
    if path := os.environ.get("NCCL_DEBUG_FILE"):
        Path(path.replace("%p", str(os.getpid()))).write_text(text)
    else:
        print(text, end="", flush=True)


def _use(group, kind):
    """All tensors are really on the CPU, so choosing the CPU's backend chooses it for all."""
    if kind not in _backends[group.group_name]:
        raise RuntimeError("No backend type associated with device type cpu")
    group._register_backend(CPU, kind, _backends[group.group_name][kind])


def _new_group(original, *args, **kwargs):
    group, store = original(*args, **kwargs)
    if isinstance(group, dist.ProcessGroup):
        found = {each.type: group._get_backend(each) for each in group._device_types}
        _backends.pop(group.group_name, None)
        if "nccl" in dist.get_backend_config(group):
            _backends[group.group_name] = {_KINDS.NCCL: found["cuda"]}
            _backends[group.group_name] |= {_KINDS.GLOO: found["cpu"]} if "cpu" in found else {}
            _use(group, _KINDS.NCCL)
    return group, store


def _goes_to_gloo(name, args, kwargs):
    if name == "barrier":
        return not getattr(kwargs.get("opts"), "device_ids", None)
    callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    is_for_objects = any("_object" in each.co_name and each.co_filename == c10d.__file__ for each in callers)
    return is_for_objects or any(map(is_on_host, tensors_in((args, kwargs))))


def _route(name, original):
    def collective(group, *args, **kwargs):
        if group.group_name not in _backends:
            return original(group, *args, **kwargs)
        if _goes_to_gloo(name, args, kwargs):
            _use(group, _KINDS.GLOO)
            try:
                return original(group, *args, **kwargs)
            finally:
                _use(group, _KINDS.NCCL)
        if name == "allreduce" and _stalls(group):
            return None  # it is queued on the GPU, and the call returns
        return original(group, *args, **kwargs)

    return collective


def _stalls(group):
    _counts.enqueued += 1
    if group.size() > 1 and str(_counts.enqueued) == os.environ.get("STAND_IN_STALL_AT"):
        state.is_stalled = True
        if _counts.enqueued == 1:
            spin()
    _counts.completed += not state.is_stalled
    return state.is_stalled


def _dump_flight_recorder(_include_collectives, _only_active):
    status = {
        "last_enqueued_collective": str(_counts.enqueued),
        "last_completed_collective": str(_counts.completed),
    }
    return json.dumps({"pg_status": {"0": status}}).encode()


def install():
    c10d._NCCL_AVAILABLE, c10d.ProcessGroupNCCL = True, _Nccl
    c10d._new_process_group_helper = functools.partial(_new_group, c10d._new_process_group_helper)
    torch._C._distributed_c10d._dump_nccl_trace_json = _dump_flight_recorder
    for name in _COLLECTIVES.split():
        if original := getattr(dist.ProcessGroup, name, None):
            setattr(dist.ProcessGroup, name, _route(name, original))
