"""The keys under `dataset.parquet`, which describe the columns and row groups of generated files."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from trainmark.core.fields import Count, Index, Many, Maybe, Section
from trainmark.workload.values import ITEM_BYTES, Word

DEFAULT_GROUP_ROWS = 1024
COLUMN_TYPES = (*ITEM_BYTES, "bool", "string", "binary", "list")


class Column(Section):
    name: Annotated[str, Field(min_length=1)] = "data"
    dtype: Annotated[Word, AfterValidator(lambda name: name if name in COLUMN_TYPES else "list")] = "float32"
    """`list` is a list of float32. The MLCommons fork of DLIO takes any unknown type for that."""
    size: Count = 1
    """The length of a list, or the bytes of a binary value. A bool or a string has no size."""

    @property
    def element_type(self) -> str:
        """The NumPy type of the random numbers from which a value is made."""
        others = {"list": "float32", "string": "uint32", "bool": "uint8", "binary": "uint8"}
        return others.get(self.dtype, self.dtype)

    @property
    def is_list(self) -> bool:
        return self.dtype == "list" or (self.size > 1 and self.dtype in ITEM_BYTES)

    @property
    def size_bytes(self) -> int:
        """The column's part of a sample."""
        return ITEM_BYTES[self.element_type] * (1 if self.dtype in ("bool", "string") else self.size)


def _as_column(value: object) -> object:
    """A bare name is a float32 column. MLPerf's files mark columns with `read`, which the fork ignores."""
    if not isinstance(value, Mapping):
        return {"name": value} if isinstance(value, str) else value
    return {key: each for key, each in value.items() if key != "read"}


class Parquet(Section):
    columns: Many[Annotated[Column, BeforeValidator(_as_column)]] = ()
    """The columns of a generated file, each as {name, dtype, size}; they set the size of a sample"""
    row_group_size: Maybe[Count] = None
    """Rows in a row group; by default 1,024 in edition 3.0 or with columns, and otherwise 8 MiB of them"""
    generation_batch_size: Index = 0
    """Rows that are written at a time, and that end a row group; 0 means row_group_size"""

    @field_validator("columns")
    @classmethod
    def _check_names(cls, columns: tuple[Column, ...]) -> tuple[Column, ...]:
        if len({each.name for each in columns}) < len(columns):
            raise ValueError("each column needs a name of its own")
        return columns

    @property
    def is_stated(self) -> bool:
        return bool(self.columns or self.row_group_size or self.generation_batch_size)
