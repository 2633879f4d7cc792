"""Convert between samples and Arrow's columns."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from trainmark.data.content import make_finite
from trainmark.data.random_bytes import Array
from trainmark.workload.parquet import Column

_STRING_PREFIX = "s_"


def arrow_type(column: Column) -> Any:
    if column.dtype in ("bool", "string", "binary"):
        return pa.type_for_alias(column.dtype)
    element = pa.from_numpy_dtype(np.dtype(column.element_type))
    return pa.list_(element, column.size) if column.is_list else element


def split(samples: Array, columns: Sequence[Column]) -> Iterator[Array]:
    """Cut samples of random bytes into each column's elements, and make those valid values of its type."""
    rows, start = samples.reshape(len(samples), -1), 0
    for column in columns:
        elements = rows[:, start : start + column.size_bytes].flatten().view(column.element_type)
        start += column.size_bytes
        make_finite(elements)  # a dictionary would keep only one of the NaNs
        if column.dtype in ("bool", "string"):
            elements >>= 7 if column.dtype == "bool" else 1
        yield elements


def to_arrow(elements: Array, column: Column, kind: Any) -> Any:
    """`kind` is the column's type in the file."""
    if column.dtype == "string":
        return pa.array([f"{_STRING_PREFIX}{number}" for number in elements.tolist()], kind)
    if column.dtype == "bool":
        bits = pa.py_buffer(np.packbits(elements, bitorder="little"))
        return pa.Array.from_buffers(kind, len(elements), [None, bits])
    buffers, rows = [None, pa.py_buffer(elements)], elements.nbytes // column.size_bytes
    if column.dtype == "binary":
        offsets = np.arange(rows + 1, dtype=np.int32) * np.int32(column.size)
        return pa.Array.from_buffers(kind, rows, [None, pa.py_buffer(offsets), buffers[1]])
    if not pa.types.is_fixed_size_list(kind):
        return pa.Array.from_buffers(kind, rows, buffers)
    values = pa.Array.from_buffers(kind.value_type, len(elements), buffers)
    return pa.Array.from_buffers(kind, rows, [None], children=[values])


def joined_rows(batch: Any, columns: Sequence[Column]) -> Array:
    """The inverse of `split` and `to_arrow`: return a row of bytes for each sample."""
    parts = []
    for column, array in zip(columns, batch.columns, strict=True):
        if column.dtype == "string":
            numbers = [int(text.removeprefix(_STRING_PREFIX)) for text in array.to_pylist()]
            data = np.array(numbers, np.uint32).view(np.uint8)
        else:
            data, offsets = _bytes_of(array)
            data = data[offsets[0] : offsets[-1]]
        parts.append(data.reshape(len(array), column.size_bytes))
    return np.concatenate(parts, axis=1)


def largest_values(batch: Any) -> list[Array]:
    """Return each row's bytes in the largest column, or in the largest that is binary if there is one."""
    leaves = [leaf for column in batch.columns for leaf in _fields(column)]
    data, offsets = _bytes_of(max(leaves, key=lambda leaf: (_is_binary(leaf), leaf.nbytes)))
    return [data[start:end] for start, end in itertools.pairwise(offsets.tolist())]


def _fields(array: Any) -> Iterator[Any]:
    """Hugging Face keeps an image or a sound in a struct of `bytes` and `path`."""
    if isinstance(array, pa.ExtensionArray):
        yield from _fields(array.storage)
    elif pa.types.is_dictionary(array.type):
        yield from _fields(array.dictionary_decode())
    elif pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _fields(field)
    else:
        yield array


def _is_binary(array: Any) -> bool:
    return array.type in (pa.binary(), pa.large_binary(), pa.binary_view()) and array.null_count < len(array)


def _bytes_of(array: Any) -> tuple[Array, Array]:
    """Return an array's values as bytes, and the offsets between its rows. Lists are flattened."""
    kind, count = array.type, len(array)
    if kind in (pa.binary_view(), pa.string_view()):
        return _bytes_of(array.cast(pa.large_binary()))
    if pa.types.is_boolean(kind):
        return _bytes_of(array.cast(pa.uint8()))
    if pa.types.is_null(kind) or not count:
        return np.empty(0, np.uint8), np.zeros(count + 1, np.int64)
    positions = np.arange(array.offset, array.offset + count + 1)
    if kind.num_fields:
        data, offsets = _bytes_of(max(_fields(array.values), key=lambda leaf: leaf.nbytes))
        if pa.types.is_fixed_size_list(kind):
            return data, offsets[positions * kind.list_size]
        if hasattr(array, "sizes"):  # a list view, which the reader fills in order
            return data, offsets[np.cumsum([0, *array.sizes.to_pylist()])]
        return data, offsets[array.offsets.to_numpy()]
    buffers = array.buffers()
    data = np.frombuffer(buffers[-1] or b"", np.uint8)
    if len(buffers) == 2:
        return data, positions * kind.byte_width
    is_large = kind in (pa.large_binary(), pa.large_string())
    return data, np.frombuffer(buffers[1], np.int64 if is_large else np.int32, positions[-1] + 1)[positions]
