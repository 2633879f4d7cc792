"""Every top-level setting of `validate` and `run`, gathered from the declarations of the built-ins."""

import functools
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, create_model
from pydantic.fields import FieldInfo

from trainmark import registry
from trainmark.analysis.targets import Target
from trainmark.benchmarks.base import Benchmark
from trainmark.benchmarks.scorecard import ScorecardOptions
from trainmark.core import keys
from trainmark.core.fields import Bytes, Duration, Fraction, Section
from trainmark.core.settings import ALWAYS_READ, READ_ON_REQUEST, Settings, Targets
from trainmark.core.units import parse_number

TARGETS = "targets."
_LIMIT_TYPES = {"fraction": Fraction, "seconds": Duration, "bytes": Bytes}


def limits_model(targets: Iterable[Target]) -> type[BaseModel]:
    """Make the settings that change these targets' limits."""
    number = Annotated[float, BeforeValidator(parse_number)]
    fields: dict[str, Any] = {
        each.metric.name: (
            _LIMIT_TYPES.get(each.metric.unit, number),
            Field(each.limit, description=each.description),
        )
        for each in targets
    }
    return create_model("Limits", __base__=Section, **fields)


@functools.cache
def _models() -> tuple[list[type[BaseModel]], type[BaseModel]]:
    built_ins = [registry.built_in(name) for name in registry.RUNNABLE]
    options = [each.options for each in built_ins if each.options and each.top_level_keys]
    return [ScorecardOptions, *options], limits_model(target for each in built_ins for target in each.targets)


def fields() -> dict[str, FieldInfo]:
    options, limits = _models()
    own = {key: field for model in options for key, field in keys.fields(model)}
    return dict(keys.fields(Settings)) | own | dict(keys.fields(limits, TARGETS))


def build(values: Mapping[str, object]) -> Settings:
    """Check these dotted keys, and give every other its default."""
    options, limits = _models()
    extras = {key: value for model in options for key, value in keys.build(model, values)}
    targets = Targets(**dict(keys.build(limits, values, TARGETS)))
    return keys.build(Settings, values).model_copy(update=extras | {"targets": targets})


def is_model_key(key: str) -> bool:
    """Whether this setting describes the training, so that every benchmark with a model reads it."""
    is_shared = key.partition(".")[0] in Settings.model_fields and not key.startswith(TARGETS)
    return is_shared and key not in (*ALWAYS_READ, *READ_ON_REQUEST)


def is_read(key: str, benchmark: Benchmark) -> bool:
    own = (
        [key for key, _ in keys.fields(benchmark.options)]
        if benchmark.options and benchmark.top_level_keys
        else []
    )
    own += [TARGETS + target.metric.name for target in benchmark.targets]
    return key in (*ALWAYS_READ, *own, *(benchmark.reads or ())) or (
        benchmark.needs.model and is_model_key(key)
    )


def modules() -> list[str]:
    """The modules that a rank imports to unpickle the settings."""
    return [model.__module__ for model in _models()[0]]
