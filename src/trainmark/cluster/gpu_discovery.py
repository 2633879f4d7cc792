"""Find out which GPU each of a launcher's ranks would use."""

import collections
from dataclasses import replace

import torch

from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.worker.base import Worker
from trainmark.cluster.worker.rank import own_gpu
from trainmark.core.errors import UsageError
from trainmark.core.result import Gpu
from trainmark.core.units import name_all, plural

_RankGpu = tuple[Gpu, int]
"""A rank's GPU, and the number of GPUs that the rank sees."""


def describe_gpu(index: int) -> Gpu:
    found = torch.cuda.get_device_properties(index)
    return Gpu(index=index, name=found.name, memory_bytes=found.total_memory, uuid=str(found.uuid))


def _find_own_gpu(_: Worker) -> _RankGpu | None:
    return (describe_gpu(own_gpu().index), count) if (count := torch.cuda.device_count()) else None


def discover(executor: JobExecutor, ranks: int, *, needed: bool) -> tuple[list[Gpu], list[str]]:
    """Return a GPU for each rank (or none, if there are none and none is `needed`), and any warnings."""
    seen = replace(executor, cuda=False, group=False).run(_find_own_gpu, ranks=ranks)
    return judge(seen, [slot.host.name for slot in executor.cluster.slots(ranks)], needed=needed)


def judge(seen: list[_RankGpu | None], hosts: list[str], *, needed: bool) -> tuple[list[Gpu], list[str]]:
    if not needed and not any(seen):
        return [], []
    if lacking := list(dict.fromkeys(host for host, gpu in zip(hosts, seen, strict=True) if gpu is None)):
        raise UsageError(
            f"no GPU was found on {name_all(lacking)}; give each rank one, or use device cpu or emulated"
        )
    by_host = collections.defaultdict(list)
    for host, each in zip(hosts, filter(None, seen), strict=True):
        by_host[host].append(each)
    for host, own in by_host.items():
        if (distinct := len({gpu.uuid for gpu, _ in own})) < len(own):
            raise UsageError(
                f"{len(own)} ranks on {host} need a GPU each, and they have {plural(distinct, 'GPU')}; start "
                "fewer there, or use device cpu or emulated"
            )
    spare = [host for host, own in by_host.items() if own[0][1] > len(own)]
    notes = [f"Some GPUs of {name_all(spare)} have no rank; start one process for each GPU."] if spare else []
    return [each[0] for own in by_host.values() for each in own], notes
