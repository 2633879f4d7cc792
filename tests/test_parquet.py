"""Parquet files: the layout of the MLCommons fork of DLIO, and those that pyarrow writes for others."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from workloads import generate, run, settings, value

import trainmark
from trainmark import UsageError
from trainmark.data.content import Content
from trainmark.data.files import Reader
from trainmark.data.formats import parquet
from trainmark.data.formats.parquet import Parquet
from trainmark.data.series import series_of
from trainmark.data.stores.local import Local
from trainmark.workload.reading import read_workload

KINDS = ("uint8", "int16", "uint64", "float16", "float32", "float64", "bool", "string", "binary", "list")
EVERY_COLUMN = [{"name": f"{kind}_{size}", "dtype": kind, "size": size} for kind in KINDS for size in (1, 9)]
THREE = [{"name": name, "size": size} for name, size in (("a", 16), ("b", 48), ("c", 192))]


def opened(source="default", **given):
    stated = {"dataset.format": "parquet"} | {key.replace("__", "."): each for key, each in given.items()}
    workload = read_workload(source, stated | {"dataset.data_folder": "."}).workload
    return Parquet(Parquet.adapt(series_of(workload, "train"))), Reader(Local(workload))


def written(codec):
    with Path("f.parquet").open("wb") as file:
        codec.write(file, Content(codec.series, 0))
    return pq.ParquetFile("f.parquet")


@pytest.mark.parametrize("columns", [EVERY_COLUMN, []])
def test_columns_of_every_type_are_read_back_as_they_were_made(monkeypatch, columns):
    monkeypatch.setattr(parquet, "_PIECE_BYTES", 20_000)
    codec, reader = opened(
        dataset__num_samples_per_file=700,
        dataset__record_length_bytes=400,
        dataset__parquet__columns=columns,
        dataset__parquet__row_group_size=200,
        dataset__parquet__generation_batch_size=500,
    )
    stored, content = written(codec), Content(codec.series, 0)
    assert stored.schema_arrow.names == ([each["name"] for each in columns] or ["data"])
    groups = [stored.metadata.row_group(index).num_rows for index in range(stored.num_row_groups)]
    assert groups == [200, 200, 100, 200]
    with reader.open("f.parquet") as file:
        read = [sample.tobytes() for sample in codec.read(file, range(150, 650), True)]
    assert read == [codec.as_stored(sample).tobytes() for sample in content.block(150, 500)]
    assert len(set(read)) == 500
    estimate = codec.file_bytes(codec.series, codec.series.sample_bytes)
    assert estimate == pytest.approx(Path("f.parquet").stat().st_size, rel=0.05)


@pytest.mark.parametrize(
    ("name", "rows", "forks_bytes"), [("dlrm_datagen", 49_152, 50_039_872), ("flux_datagen", 16, 36_490_915)]
)
def test_files_and_plans_have_the_sizes_that_the_fork_wrote(name, rows, forks_bytes):
    codec, _ = opened(name, dataset__num_samples_per_file=rows)
    assert codec.file_bytes(codec.series, codec.series.sample_bytes) == pytest.approx(forks_bytes, rel=0.005)
    # The fork's reader fails on a column without a dictionary.
    assert written(codec).metadata.row_group(0).column(0).dictionary_page_offset
    assert Path("f.parquet").stat().st_size == pytest.approx(forks_bytes, rel=0.005)


BLOBS = [bytes([row]) * (30 + row) for row in range(10)]
IMAGES = [{"bytes": blob, "path": "a/long/path" * 9} for blob in BLOBS]
TOKENS = [list(range(row + 20)) for row in range(10)]
AS_INT32 = [np.array(each, np.int32).tobytes() for each in TOKENS]


@pytest.mark.parametrize("compression", ["snappy", "zstd"])
@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (IMAGES, None, BLOBS),
        ([None, *IMAGES[1:]], None, [b"", *BLOBS[1:]]),
        ([[{"bytes": blob}] * 2 for blob in BLOBS], None, [blob * 2 for blob in BLOBS]),
        (BLOBS, pa.large_binary(), BLOBS),
        (BLOBS, pa.binary_view(), BLOBS),
        ([blob.decode() for blob in BLOBS], pa.string(), BLOBS),
        ([blob.decode() for blob in BLOBS], pa.large_string(), BLOBS),
        ([blob.decode() for blob in BLOBS], pa.dictionary(pa.int32(), pa.string()), BLOBS),
        ([{"bytes": None, "path": blob.decode()} for blob in BLOBS], pa.array(IMAGES).type, BLOBS),
        (TOKENS, pa.list_(pa.int32()), AS_INT32),
        ([[each] for each in TOKENS], pa.large_list(pa.list_(pa.int32())), AS_INT32),
        ([[("k", blob)] for blob in BLOBS], pa.map_(pa.string(), pa.binary()), BLOBS),
    ],
)
def test_other_tools_columns_give_each_row_once(values, kind, expected, compression):
    others = {"label": pa.array(range(10), pa.int8()), "flag": [True] * 10, "nothing": [None] * 10}
    table = pa.table({"main": pa.array(values, kind), **others})
    with pq.ParquetWriter("f.parquet", table.schema, compression=compression) as writer:
        for part in (table[:4], table[4:4], table[4:]):
            writer.write_table(part)
    codec, reader = opened()
    with reader.open("f.parquet") as file:
        assert codec.probe(file).samples == 10
        assert [sample.tobytes() for sample in codec.read(file, range(10), True)] == expected
        assert [sample.tobytes() for sample in codec.read(file, range(3, 7), True)] == expected[3:7]
        assert list(codec.read(file, range(10), False)) == [None] * 10


def test_a_file_without_rows_has_no_samples():
    pq.write_table(pa.table({"text": pa.array([], pa.string())}), "f.parquet")
    codec, reader = opened()
    with reader.open("f.parquet") as file:
        assert codec.probe(file) == (0, 0)


@pytest.mark.ranks
def test_a_run_reads_the_chosen_columns_and_says_when_the_files_differ():
    table = {"format": "parquet", "files": 2, "per_file": 256, "dataset__parquet__row_group_size": 64}
    stated = table | {"dataset__parquet__columns": THREE}
    whole = value(run(generate=True, verify=True, reader__queue_depth=4, **stated), "bytes_read")
    chosen = stated | {"reader__columns": ["b", "a"]}
    part = value(run(**chosen), "bytes_read")
    assert part == pytest.approx(whole / 4, rel=0.1)
    plan = trainmark.io("default", plan=True, **settings(**chosen))
    assert plan.metric("bytes_read", phase="train").value == pytest.approx(part, rel=0.03)
    assert "other columns" in "".join(run(**table).warnings)
    assert "row groups of 64 rows" in "".join(
        run(**stated | {"dataset__parquet__row_group_size": 32}).warnings
    )
    with pytest.raises(UsageError, match=r"reader\.columns names d"):
        run(reader__columns="d", **table)
    assert generate(**stated).metric("generated_files").value == 0
