"""The metrics of `io` against the kernel's counts and planted effects."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from workloads import STORED, generate, ids_read, kept_cached, raw, run, train_files, value, words

import trainmark
from trainmark.analysis import stats
from trainmark.analysis.timings import Timings
from trainmark.data import pagecache

pytestmark = pytest.mark.ranks

MIB = 2**20
needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


@pytest.fixture
def on_a_disk():
    Path("probe").write_bytes(bytes(8192))
    pagecache.evict(Path("probe"), sync=True)
    if pagecache.resident_share([Path("probe")]):
        pytest.skip("the temporary folder is in memory")


def traced(calls, **given):
    """Run under strace. Returns the result, and the calls that concern the training files."""
    command = ["strace", "-ff", "-y", "-s0", "--seccomp-bpf", f"--trace={calls}", "-o", "trace"]
    subprocess.run([*command, sys.executable, "-m", "trainmark", *words(**given), "-o", "out"], check=True)
    lines = [line for path in Path().glob("trace.*") for line in path.read_text().splitlines()]
    return trainmark.load("out"), [line for line in lines if "data/train/img" in line]


@needs_strace
@pytest.mark.parametrize(
    "given",
    [
        {"format": "hdf5", "reader__odirect": True},
        {"format": "parquet", "decode": False},
        {"format": "indexed_binary", "shuffle": "seed"},
        {"format": "npz", "loader": "pytorch"},
        {"format": "tfrecord", "loader": "tensorflow", "train__total_training_steps": 13},
        {"format": "tfrecord", "loader": "native_dali", "reader__dont_use_mmap": True, "files": 4},
    ],
    ids=lambda given: f"{given['format']}-{given.get('loader', 'native')}",
)
def test_bytes_read_is_what_the_kernel_returned(given):
    given = {"files": 3, "per_file": 5, "size": 90_000, "threads": 2} | given
    generate(**given)
    result, calls = traced("read,pread64,preadv,preadv2", **given)
    returned = sum(int(line.rpartition("= ")[2]) for line in calls)
    # TensorFlow's count takes in a look that it has at the host.
    assert 0 <= value(result, "bytes_read") - returned <= 256 * (given.get("loader") == "tensorflow")


@needs_strace
@pytest.mark.parametrize(("read_type", "opens"), [("on_demand", 24), ("memory", 4)])
def test_files_are_opened_as_the_workload_says(read_type, opens):
    given = {"format": "indexed_binary", "files": 4, "per_file": 6, "shuffle": "seed", "cache": "keep"}
    generate(**given)
    _, calls = traced("openat", reader__odirect=True, reader__read_type=read_type, **given)
    assert all("O_DIRECT" in line for line in calls)
    assert sum(".idx" not in line for line in calls) == opens + 1  # and once to see that O_DIRECT works


@needs_strace
def test_transfer_size_is_the_size_of_a_read():
    generate(format="tfrecord", files=1, per_file=64)
    _, calls = traced("preadv,preadv2", format="tfrecord", files=1, per_file=64, reader__transfer_size="8KiB")
    assert [int(line.rpartition("= ")[2]) for line in calls] == [8192] * 8 + [64 * 1078 - 65536]


@pytest.mark.parametrize("name", STORED)
def test_without_decoding_or_with_o_direct_the_same_bytes_are_read(on_a_disk, name):
    given = {"format": name, "per_file": 1 if name in ("png", "jpeg") else 4, "size": 300_000, "files": 4}
    decoded, raw_bytes = run(generate=True, **given), run(decode=False, **given)
    stored = sum(path.stat().st_size for path in train_files())
    assert value(decoded, "bytes_read") == value(raw_bytes, "bytes_read") == pytest.approx(stored, rel=0.01)
    assert value(decoded, "read_amplification") == pytest.approx(1, abs=0.01)
    assert (decoded.settings["reader"]["decode"], raw_bytes.settings["reader"]["decode"]) == (True, False)
    if name != "mmap_indexed_binary":
        direct = run(reader__odirect=True, verify=True, threads=2, **given)
        assert value(direct, "bytes_read") == pytest.approx(stored, rel=0.05)
        assert pagecache.resident_share(train_files()) == 0 == value(direct, "cached_fraction")


@pytest.mark.alone
@pytest.mark.parametrize(
    ("loader", "name", "decode"),
    [("native", "mmap_indexed_binary", False), ("pytorch", "mmap_indexed_binary", True)]
    + [("native_dali", name, False) for name in ("npy", "png", "tfrecord")]
    + [("tensorflow", "tfrecord", True), ("tensorflow", "npz", True), ("dali", "npz", True)],
)
def test_every_epoch_really_fetches_the_data(on_a_disk, loader, name, decode):
    result = run(generate=True, loader=loader, format=name, decode=decode, size=4 * MIB, files=4, epochs=2)
    # The kernel's count is the safer evidence, since cached pages may be reclaimed at any time.
    if pagecache.method_on(pagecache.file_system_of(Path())) == "kernel":
        assert min(value(result, "fetched_bytes", epoch=epoch) for epoch in (1, 2)) >= 0.99 * 16 * MIB
    else:
        assert pagecache.resident_share(train_files()) == 1
    for epoch in (1, 2):
        assert value(result, "cached_fraction", epoch=epoch) < 0.05
        assert value(result, "bytes_read", epoch=epoch) == pytest.approx(16 * MIB, rel=0.01)


@pytest.mark.alone
@pytest.mark.parametrize("method", ["kernel", "residency"])
def test_the_cached_share_is_reported_by_epoch(on_a_disk, monkeypatch, method):
    if method == "residency":
        monkeypatch.setattr(pagecache, "_ACCOUNTED", set())
    # The kernel also counts code that the ranks page in, so a first run brings that into the cache.
    run(generate=True, size=4 * MIB, files=16, ranks=2)
    for path in train_files()[::4]:
        pagecache.evict(path, sync=True)
    with kept_cached(set(train_files()) - set(train_files()[::4])):
        result = run(size=4 * MIB, files=16, epochs=2, cache="keep", ranks=2)
    shares = [value(result, "cached_fraction", epoch=epoch) for epoch in (1, 2, None)]
    assert shares == pytest.approx([0.75, 1, 0.875], abs=0.04)
    assert "came from memory in 2 of 2 epochs" in result.warnings[-1]


def test_a_file_that_two_readers_share_shows_as_amplification():
    result = run(generate=True, files=1, per_file=8, threads=4)
    assert value(result, "read_amplification") == pytest.approx(4)
    assert "4.0 bytes were read" in result.warnings[-1]


@pytest.mark.parametrize(
    ("given", "steps", "dropped"),
    [
        ({"ranks": 3, "files": 145, "batch": 16}, 3, 1),
        ({"ranks": 2, "files": 17, "per_file": 8, "batch": 2}, 34, 0),
    ],
)
def test_steps_and_dropped_samples(given, steps, dropped):
    result = run(generate=True, **given)
    assert (value(result, "steps"), value(result, "dropped_samples")) == (steps, dropped)
    assert [len(line["values"]) for line in raw(result, "step_time")] == [steps] * given["ranks"]
    assert result.metric("batch_wait", phase="train", epoch=None).stats.count == steps * given["ranks"]


@pytest.mark.alone
@pytest.mark.parametrize("files", [2, 4])
def test_one_or_two_steps_give_a_true_rate(files):
    result = run(generate=True, files=files, batch=2, compute=0.5, loader="pytorch")
    for name in ("throughput", "steady_throughput"):
        assert 3 < value(result, name) <= 4.01
    assert result.check("accelerator_utilization").value > 0.75


@pytest.mark.alone
def test_evaluation_adds_up_over_ranks():
    given = {"workflow__evaluation": True, "dataset__num_files_eval": 6, "evaluation__eval_time": 0.25}
    result = run(generate=True, ranks=2, **given)
    assert 6 < value(result, "throughput", "eval") <= 8.01
    assert value(result, "accelerator_utilization", "eval") > 0.75


@pytest.mark.alone
def test_the_figures_follow_from_the_raw_steps():
    excluded = {"output__metric__exclude_start_steps": 2, "output__metric__exclude_end_steps": 1}
    result = run(generate=True, batch=2, files=16, compute="20ms", reader__preprocess_time="20ms", **excluded)
    (steps_s,) = (line["values"] for line in raw(result, "step_time"))
    assert value(result, "throughput") == pytest.approx(16 / sum(steps_s))
    assert value(result, "steady_throughput") == pytest.approx(10 / sum(steps_s[2:-1]))
    assert value(result, "accelerator_utilization") == pytest.approx(5 * 0.02 / sum(steps_s[2:-1]), rel=0.01)
    assert value(result, "read_bandwidth") == pytest.approx(value(result, "bytes_read") / sum(steps_s))


@pytest.mark.idle
def test_drawn_times_follow_the_seed():
    def steps_s(seed):
        drawn = {"type": "uniform", "min": 0, "max": 0.4}
        result = run(loader="synthetic", files=6, compute=drawn, train__seed=seed)
        return np.array(raw(result, "step_time")[0]["values"])

    first = steps_s(1)
    assert np.median(abs(first - steps_s(1))) < 0.02 < np.median(abs(first - steps_s(2)))


@pytest.mark.alone
def test_preprocessing_is_blamed(cli_here):
    given = {
        "loader": "pytorch",
        "threads": 0,
        "compute": "10ms",
        "reader__preprocess_time": "20ms",
        "files": 40,
    }
    command = cli_here(*words(generate=True, **given))
    assert command.code == 1 and "Cause: Preprocessing takes" in command.out and "EMULATED" in command.out
    assert 22 < float(re.search(r"FAIL  Utilization ([\d.]+)%", command.out)[1]) < 34


@pytest.mark.alone
def test_decoding_is_blamed():
    given = {"format": "npz", "dataset__compression": "bz2", "size": MIB, "compute": "2ms", "cache": "keep"}
    result = run(generate=True, **given)
    assert [finding.kind for finding in result.findings] == ["decoding"]
    assert value(result, "client_cpu_per_gib") > 5 * value(run(decode=False, **given), "client_cpu_per_gib")


@pytest.mark.alone
def test_a_rank_that_computes_slowly_is_named():
    result = run(loader="synthetic", ranks=3, files=18, compute="60ms", inject={"slow_rank": 1, "slow_by": 1})
    assert [(finding.kind, finding.ranks) for finding in result.findings] == [("slow_rank", [1])]
    assert result.verdict == "fail" and 0.5 < value(result, "accelerator_utilization") < 0.68


@pytest.mark.alone
def test_the_clients_cpu_is_blamed_for_steps_too_short_to_keep_up_with():
    result = run(loader="synthetic", ranks=2, files=400, compute="20us")
    assert [finding.kind for finding in result.findings] == ["client_cpu"]


@pytest.mark.alone
def test_profiling_samples_each_second(on_a_disk):
    generate(size=4 * MIB)
    result = run(size=4 * MIB, compute=0.3, workflow__profiling=True)
    (times_s,) = (line["values"] for line in raw(result, "sample_time"))
    assert len(times_s) >= 3 and times_s[1] - times_s[0] == pytest.approx(1, abs=0.4)
    parts = [metric.value for metric in result.metrics if metric.name.startswith("cpu_")]
    assert sum(parts) == pytest.approx(1, abs=0.05)
    if os.major(Path().stat().st_dev):
        disks = sum(metric.value for metric in result.select("disk_read_bandwidth"))
        assert disks == pytest.approx(value(result, "read_bandwidth"), rel=0.1)
    assert not run(size=4 * MIB).select("cpu_idle")


def test_memory_does_not_grow_with_the_samples(start):
    """Megatron's 277 million samples, in sparse files."""
    count, path = 277_203_535, Path("data/train/a.indexed_binary")
    path.parent.mkdir(parents=True)
    np.full(512, 16, np.uint64).tofile(f"{path}.sz.idx")
    for name, size in ((path, 16), (f"{path}.sz.idx", 8), (f"{path}.off.idx", 8)):
        with open(name, "ab") as file:  # noqa: PTH123
            file.truncate(count * size)
    given = {
        "format": "indexed_binary",
        "files": 1,
        "per_file": count,
        "size": 16,
        "shuffle": "seed",
        "batch": 16,
    }
    limited = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (500 << 20,) * 2)"
    code = f"{limited}; from trainmark.__main__ import main; main()"
    command = start("-c", code, *words(train__total_training_steps=20, **given), env={"OMP_NUM_THREADS": "1"})
    assert command.finish().code == 0 and "277,203,215" in command.out


