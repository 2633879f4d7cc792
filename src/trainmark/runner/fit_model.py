"""What a plan must know before its sizes are chosen: the model's shape, the accelerator, and the memory."""

from collections.abc import Sequence
from dataclasses import replace

from trainmark import all_settings
from trainmark.benchmarks.base import Plan
from trainmark.cluster.base import Cluster
from trainmark.cluster.host import facts
from trainmark.core.errors import UsageError
from trainmark.core.jobs import MAX_LOCAL_RANKS
from trainmark.core.result import Gpu
from trainmark.core.settings import Settings
from trainmark.core.units import format_parameters, name_all
from trainmark.parallel import accelerators, hf_shape, shape
from trainmark.parallel.accelerators import Accelerator
from trainmark.parallel.refusals import Room


def may_be_llm(plan: Plan) -> bool:
    """Whether the built-in decoder trains on some device."""
    return plan.trains and _on(plan.settings, "emulated").is_llm


def fit_llm(plan: Plan, cluster: Cluster, gpu: Gpu | None, local_gpus: int) -> Plan:
    """Give the plan its model's shape, and the memory that its jobs have. `gpu` is rank 0's."""
    device = plan.settings.device
    device = device if device != "auto" else "cuda" if gpu else "emulated"
    if not _on(plan.settings, device).is_llm:
        return plan
    plan = _with_hf_shape(plan) if plan.settings.model.startswith("hf:") else plan
    settings, accelerator = _on(plan.settings, device), plan.accelerator
    if gpu:
        shared = local_gpus if facts.may_share_gpus() and not cluster.launcher else None
        most_ranks = cluster.size or (MAX_LOCAL_RANKS if shared else local_gpus)
        room = Room(gpu.memory_bytes, f"the {gpu.name}", shared, most_ranks=most_ranks)
        return replace(plan, settings=settings, room=room)
    most_ranks = cluster.size or MAX_LOCAL_RANKS
    room = Room(hosts=tuple(cluster.free_memory(most_ranks)), most_ranks=most_ranks)
    if device == "emulated" and accelerator:
        room = replace(room, gpu_bytes=accelerator.memory_bytes, gpu_name=f"accelerator={accelerator.name}")
        if settings.step_time is None and settings.precision not in accelerator.flops:
            others = [f"precision={each}" for each in ("bf16", "fp16", "fp32") if each in accelerator.flops]
            raise UsageError(
                f"the catalogue has no {settings.precision} peak for {accelerator.name}, so the emulated "
                f"compute time is not known; give {' or '.join(['step_time', *others[:1]])}"
            )
    return replace(plan, settings=settings, room=room)


def accelerator_of(plan: Plan, gpus: Sequence[Gpu]) -> tuple[Accelerator | None, list[str]]:
    """Return the accelerator whose peak MFU is a share of, and any warnings. `gpus` are the ranks'."""
    given, names = plan.accelerator, list(dict.fromkeys(gpu.name for gpu in gpus))
    if not (names and plan.trains):
        return given, []
    found = {name: accelerators.of_device(plan.catalogue, name) for name in names}
    if given is None:
        if len({each and each.name for each in found.values()}) > 1:
            note = (
                f"The GPUs differ ({name_all(names)}), so no one peak holds; name one with accelerator=NAME."
            )
        elif accelerator := found[names[0]]:
            return accelerator, []
        else:
            note = f"The catalogue has no GPU called '{names[0]}'; catalogue=FILE adds it, with its peaks."
        return None, [note] if all_settings.has_mfu(plan.settings) else []
    others = [name for name in names if not given.is_called(name)]
    if others == names and given.devices and (own := found[names[0]]):
        raise UsageError(
            f"accelerator={given.name} is not the GPU that was found, {names[0]}, which the catalogue "
            f"calls {own.name}; leave out accelerator, or try {given.name} with --device emulated"
        )
    note = f"The peaks of accelerator={given.name} are assumed for {name_all(others)}." if others else ""
    return given, [note] if note else []


def _on(settings: Settings, device: str) -> Settings:
    return settings.model_copy(update={"device": device})


def _with_hf_shape(plan: Plan) -> Plan:
    """The user's own llm. keys, and optimizer, win."""
    settings = plan.settings
    config = hf_shape.decoder_config(settings.model, settings.timeout)
    values = hf_shape.shape_of(settings.model, config) | {"optimizer": "adamw"} | dict(plan.given)
    try:
        own = all_settings.build(
            {key: values[key] for key in values if key.startswith(("llm.", "optimizer"))}
        )
    except UsageError as error:
        raise UsageError(
            f"trainmark's own decoder cannot take the shape of {settings.model}: {error}; the llm. settings "
            "override its config"
        ) from None
    note = (
        f"trainmark's own decoder runs in place of {settings.model}, in the shape of its config: "
        f"{format_parameters(shape.parameters(own.llm))} parameters."
    )
    head_size = getattr(config, "head_dim", None)
    if head_size not in (None, own.llm.head_size):
        note += f" Its heads have llm.hidden / llm.heads = {own.llm.head_size} values, and not {head_size}."
    settings = settings.model_copy(update={"llm": own.llm, "optimizer": own.optimizer})
    return replace(plan, settings=settings).warned(note)
