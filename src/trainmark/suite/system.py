"""What a result records about the hosts and the software."""

import contextlib
import platform
from collections.abc import Sequence

from trainmark import __version__
from trainmark.cluster.base import Cluster
from trainmark.cluster.host import facts
from trainmark.core.jobs import Device
from trainmark.core.result import Gpu, System
from trainmark.workload.schema import Workload

_DALI = ("nvidia-dali-cuda120", "nvidia-dali-cuda130")
_PACKAGES = {
    "pytorch": ("torch",),
    "tensorflow": ("tensorflow", "tensorflow-cpu"),
    "dali": _DALI,
    "native_dali": _DALI,
    "hdf5": ("h5py",),
    "png": ("pillow",),
    "jpeg": ("pillow",),
    "parquet": ("pyarrow",),
}


def describe_loading_system(cluster: Cluster, workload: Workload, *, with_versions: bool) -> System:
    used = (workload.loader_key, workload.format_key)
    through_torch = workload.workflow.checkpoint and workload.checkpoint.mechanism != "files"
    packages = [
        "numpy",
        *["torch"] * through_torch,
        *(package for name in used for package in _PACKAGES.get(name, ())),
    ]
    return describe_system(cluster, "emulated", workload.ranks, [], packages if with_versions else [])


def describe_system(
    cluster: Cluster, device: Device, ranks: int, gpus: list[Gpu], packages: Sequence[str]
) -> System:
    """`gpus` are in the order of the ranks."""
    versions = {"trainmark": __version__, "python": platform.python_version()}
    for package in packages:
        from importlib import metadata  # slow to import, and a plan names no package

        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return System(
        device=device,
        backend="nccl" if device == "cuda" else "gloo",
        hosts=[
            each.model_copy(update={"gpus": gpus[first : first + each.ranks]})
            for each, first in zip(cluster.hosts(ranks), cluster.first_ranks(ranks), strict=True)
        ],
        launcher=cluster.launcher,
        versions=versions,
        environment=dict(sorted(cluster.tuning_variables(ranks).items())),
        batch_scheduling=any(
            facts.wants_batch_scheduling(len(each.ranks), each.cores) for each in cluster.machines(ranks)
        ),
    )
