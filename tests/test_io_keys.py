"""A workload's keys are obeyed, noted or refused, and `null` on the command line undoes a file's."""

import os
from pathlib import Path

import psutil
import pytest
from workloads import attempt, generate, run, value, words

import trainmark
from trainmark import UsageError
from trainmark.benchmarks.storage.declaration import plan_workload
from trainmark.compat.dlio.composition import compose
from trainmark.core import keys
from trainmark.data.catalog import FORMATS, LOADERS
from trainmark.data.dataset.inventory import Files
from trainmark.data.feed import Feed
from trainmark.data.series import series_of
from trainmark.data.stores.local import Local
from trainmark.runner.plan import plan_benchmarks
from trainmark.workload.phases import phases_of
from trainmark.workload.reading import read_workload
from trainmark.workload.shards import CheckpointLayout


def write_workload(text):
    Path("workload").mkdir(exist_ok=True)
    Path("workload/job.yaml").write_text(text)


def by_io(*assignments, ranks=1):
    return read_workload("workload/job.yaml", {"ranks": ranks}, keys.parse_assignments(assignments))


def by_dlio(*assignments, ranks=1):
    overrides = [f"++workload.{each}" for each in assignments]
    return compose(["workload=job", *overrides], [Path()], None, ranks).request


front_ends = pytest.mark.parametrize("read", [by_io, by_dlio])


@front_ends
@pytest.mark.parametrize(
    ("in_file", "key"),
    [
        ("reader: {data_loader_classname: lab.Loader}", "reader.data_loader_classname"),
        ("reader: {batch_size: 4}", "reader.batch_size"),
        ("reader: {odirect: true}", "reader.odirect"),
        ("reader: {transfer_size: 4KiB}", "reader.transfer_size"),
        ("reader: {data_loader: native}", "reader.data_loader"),
        ("dataset: {file_prefix: a}", "dataset.file_prefix"),
        ("dataset: {record_dims: [2, 2]}", "dataset.record_dims"),
        ("dataset: {record_length_bytes: 99}", "dataset.record_length"),
        ("dataset: {record_length: 99}", "dataset.record_length_bytes"),
        ("dataset: {hdf5: {chunk_dims: [1, 2, 2]}}", "dataset.hdf5"),
        ("inject: {slow_rank: 0, slow_by: 1}", "inject"),
        ("checkpoint: {num_layers: 3, layer_parameters: [5]}", "checkpoint.layer_parameters"),
        ("train: {computation_time: {type: uniform, min: 1, max: 2}}", "train.computation_time"),
        ("train: {computation_time: 1, computation_time_stdev: 1}", "train.computation_time"),
        ("train: {computation_time: {mean: 0, stdev: 1}}", "train.computation_time_stdev"),
    ],
)
def test_null_on_the_command_line_restores_the_default(read, in_file, key):
    write_workload("framework: pytorch")
    plain = read().workload.model_dump()
    write_workload(f"framework: pytorch\n{in_file}")
    assert read(f"{key}=null").workload.model_dump() == plain


def test_null_undoes_a_config_file_of_the_other_commands():
    Path("c.yaml").write_text("steps: 77\nmtbf: 1h\ninject: {slow_rank: 0, slow_by: 1}\n")
    nulls = keys.parse_assignments(["steps=null", "inject=null", "mtbf=null"])
    settings = plan_benchmarks(["scaling"], nulls, Path("c.yaml"), quick=False).settings
    default = plan_benchmarks(["scaling"], {}, None, quick=False).settings
    assert (settings.steps, settings.inject, settings.mtbf) == (default.steps, default.inject, None)
    with pytest.raises(UsageError, match="unknown setting 'stepz'"):
        plan_benchmarks(["scaling"], keys.parse_assignments(["stepz=null"]), None, quick=False)


def test_a_quoted_null_is_text():
    write_workload("framework: pytorch")
    assert by_io("dataset.file_prefix='null'").workload.dataset.file_prefix == "null"


@front_ends
@pytest.mark.parametrize(
    ("sizes", "size_bytes"),
    [
        ("optimization_groups: [100, 50], num_layers: 4, layer_parameters: [20, 10]", 7 + 450 + 120),
        ("optimization_groups: [100], num_layers: 4, layer_parameters: [20], type: all_ranks", 2 * 387),
        ("layer_parameters: [20, 10], tensor_parallelism: 1, pipeline_parallelism: 1", 7 + 30),
        ("num_layers: 40, type: rank_zero", 7),
        ("type: all_ranks", 14),
    ],
)
def test_the_checkpoint_keys_of_dlio_2_give_its_sizes(read, sizes, size_bytes):
    """DLIO 2.0.0 writes the model, three times each group, and `num_layers` times each layer."""
    write_workload(f"checkpoint: {{model_size: 7, {sizes}}}")
    request = read(ranks=2)
    assert CheckpointLayout(request.workload).size_bytes == size_bytes
    assert not request.refusal and not any("IGNORED" in note or ".type" in note for note in request.notes)


@pytest.mark.parametrize("text", ["checkpoint: {shard_bytes: 5}", "datset: {format: npy}"])
def test_the_drop_in_runs_no_file_with_an_unknown_key_that_may_matter(start, text):
    write_workload(f"framework: pytorch\n{text}")
    code = "from trainmark.cli.dlio import benchmark; benchmark()"
    refused = start("-c", code, "--config-dir=.", "workload=job").finish()
    assert refused.code == 1 and "might measure another workload" in refused.err
    assert not Path("hydra_log").exists()
    assert by_dlio(refused.err.split()[-1].removeprefix("++workload.")).refusal is None


