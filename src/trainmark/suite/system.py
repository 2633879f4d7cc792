"""What a result records about the machine and the software."""

import contextlib
import os
import platform
from collections.abc import Sequence

from trainmark import __version__
from trainmark.cluster import host
from trainmark.cluster.spawner import rank_environment
from trainmark.core.jobs import Device
from trainmark.core.result import Gpu, System
from trainmark.core.workload.schema import Workload

_STEERING = ("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "CUDA_", "CUBLAS_", "OMP_", "MKL_")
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


def describe_loading_system(workload: Workload, *, with_versions: bool) -> System:
    used = (workload.reader.data_loader, workload.dataset.format)
    through_torch = workload.workflow.checkpoint and workload.checkpoint.mechanism != "files"
    packages = [
        "numpy",
        *["torch"] * through_torch,
        *(package for name in used for package in _PACKAGES.get(name, ())),
    ]
    return describe_system("emulated", workload.ranks, [], packages if with_versions else [])


def describe_system(device: Device, ranks: int, gpus: list[Gpu], packages: Sequence[str]) -> System:
    versions = {"trainmark": __version__, "python": platform.python_version()}
    for package in packages:
        from importlib import metadata  # slow to import, and a plan names no package

        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return System(
        device=device,
        backend="nccl" if device == "cuda" else "gloo",
        hosts=[host.describe(ranks, gpus)],
        versions=versions,
        environment={
            name: os.fsencode(value).decode(errors="replace")
            for name, value in sorted(rank_environment().items())
            if name.startswith(_STEERING)
        },
        batch_scheduling=host.wants_batch_scheduling(ranks),
    )
