"""Annotated types for the settings that only workloads have."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from trainmark.core.fields import LARGEST_COUNT
from trainmark.core.units import parse_count, parse_mean_bytes

MAX_TOTAL = 2**53
ITEM_BYTES = {f"{kind}{bits}": bits // 8 for kind in ("uint", "int") for bits in (8, 16, 32, 64)} | {
    f"float{bits}": bits // 8 for bits in (16, 32, 64)
}

_TYPE_SYNONYMS = {"float": "float64", "double": "float64", "half": "float16", "int": "int64", "byte": "int8"}


def _element_type(name: str) -> str:
    name = _TYPE_SYNONYMS.get(name, name)
    if name not in ITEM_BYTES:
        raise ValueError(f"must be one of {', '.join(ITEM_BYTES)}")
    return name


def _shuffle(value: object) -> object:
    word = str(value).strip().lower()
    return "off" if word in ("false", "no", "none") else word


def _usable_in_a_path(text: str) -> str:
    if "\0" in text or "\ufffd" in text:
        raise ValueError("holds a character that is not UTF-8 text")
    return text


def _edition(value: object) -> str:
    number = str(value).strip().lower().removeprefix("v")
    return number if "." in number else f"{number}.0"


def _one_pattern(value: object) -> list[object]:
    return [] if value is None or str(value).lower() == "none" else [value]


Word = Annotated[str, BeforeValidator(lambda value: str(value).strip().lower())]
PathText = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda value: value.__fspath__() if hasattr(value, "__fspath__") else value),
    AfterValidator(_usable_in_a_path),
]
Patterns = Annotated[
    tuple[PathText, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else _one_pattern(value)),
]
"""A glob pattern, or a list of them. A comma does not separate them, since braces may hold one."""
Total = Annotated[int, Field(ge=0, le=MAX_TOTAL), BeforeValidator(parse_count)]
OptionalCount = Annotated[int, Field(ge=-1, le=LARGEST_COUNT), BeforeValidator(parse_count)]
"""A count, or -1 for none."""
MeanBytes = Annotated[float, Field(ge=0, le=2**40), BeforeValidator(parse_mean_bytes)]
ElementType = Annotated[Word, AfterValidator(_element_type)]
Edition = Annotated[Literal["2.0", "3.0"], BeforeValidator(_edition)]
Shuffle = Annotated[Literal["off", "seed", "random"], BeforeValidator(_shuffle)]
