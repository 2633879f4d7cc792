"""Estimate the size of a parquet file that has the layout of the MLCommons fork of DLIO.

The fork keeps pyarrow's dictionary encoding, which makes random values larger: a column of a row group holds
each distinct value once, and an index for every value. Once the dictionary is full, values are stored plain.
"""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from trainmark.data.series import Series
from trainmark.workload.parquet import Column
from trainmark.workload.values import ITEM_BYTES

_DICTIONARY_BYTES = 1 << 20
_LENGTH_BYTES = 4
"""Precedes each binary value or string."""
_STRING_BYTES = 11.5
_RUN_BYTES = 6
"""What it takes to mark where a row's list begins, if the list is long."""
_PAGE_HEADERS_BYTES, _FOOTER_ENTRY_BYTES, _SCHEMA_ENTRY_BYTES, _FOOTER_BYTES = 70, 108, 100, 200


class Sizes(NamedTuple):
    groups_bytes: float
    footer_bytes: float


def columns_of(series: Series, sample_bytes: float) -> tuple[Column, ...]:
    """Without stated columns, a sample is one list of bytes."""
    return series.columns or (Column(dtype="uint8", size=max(1, round(sample_bytes))),)


def estimate(series: Series, sample_bytes: float, chosen: Collection[str] = ()) -> Sizes:
    """If columns are `chosen`, the groups count only those from the first of them to the last."""
    columns = columns_of(series, sample_bytes)
    places = [place for place, each in enumerate(columns) if each.name in chosen]
    counted = columns[places[0] : places[-1] + 1] if places else columns
    groups = _group_lengths(series)
    groups_bytes = sum(count * _chunk_bytes(each, rows) for rows, count in groups.items() for each in counted)
    if series.compression != "none":  # that removes little but the padding of narrow integers
        groups_bytes = min(groups_bytes, 1.25 * series.samples_per_file * sum(c.size_bytes for c in counted))
    entries_bytes = len(columns) * (_SCHEMA_ENTRY_BYTES + _FOOTER_ENTRY_BYTES * groups.total())
    return Sizes(groups_bytes, _FOOTER_BYTES + entries_bytes)


def _group_lengths(series: Series) -> Counter[int]:
    """Count the row groups of each length, without going through them."""
    batch_rows, lengths = series.batch_rows or series.samples_per_file, Counter[int]()
    batches, last_rows = divmod(series.samples_per_file, batch_rows)
    for rows, count in ((batch_rows, batches), (last_rows, 1)):
        lengths[series.group_rows] += count * (rows // series.group_rows)
        lengths[rows % series.group_rows] += count
    del lengths[0]
    return +lengths


def _chunk_bytes(column: Column, rows: int) -> float:
    """The size of one column in a row group."""
    if column.dtype == "bool":
        return rows / 8 + _PAGE_HEADERS_BYTES / 2
    per_row, item_bytes = column.size if column.is_list else 1, ITEM_BYTES[column.element_type]
    stored_bytes: float = item_bytes if column.dtype == "float16" else max(4, item_bytes)
    if column.dtype in ("binary", "string"):
        item_bytes = column.size_bytes
        stored_bytes = _LENGTH_BYTES + (_STRING_BYTES if column.dtype == "string" else item_bytes)
    values, possible = rows * per_row, 2.0 ** (8 * min(item_bytes, 8))
    indexed = values
    if possible * stored_bytes > _DICTIONARY_BYTES:  # the writer looks at its size only between rows
        indexed = min(values, math.ceil(_DICTIONARY_BYTES / stored_bytes / per_row) * per_row)
    distinct = -possible * math.expm1(-indexed / possible)
    index_bytes = max(1, math.ceil(math.log2(distinct))) / 8 + 1 / 504  # a run of 504 indexes has a header
    starts_bytes = rows * min(_RUN_BYTES, per_row / 8) if column.is_list else 0
    plain_bytes = (distinct + values - indexed) * stored_bytes
    return plain_bytes + indexed * index_bytes + starts_bytes + _PAGE_HEADERS_BYTES
