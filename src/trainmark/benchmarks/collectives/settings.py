"""The settings of `collectives`."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from trainmark.benchmarks.collectives.operations import (
    OPERATIONS,
    DataType,
    Operation,
    operation_named,
    real_size,
)
from trainmark.core.fields import Bytes, Choice, Count, Many, Maybe, Section

MessageSize = Annotated[Bytes, Field(ge=1, le=2**50)]
DEFAULT_MAX_SIZE = 128 * 2**20
GPU_MAX_SIZE = 8 * 2**30
"""The default on GPUs, whose links need messages of gigabytes to reach their peak."""
_MAX_SIZES = 10_000


class Options(Section):
    ops: Annotated[Many[Annotated[Operation, BeforeValidator(operation_named)]], Field(min_length=1)] = (
        OPERATIONS
    )
    """The collectives to measure"""
    min_size: MessageSize = 8
    """The smallest message size"""
    max_size: MessageSize = DEFAULT_MAX_SIZE
    """The largest message size. On GPUs the default is 8GiB, or as much of that as fits"""
    size_factor: Annotated[Count, Field(ge=2)] = 2
    """The factor from one message size to the next"""
    size_step: Maybe[MessageSize] = None
    """The increment from one message size to the next, instead of size_factor"""
    dtype: Annotated[Many[Choice[DataType]], Field(min_length=1)] = ("fp32",)
    """Data types: fp32, fp16, bf16, fp64, int8, uint8, int32, int64"""

    @field_validator("ops", mode="before")
    @classmethod
    def _all_of_them(cls, value: object) -> object:
        return OPERATIONS if str(value).strip().lower() == "all" else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        # The default of max_size depends on the device, so `prepare` checks min_size against that.
        if "max_size" in self.model_fields_set and self.min_size > self.max_size:
            raise ValueError(f"min_size={self.min_size} must be at most max_size={self.max_size}")
        if self.size_step and (self.max_size - self.min_size) // self.size_step >= _MAX_SIZES:
            raise ValueError(f"size_step={self.size_step} makes over {_MAX_SIZES:,} sizes; raise it")
        return self

    @property
    def sweeps(self) -> list[tuple[str, str]]:
        """Each operation with each data type. A barrier has no data, so one type is enough for it."""
        pairs = (
            (op, each) for op in self.ops for each in (self.dtype[:1] if op == "barrier" else self.dtype)
        )
        return list(dict.fromkeys(pairs))

    def message_sizes(self, operation: str, ranks: int, datatype: str) -> list[int]:
        if operation == "barrier":
            return [0]
        asked, size = [], self.min_size
        while size <= self.max_size:
            asked.append(size)
            size = size + self.size_step if self.size_step else size * self.size_factor
        return sorted({real_size(operation, each, ranks, datatype) for each in asked} - {0})
