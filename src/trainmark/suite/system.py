"""What a result records about the machine and the software."""

import contextlib
import os
import platform
from collections.abc import Mapping
from importlib import metadata

from trainmark import __version__
from trainmark.cluster import host
from trainmark.cluster.spawner import rank_environment
from trainmark.core.result import Gpu, System
from trainmark.core.settings import Settings

_STEERING = ("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "CUDA_", "CUBLAS_", "OMP_", "MKL_")


def describe_system(settings: Settings, gpus: list[Gpu], device_versions: Mapping[str, str]) -> System:
    assert settings.device != "auto"
    versions = {"trainmark": __version__, "python": platform.python_version()}
    for package in ("torch", "transformers") if settings.model.startswith("hf:") else ("torch",):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return System(
        device=settings.device,
        backend="nccl" if settings.device == "cuda" else "gloo",
        hosts=[host.describe(settings.largest_job, gpus)],
        versions=versions | dict(device_versions),
        environment={
            name: os.fsencode(value).decode(errors="replace")
            for name, value in sorted(rank_environment().items())
            if name.startswith(_STEERING)
        },
        batch_scheduling=host.wants_batch_scheduling(settings.largest_job),
    )
