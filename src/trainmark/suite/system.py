"""What a result records about the hosts and the software."""

import contextlib
import platform
from collections.abc import Sequence

from trainmark import __version__
from trainmark.cluster import host
from trainmark.cluster.site import Site
from trainmark.core.jobs import Device
from trainmark.core.result import Gpu, System
from trainmark.core.workload.schema import Workload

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


def describe_loading_system(site: Site, workload: Workload, *, with_versions: bool) -> System:
    used = (workload.reader.data_loader, workload.dataset.format)
    through_torch = workload.workflow.checkpoint and workload.checkpoint.mechanism != "files"
    packages = [
        "numpy",
        *["torch"] * through_torch,
        *(package for name in used for package in _PACKAGES.get(name, ())),
    ]
    return describe_system(site, "emulated", workload.ranks, [], packages if with_versions else [])


def describe_system(
    site: Site, device: Device, ranks: int, gpus: list[Gpu], packages: Sequence[str]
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
            for each, first in zip(site.hosts(ranks), site.first_ranks(ranks), strict=True)
        ],
        launcher=site.launcher,
        versions=versions,
        environment=dict(sorted(site.steering(ranks).items())),
        batch_scheduling=any(
            host.wants_batch_scheduling(len(each.ranks), each.cores) for each in site.machines(ranks)
        ),
    )
