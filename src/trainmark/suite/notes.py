"""Warnings about settings that are allowed, but do not do what one might think."""

from collections.abc import Collection, Iterator

from trainmark.analysis.targets import TARGETS
from trainmark.core import keys
from trainmark.core.jobs import SCORECARD, WITHOUT_MODEL
from trainmark.core.settings import Settings

_READ_BY: dict[str, tuple[str, ...]] = {
    "steps": ("scaling", "gradient-sync", "collectives", "tune"),
    "budget": ("tune",),
    "balance": ("scaling", "gradient-sync", "memory", "sustained", "tune", "rehearsal"),
    **dict.fromkeys(("ops", "min_size", "max_size", "size_factor", "size_step", "dtype"), ("collectives",)),
    "link_size": ("links",),
    **dict.fromkeys(("workload", "checkpoint_every", "mtbf"), ("rehearsal",)),
    **dict.fromkeys(("projection.hosts", "projection.host_mtbf"), ("rehearsal",)),
    "duration": ("sustained", "rehearsal"),
    "fault": ("recovery", "rehearsal"),
    "on_failure": ("recovery",),
    "scenarios": ("recovery",),
    "heartbeat_timeout": ("recovery", "rehearsal"),
    "inject.ballast": ("memory",),
} | {f"targets.{target.name}": (target.benchmark,) for target in TARGETS}
_READ_BY["targets.communication_overhead"] += ("tune",)


def notes_on(
    settings: Settings, given: Collection[str], names: list[str], *, scorecard: bool
) -> Iterator[str]:
    if set(names) <= {*SCORECARD, *WITHOUT_MODEL, "tune", "rehearsal"}:  # a plug-in may read any setting
        for key in sorted(given):
            if reason := _why_unused(key, settings, names, scorecard):
                yield f"{key} has no effect: {reason}."
    if settings.warmup < 2 and {"scaling", "gradient-sync"} & set(names):
        yield "With warmup under 2, the timed steps include start-up work, such as rebuilding DDP's buckets."
    if planted := [f"inject.{key}={keys.show(value)}" for key, value in settings.inject if value is not None]:
        yield f"The figures include planted effects: {' '.join(planted)}."


def _why_unused(key: str, settings: Settings, names: list[str], scorecard: bool) -> str | None:
    section, model = key.partition(".")[0], settings.model
    owner = "tensors" if key.startswith("tensor_") else section
    if owner in ("tensors", "mlp", "cnn", "transformer") and owner != model:
        return f"it is for model={owner}"
    if key == "step_time" and not settings.paced:
        return f"on a real device, {model} takes as long as it takes"
    if key == "sequence_length" and (
        settings.paced or not (model == "transformer" or model.startswith("hf:"))
    ):
        return "it is for transformer and hf: models on a real device"
    if key == "precision" and settings.precision != "fp32" and settings.paced and settings.strategy == "ddp":
        return "compute takes step_time, and DDP sends fp32 gradients unless compression is set"
    if key == "size_factor" and settings.size_step:
        return "size_step replaces it"
    if {*names} <= {*WITHOUT_MODEL} and key not in (*_READ_BY, "ranks", "device", "timeout", "warmup"):
        return f"{' and '.join(names)} run no model"
    if key == "skip" and not scorecard:
        return "it is for validate"
    if key in _READ_BY and not set(_READ_BY[key]) & set(names):
        return f"it is for {' and '.join(_READ_BY[key])}"
    return None