@given(st.lists(st.lists(st.floats(1e-7, 1e3), max_size=40), min_size=1, max_size=4).filter(any))
def test_timings_agree_with_their_raw_values(parts):
    each = [Timings(keep=5) for _ in parts]
    for timings, values in zip(each, parts, strict=True):
        timings.add(values[:3])
        timings.add(values[3:])
        assert list(timings.first) == values[:5]
    exact = stats.describe([value for values in parts for value in values]).model_dump()
    found = Timings.merged(each).describe().model_dump()
    assert found.pop("std") == pytest.approx(exact.pop("std"), abs=1e-6 * exact["max"])
    assert found == pytest.approx(exact, rel=0.0026)


@pytest.mark.alone
def test_what_the_kernel_reads_ahead_is_reported_and_hides_no_cached_file():
    given = {"format": "indexed_binary", "size": "64KiB", "cache": "keep"}
    generate(per_file=64, **given)
    for path in train_files()[::2]:
        pagecache.evict(path, sync=True)
    with kept_cached(train_files()[1::2]):
        assert value(run(per_file=16, **given), "cached_fraction") == pytest.approx(0.5, abs=0.1)
    given = {"format": "mmap_indexed_binary", "files": 1, "per_file": 50_000, "shuffle": "seed"}
    result = run(generate=True, train__total_training_steps=500, **given)
    assert value(result, "fetched_bytes") > 3 * value(result, "bytes_read")


@pytest.mark.alone
def test_tensorflows_readers_share_one_file():
    given = {
        "format": "tfrecord",
        "files": 1,
        "per_file": 40,
        "reader__preprocess_time": "50ms",
        "verify": True,
    }
    result = run(generate=True, loader="tensorflow", threads=4, **given)
    assert sorted(ids_read(result)[0]) == list(range(40)) and value(result, "elapsed_time") < 1.5
