"""Will this cluster train well, and if not, what is in the way?

The names here and in `trainmark.plugin` are the public interface. Only `Trainer` and its metrics
import torch.
"""

import importlib
from typing import TYPE_CHECKING

from trainmark.core.version import VERSION

if TYPE_CHECKING:
    from trainmark.api import accept, history, io, plan, profile, run, validate
    from trainmark.cluster.launch import launch
    from trainmark.comparison.history.record import History
    from trainmark.compat.loading import load
    from trainmark.core.errors import (
        PerformanceError,
        RankError,
        RecoveryError,
        ResourceError,
        RunError,
        TrainmarkError,
        UsageError,
    )
    from trainmark.core.result import Check, Finding, Metric, Result
    from trainmark.training.trainer.metrics import StepMetrics
    from trainmark.training.trainer.trainer import Trainer

__version__ = VERSION
__all__ = [
    "Check",
    "Finding",
    "History",
    "Metric",
    "PerformanceError",
    "RankError",
    "RecoveryError",
    "ResourceError",
    "Result",
    "RunError",
    "StepMetrics",
    "Trainer",
    "TrainmarkError",
    "UsageError",
    "accept",
    "history",
    "io",
    "launch",
    "load",
    "plan",
    "profile",
    "run",
    "validate",
]

# Imported on first use, so that the fork server and the ranks load only what they need.
_HOMES = ("core.errors", "core.result", "compat.loading", "cluster.launch", "api", "training.trainer.trainer")


def __getattr__(name: str) -> object:
    if name in __all__:
        for home in _HOMES:
            if found := getattr(importlib.import_module(f"trainmark.{home}"), name, None):
                return found
    raise AttributeError(f"module 'trainmark' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
