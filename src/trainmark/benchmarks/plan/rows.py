"""From the keys of a command, or of a file's row, to a job on its hardware."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trainmark.benchmarks.plan import settings as own_settings
from trainmark.benchmarks.plan.evidence import Measurements, Step
from trainmark.benchmarks.plan.model import hardware
from trainmark.benchmarks.plan.model.case import Case
from trainmark.benchmarks.plan.model.hardware import Hardware
from trainmark.benchmarks.plan.settings import Options
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.jobs import Device
from trainmark.core.llm_settings import LLM_MODELS
from trainmark.core.settings import Settings
from trainmark.core.units import name_all
from trainmark.parallel import accelerators, hf_shape, nearest
from trainmark.parallel.accelerators import Accelerator
from trainmark.parallel.refusals import why_not

_MOST_STAGES_A_LAYER = 2  # Megatron and Nanotron let a stage have no layer


@dataclass(frozen=True)
class Row:
    """One job to forecast. `settings` has one world size."""

    settings: Settings
    options: Options
    hardware: Hardware
    given: Mapping[str, object]

    @property
    def ranks(self) -> int:
        return self.settings.ranks[0]

    @functools.cached_property
    def case(self) -> Case:
        return Case.of(self.settings, self.ranks, self.hardware, self.options.precision)

    def changed(self, changes: nearest.Changes) -> "Row":
        return replace(self, settings=nearest.changed(self.settings, changes))

    def stored_settings(self) -> dict[str, Any]:
        """Every setting that `plan` reads, with the value that this row has."""
        values = keys.dotted(self.settings.model_dump(mode="json") | self.options.model_dump(mode="json"))
        return keys.nested({key: values[key] for key in own_settings.fields()})

    def keys(self) -> dict[str, Any]:
        """The keys that describe the job, as a file of layouts has them."""
        job, settings = self.case.job, self.settings
        shown = {"ranks": self.ranks, "model": settings.model, "accelerator": settings.accelerator}
        shown |= keys.dotted({"llm": settings.llm.model_dump(), "parallel": settings.parallel.model_dump()})
        return shown | {
            "sequence_length": job.sequence_length,
            "global_batch": job.tokens_per_step // job.sequence_length,
            "batch_size": job.batch_size,
            "precision": self.options.precision,
            **settings.model_dump(include={"strategy", "recompute", "attention", "compile", "optimizer"}),
        }


class RowMaker:
    def __init__(self, device: Device, evidence: Measurements) -> None:
        self._device, self._evidence = device, evidence
        self._catalogue = functools.cache(accelerators.catalogue)
        self._hf_config = functools.cache(hf_shape.decoder_config)
        self._hardware = functools.cache(self._make_hardware)

    def row(self, given: Mapping[str, object]) -> Row:
        """Check all but whether the layout divides the model, the ranks and the batch."""
        evidence, values = self._evidence, dict(given) | {"device": self._device}
        if "ranks" not in values:
            raise UsageError("the number of GPUs is not given; set it with -n, or in a column ranks")
        if evidence.gpu and not values.get("accelerator"):
            values["accelerator"] = evidence.gpu.name
        if evidence.gpus_per_host:
            values.setdefault("gpus_per_host", evidence.gpus_per_host.value)
        if values.get("global_batch") and self._device == "cuda":
            values.setdefault("batch_size", 1)  # as in the presets
        settings, options = own_settings.build(self._with_shape(values))
        if len(settings.ranks) > 1:
            raise UsageError("a plan is for one number of GPUs; its report charts the others")
        on = self._hardware(settings.catalogue, settings.accelerator, options.gpus_per_host, options.network)
        _check_peak(on, settings, options.precision)
        return Row(settings, options, on, given)

    def of_step(self, step: Step) -> Case:
        """The job of a saved run, on the hardware that the run had."""
        system, settings = step.run.result.system, step.settings
        assumed = Accelerator(**dict(system.accelerator)) if system.accelerator else None
        gpu = self._evidence.gpu or (self._catalogue(None).get(assumed.name, assumed) if assumed else None)
        if self._device == "cuda" and not (gpu and settings.precision in gpu.flops):
            raise UsageError(f"the catalogue lacks the GPU of {step.run.path}; add it with catalogue=FILE")
        host_ranks = max(each.ranks for each in system.hosts)
        on = self._with_evidence(assumed if self._device == "emulated" else gpu, host_ranks, None)
        return Case.of(settings, step.ranks, on, settings.precision)

    def _with_shape(self, values: dict[str, object]) -> dict[str, object]:
        is_shaped = any(key.startswith("llm.") for key in values)
        if "model" not in values and not is_shaped:
            raise UsageError(
                f"name a model: {', '.join(LLM_MODELS[1:])}, hf:NAME, or llm with llm.layers and so on"
            )
        plain = keys.build(
            Settings, {"model": "llm"} | {key: values[key] for key in ("model", "timeout") if key in values}
        )
        if plain.model.startswith("hf:"):
            return hf_shape.shape_of(plain.model, self._hf_config(plain.model, plain.timeout)) | values
        if plain.model not in LLM_MODELS:
            raise UsageError(
                f"model={plain.model} is no language model; plan takes {', '.join(LLM_MODELS)} or hf:NAME"
            )
        return values

    def _make_hardware(
        self, file: str | None, name: str | None, gpus_per_host: int, network: float | None
    ) -> Hardware:
        known = self._catalogue(file)
        if name is None and self._device == "cuda":
            text = f"name the GPU with accelerator=NAME: {', '.join(known)}"
            raise UsageError(" Or else ".join([*self._evidence.notes[:1], text]))
        return self._with_evidence(accelerators.named(known, name) if name else None, gpus_per_host, network)

    def _with_evidence(self, gpu: Accelerator | None, gpus_per_host: int, network: float | None) -> Hardware:
        """A rate that is given wins over a measured one. Those of another kind of GPU do not count."""
        evidence, device = self._evidence, self._device
        line_rate = network or hardware.line_rate(device, gpu, gpus_per_host)
        on = hardware.from_catalogue(device, gpu, gpus_per_host, line_rate)
        if device == "cuda" and evidence.gpu and gpu and evidence.gpu.name != gpu.name:
            return on
        if evidence.gemm_flops and (nominal := on.gemm_flops.get("bf16")):
            flops = {name: rate * evidence.gemm_flops.value / nominal for name, rate in on.gemm_flops.items()}
            on = replace(on, gemm_flops=flops, flops_per_watt=0.0, measured=on.measured | {"matmul"})
        if evidence.memory_bytes_per_s:
            on = replace(on, memory_bytes_per_s=evidence.memory_bytes_per_s.value)
        if links := evidence.links.fabric(device, crosses_hosts=False):
            on = replace(on, links=links, measured=on.measured | {"links"})
        if not network and (fabric := evidence.network.fabric(device, crosses_hosts=True)):
            on = replace(on, network=fabric, measured=on.measured | {"network"})
        elif network and device != "cuda":  # TCP comes close to a known line rate
            on = replace(on, measured=on.measured | {"network"})
        return on


def _check_peak(on: Hardware, settings: Settings, precision: str) -> None:
    gpu, needs_peak = on.accelerator, on.device == "cuda" or settings.step_time is None
    if precision == "fp8" and on.device != "cuda":
        raise UsageError(f"precision=fp8 is only for GPUs, and not for --device {on.device}")
    needed = {precision, settings.precision}
    if gpu and needs_peak and on.device != "cpu" and (lacking := needed - gpu.flops.keys()):
        others = f"; it has {name_all(list(gpu.flops))}" if gpu.flops else ""
        raise UsageError(f"the catalogue has no {max(lacking)} peak for {gpu.name}{others}")


def why_no_job(row: Row) -> str | None:
    """Say why these settings describe no job. What only trainmark's own engine refuses is let through."""
    llm, own = row.settings.llm, row.settings.parallel
    if own.pp * (own.interleave if own.pp > 1 else 1) <= _MOST_STAGES_A_LAYER * llm.layers:
        llm = llm.model_copy(update={"layers": _MOST_STAGES_A_LAYER * llm.layers})
        row = row.changed({"parallel.interleave": 1})
    if own.tp % llm.kv_head_count == 0:  # frameworks repeat the key heads then
        llm = llm.model_copy(update={"kv_heads": own.tp})
    return why_not(row.settings.model_copy(update={"llm": llm, "model": "llm"}), row.ranks)