def test_the_drop_in_only_warns_of_a_key_that_cannot_matter():
    write_workload("owner: me\noutput: {colour: red}")
    request = by_dlio()
    assert (request.refusal, request.ignored, len(request.notes)) == (None, (), 2)


@pytest.mark.ranks
def test_an_unknown_override_leaves_the_drop_ins_result_inconclusive(start):
    write_workload("workflow: {generate_data: true}\nreader: {data_loader: native}")
    code = "from trainmark.cli.dlio import benchmark; benchmark()"
    more = ["hydra.run.dir=out", "++workload.reader.batchsize=2"]
    assert start("-c", code, "--config-dir=.", "workload=job", *more).finish().code == 0
    result = trainmark.load("out")
    assert result.verdict == "inconclusive" and "reader.batchsize" in result.check("workload_keys").reason


@pytest.mark.parametrize(
    ("key", "given"),
    [
        ("reader.transfer_size", {"format": "mmap_indexed_binary", "reader__transfer_size": 4096}),
        ("reader.transfer_size", {"format": "npy", "loader": "native_dali", "reader__transfer_size": 4096}),
        ("reader.computation_threads", {"reader__computation_threads": 4}),
        ("reader.read_type", {"reader__read_type": "memory"}),
        ("reader.shuffle_size", {"reader__shuffle_size": 5}),
        ("reader.prefetch_size", {"threads": 0, "reader__prefetch_size": 5}),
        ("dataset.hdf5.chunk_dims", {"generate": True, "dataset__hdf5__chunk_dims": [1, 2, 2]}),
        ("storage.storage_options.region", {"storage__storage_options__region": "eu"}),
        ("model.layer_parameters", {"workflow__checkpoint": True, "model__layer_parameters": [5]}),
    ],
)
def test_a_key_without_effect_gets_a_note(key, given):
    (note,) = (each for each in attempt(plan=True, **given).warnings if "no effect" in each)
    assert note.startswith(f"{key} has no effect")


def test_tolerance_reaches_the_plan():
    assert plan_workload(read_workload("default", {"tolerance": "25%"})).settings.tolerance == 0.25


def feed_of(store_type=Local, **given):
    workload = read_workload("default", keys.parse_assignments(words(**given)[2:])).workload
    format_type = FORMATS.load(workload.format_key)
    series = format_type.adapt(series_of(workload, "train"))
    return Feed(
        workload, phases_of(workload)[0], Files(series, series.sample_bytes), format_type, store_type, 0, 0
    )


@pytest.mark.ranks
@pytest.mark.parametrize("name", ["npz", "png", "csv", "hdf5", "parquet", "indexed_binary", "tfrecord"])
def test_no_read_is_larger_than_transfer_size(monkeypatch, name):
    given = {"format": name, "files": 2, "size": "64KiB", "verify": True}
    generate(**given)
    sizes, preadv = [], os.preadv
    monkeypatch.setattr(
        os, "preadv", lambda fd, views, at: sizes.append(len(views[0])) or preadv(fd, views, at)
    )
    batches = list(feed_of(reader__transfer_size="12KiB", **given).stream(1, 0))
    assert [batch.failure for batch in batches] == [None, None] and max(sizes) == 12 << 10


@pytest.mark.ranks
def test_pytorch_starts_no_worker_that_would_have_no_step():
    generate(files=2)
    before = psutil.Process().children()
    loader = LOADERS.load("pytorch")(feed_of(files=2, threads=12))
    workers = [each for each in psutil.Process().children() if each not in before]
    batches = sum(1 for _ in loader.batches(1))
    loader.close()
    assert (len(workers), batches) == (2, 2)


@pytest.mark.ranks
@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_workers_connect_under_a_tmpdir_too_long_for_a_socket(cli, context):
    (folder := Path("t" * 120).absolute()).mkdir()
    given = words(generate=True, loader="pytorch", reader__multiprocessing_context=context)
    command = cli(*given, "--timeout", "60", env={"TMPDIR": str(folder)})
    assert command.code == 0 and "Traceback" not in command.err
    assert not list(folder.glob("trainmark-????????"))


CHUNKED = {"format": "hdf5", "dataset__hdf5__chunk_dims": [8, 32, 32]}


@pytest.mark.ranks
@pytest.mark.parametrize(
    "given",
    [
        {"format": "npy", "threads": 8},
        {"format": "npz", "train__total_training_steps": 5, "threads": 2},
        {"format": "csv", "ranks": 2, "threads": 2, "shuffle": "seed"},
        {"format": "parquet", "threads": 8},
        {"format": "tfrecord", "threads": 8, "reader__odirect": True},
        {"format": "indexed_binary", "shuffle": "seed", "threads": 3, "reader__odirect": True},
        {"format": "hdf5", "threads": 8, "shuffle": "seed"},
        CHUNKED | {"threads": 3, "shuffle": "seed", "decode": False},
        CHUNKED | {"threads": 8, "reader__read_type": "memory"},
    ],
    ids=lambda given: given["format"],
)
def test_the_plan_and_the_run_read_the_same_bytes(given):
    given = {"files": 3, "per_file": 32, "compute": "1ms", "generate": True} | given
    plan, result = attempt(plan=True, **given), run(**given)
    read_bytes = value(result, "bytes_read")
    assert value(plan, "bytes_read", epoch=None) == pytest.approx(read_bytes, rel=0.1)
    needed = 0.9 * read_bytes / (value(result, "steps") * 0.001)
    assert value(plan, "required_bandwidth", epoch=None) == pytest.approx(needed, rel=0.1)
