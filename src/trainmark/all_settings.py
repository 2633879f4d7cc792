"""Every top-level setting of `validate` and `run`, gathered from the declarations of the built-ins."""

import functools
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, create_model
from pydantic.fields import FieldInfo

from trainmark import registry
from trainmark.analysis.targets import Target
from trainmark.benchmarks.base import Benchmark, Fitted
from trainmark.benchmarks.scorecard import ScorecardOptions
from trainmark.core import keys
from trainmark.core.fields import Bytes, Duration, Fraction, Section
from trainmark.core.llm_settings import LLM_MODELS
from trainmark.core.settings import ALWAYS_READ, BUILT_IN_MODELS, READ_ON_REQUEST, Settings, Targets
from trainmark.core.units import parse_number

TARGETS = "targets."
USUAL_MODEL_KEYS = (
    *("model", "strategy", "precision", "batch_size", "parallel.tp", "parallel.pp"),
    *("accelerator", "step_time"),
)
USUAL_WORKLOAD_KEYS = (
    *("dataset.data_folder", "workflow.generate_data", "dataset.num_files_train", "dataset.train_files"),
    *("dataset.format", "dataset.num_samples_per_file", "dataset.record_length_bytes"),
    *("reader.data_loader", "reader.batch_size", "reader.read_threads", "reader.queue_depth", "reader.cache"),
    *("train.epochs", "train.computation_time", "workflow.train", "workflow.evaluation"),
    *("workflow.checkpoint", "checkpoint.checkpoint_folder", "storage.storage_type", "storage.storage_root"),
    "metric.au",
)
"""The help and the reports show the usual keys, and say where the others are."""
_RARE_KEYS = ("balance", "heartbeat_timeout", "inject.")
_LIMIT_TYPES = {"fraction": Fraction, "seconds": Duration, "bytes": Bytes}


def limits_model(targets: Iterable[Target], floors: Iterable[type[BaseModel]] = ()) -> type[BaseModel]:
    """Make the settings that change these targets' limits."""
    number = Annotated[float, BeforeValidator(parse_number)]
    fields: dict[str, Any] = {
        each.metric.name: (
            _LIMIT_TYPES.get(each.metric.unit, number),
            Field(each.limit, description=each.description),
        )
        for each in targets
    }
    fields |= {name: (own.annotation, own) for each in floors for name, own in each.model_fields.items()}
    # Looking for docstrings would parse this module's source in every run.
    return create_model(
        "Limits", __base__=Section, __cls_kwargs__={"use_attribute_docstrings": False}, **fields
    )


@functools.cache
def _models() -> tuple[list[type[BaseModel]], type[BaseModel]]:
    built_ins = [registry.built_in(name) for name in registry.WITH_SETTINGS]
    options = [each.options for each in built_ins if each.options and each.top_level_keys]
    targets = [target for each in built_ins for target in each.targets]
    return [ScorecardOptions, *options], limits_model(
        targets, filter(None, (each.floors for each in built_ins))
    )


def fields() -> dict[str, FieldInfo]:
    options, limits = _models()
    own = {key: field for model in options for key, field in keys.fields(model)}
    return dict(keys.fields(Settings)) | own | dict(keys.fields(limits, TARGETS))


def fitted_keys() -> list[str]:
    return [key for key, field in fields().items() if Fitted in field.metadata]


def build(values: Mapping[str, object]) -> Settings:
    """Check these dotted keys, and give every other its default."""
    options, limits = _models()
    extras = {key: value for model in options for key, value in keys.build(model, values)}
    targets = Targets(**dict(keys.build(limits, values, TARGETS)))
    return keys.build(Settings, values).model_copy(update=extras | {"targets": targets})


def own_defaults(benchmark: Benchmark, *, quick: bool) -> dict[str, object]:
    """The benchmark's defaults for the top-level keys that it shares with another, and those of --quick."""
    own = keys.fields(benchmark.options) if benchmark.options and benchmark.top_level_keys else ()
    shared = fields()
    values = {key: field.default for key, field in own if field.default != shared[key].default}
    return values | (dict(benchmark.quick) if quick else {})


def defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What each dotted key is unless it is given, beside the model and the accelerator of these settings."""
    model, plain = str(stored.get("model")), keys.dotted(build({}).model_dump(mode="json"))
    if model not in LLM_MODELS and not model.startswith("hf:"):
        return plain
    chosen = {"model": model, "accelerator": stored.get("accelerator") and "any"}
    return keys.dotted(build(chosen).model_dump(mode="json")) | {key: plain[key] for key in chosen}


def is_model_key(key: str) -> bool:
    """Whether this setting describes the training, so that every benchmark with a model reads it."""
    is_shared = key.partition(".")[0] in Settings.model_fields and not key.startswith(TARGETS)
    return is_shared and key not in (*ALWAYS_READ, *READ_ON_REQUEST)


def model_of(key: str) -> str | None:
    """The built-in model that alone has this setting, if any. `llm` stands for its presets too."""
    if key == "attention" or (key.startswith("parallel.") and key != "parallel.shard_size"):
        return "llm"
    owner = "tensors" if key.startswith("tensor_") else key.partition(".")[0]
    return owner if owner in BUILT_IN_MODELS else None


def has_mfu(settings: Settings) -> bool:
    """Whether the model's FLOPs may be known."""
    return settings.is_llm or settings.model == "transformer" or settings.model.startswith("hf:")


def is_read(key: str, benchmark: Benchmark) -> bool:
    return key in (*ALWAYS_READ, *_named_by(benchmark)) or (benchmark.needs.model and is_model_key(key))


def usual_keys(benchmark: Benchmark) -> list[str]:
    """The settings that a user of this benchmark is likely to give, the likeliest first."""
    named = [key for key in _named_by(benchmark) if not key.startswith(_RARE_KEYS)]
    return [*benchmark.usual] or [*(USUAL_MODEL_KEYS if benchmark.needs.model else ()), *named]


def _named_by(benchmark: Benchmark) -> list[str]:
    own = keys.fields(benchmark.options) if benchmark.options and benchmark.top_level_keys else ()
    limits = (TARGETS + target.metric.name for target in benchmark.targets)
    floors = keys.fields(benchmark.floors, TARGETS) if benchmark.floors else ()
    return [*dict(own), *limits, *dict(floors), *(benchmark.reads or ())]


def modules() -> list[str]:
    """The modules that a rank imports to unpickle the settings."""
    return [model.__module__ for model in _models()[0]]
