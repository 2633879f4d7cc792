"""Annotated types that parse and check the values of settings."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

from trainmark.core import keys
from trainmark.core.units import (
    parse_bandwidth,
    parse_bytes,
    parse_count,
    parse_flops,
    parse_fraction,
    parse_mean_bytes,
    parse_seconds,
)

T = TypeVar("T")

LARGEST_COUNT = 2**31 - 1
LONGEST_TIME_S = 30 * 24 * 3600
_BYTE_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
_UNITS_BY_PARSER: dict[object, Mapping[str, float]] = {
    parse_seconds: {"d": 86400, "min": 60, "s": 1, "ms": 0.001},
    parse_bytes: _BYTE_UNITS,
    parse_mean_bytes: _BYTE_UNITS,
    parse_fraction: {"%": 0.01},
}


class Section(BaseModel):
    """A group of settings. A field's docstring is its help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)


def show_default(field: FieldInfo) -> str:
    """Write a default as a user would type it, with its unit."""
    value = field.get_default(call_default_factory=True)
    for parser in _parsers([*field.metadata, field.annotation]) if isinstance(value, int | float) else ():
        for unit, size in _UNITS_BY_PARSER.get(parser, {}).items():
            if value >= size and round(value / size, 9).is_integer():
                return f"{round(value / size)}{unit}"
    return keys.show(value)


def _parsers(annotations: Iterable[object]) -> Iterator[object]:
    for each in annotations:
        yield from [each.func] if isinstance(each, BeforeValidator) else _parsers(get_args(each))


def _for_text(convert: Callable[[str], object]) -> BeforeValidator:
    return BeforeValidator(lambda value: convert(value.strip()) if isinstance(value, str) else value)


def _not_bare(rate: float) -> float:
    """A floor of `700` would be 700 FLOP/s, which every device passes."""
    if rate < 1e5:
        raise ValueError("needs a unit, as in 700T, 350GB/s or 400Gb/s")
    return rate


def _as_list(value: object) -> object:
    if isinstance(value, str):
        text = value.strip()
        return [] if text.lower() in ("", "none") else [item.strip() for item in text.split(",")]
    if value is None:
        return []
    return [value] if isinstance(value, int | float | dict) else value


Count = Annotated[int, Field(ge=1, le=LARGEST_COUNT), BeforeValidator(parse_count)]
Index = Annotated[int, Field(ge=0, le=LARGEST_COUNT), BeforeValidator(parse_count)]
Bytes = Annotated[int, Field(ge=0), BeforeValidator(parse_bytes)]
Bandwidth = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(parse_bandwidth)]
FlopRate = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(parse_flops)]
BandwidthFloor = Annotated[Bandwidth, AfterValidator(_not_bare)]
FlopFloor = Annotated[FlopRate, AfterValidator(_not_bare)]
Seconds = Annotated[float, Field(ge=0, le=LONGEST_TIME_S), BeforeValidator(parse_seconds)]
Duration = Annotated[float, Field(gt=0, le=LONGEST_TIME_S), BeforeValidator(parse_seconds)]
Fraction = Annotated[float, Field(gt=0, le=1), BeforeValidator(parse_fraction)]
Ratio = Annotated[float, Field(ge=0, le=1000), BeforeValidator(parse_fraction)]

Choice = Annotated[T, _for_text(str.lower)]
"""A choice among fixed words, which accepts any letter case."""

Flag = Choice[bool]

Maybe = Annotated[T | None, _for_text(lambda text: None if text.lower() in ("none", "null") else text)]

Many = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
"""A list, which may also be written as `1,2,4` or as a single value."""
