"""The settings of `plan`: its own, and those of `run` that describe a language model's training."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from pydantic.fields import FieldInfo

from trainmark.benchmarks.rehearsal.settings import Projection
from trainmark.core import keys
from trainmark.core.fields import BandwidthFloor, Choice, Count, Duration, Maybe, Section
from trainmark.core.settings import Settings
from trainmark.core.units import parse_number, parse_seconds, parse_tokens

LAYOUT_KEYS = (
    *("parallel.tp", "parallel.pp", "parallel.cp", "parallel.ep", "parallel.interleave"),
    *("parallel.sequence", "parallel.shard_size", "strategy", "batch_size", "recompute"),
)
"""A search holds those that are given."""
_SHARED = (
    *("ranks", "device", "timeout", "model", "llm", "sequence_length", "global_batch", "accumulate"),
    *("accelerator", "catalogue", "step_time", "optimizer", "attention", "compile", "compression"),
)
OF_MEASURING = ("steps", "warmup", "duration", "seed", "tolerance")
MAY_BE_NONE = ("mtbf", "parallel.shard_size", "llm.kv_heads")
"""For these keys `none` is a choice. For the others it is the same as leaving them out."""
_PROJECTION = ("host_mtbf", "restart_time", "checkpoint_time", "checkpoint_size")
_DESCRIPTIONS = {
    "ranks": "The GPUs of the job; the same as -n",
    "device": "The runs to forecast: cuda, emulated or cpu; the same as --device",
    "sequence_length": "Tokens in a sequence; a preset has its own",
    "model": "llm, a preset such as llama3-70b, or hf:NAME",
    "accelerator": "The GPU, such as h100; none means that of the runs given with --from",
    "global_batch": "Sequences in a step; about 4M tokens, unless this, batch_size or accumulate is given",
    "step_time": "With --device emulated, the compute time of one micro-batch",
    "projection.host_mtbf": "The mean time between failures of each host",
    "projection.restart_time": "The time from a failure until the job trains again",
    "projection.checkpoint_time": "The time for which a checkpoint stops the job",
    "projection.checkpoint_size": "The size of a checkpoint; none means the fp32 weights and moments",
}
_DEFAULTS = {"ranks": None, "model": "llm", "step_time": None, "optimizer": "adamw", "device": "cuda"}
_DEFAULTS |= {"projection.host_mtbf": "260d", "mtbf": "unset"} | dict.fromkeys(LAYOUT_KEYS, "searched")
USUAL_KEYS = (
    *("model", "sequence_length", "global_batch", "accelerator", "gpus_per_host", "network", "precision"),
    *("tokens", "price", "parallel.tp", "parallel.pp", "strategy", "projection.host_mtbf"),
)


class Options(Section):
    gpus_per_host: Annotated[Count, Field(le=1024)] = 8
    """The GPUs of a host"""
    network: Maybe[BandwidthFloor] = None
    """The line rate out of one host, such as 400GB or 3200Gb/s; none means an adapter for each GPU"""
    precision: Choice[Literal["bf16", "fp8", "fp16", "fp32"]] = "bf16"
    """bf16, fp16, fp32, or fp8 for the layers' matrix products"""
    tokens: Maybe[Annotated[float, Field(ge=1, le=1e18), BeforeValidator(parse_tokens)]] = None
    """The length of the training, such as 15T"""
    price: Maybe[Annotated[float, Field(ge=0, le=1e9), BeforeValidator(parse_number)]] = None
    """The price of a GPU-hour, as a number in any currency"""
    checkpoint_every: Maybe[Duration] = None
    """The training time between checkpoints; none means the best"""
    checkpoint_bandwidth: Maybe[BandwidthFloor] = None
    """The rate at which the whole job writes and reads a checkpoint"""
    mtbf: Maybe[Annotated[float, Field(ge=0.1, le=1e12), BeforeValidator(parse_seconds)]] = None
    """The mean time between the job's failures, in place of projection.host_mtbf; none means never"""
    projection: Projection = Projection()


def fields() -> dict[str, FieldInfo]:
    """Every key that `plan` reads, with the default and the help text that it has here."""
    shared = {
        key: field
        for key, field in keys.fields(Settings)
        if key in LAYOUT_KEYS or key.split(".")[0] in _SHARED
    }
    own = {
        key: field
        for key, field in keys.fields(Options)
        if not key.startswith("projection.") or key.removeprefix("projection.") in _PROJECTION
    }
    return {key: _as_here(key, field) for key, field in (shared | own).items()}


def _as_here(key: str, field: FieldInfo) -> FieldInfo:
    if key not in _DESCRIPTIONS and key not in _DEFAULTS:
        return field
    default, description = _DEFAULTS.get(key, field.default), _DESCRIPTIONS.get(key, field.description)
    return FieldInfo(annotation=field.annotation, default=default, description=description)


def build(values: Mapping[str, object]) -> tuple[Settings, Options]:
    """Check these keys. In the shared settings fp8 is bf16, which is what all but the products then use."""
    options = keys.build(Options, values)
    precision = "bf16" if options.precision == "fp8" else options.precision
    defaults = {"model": "llm", "optimizer": "adamw"}
    return keys.build(Settings, defaults | dict(values) | {"precision": precision}), options
