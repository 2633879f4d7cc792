"""Throughput and latency over time, and the record of what held the files."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import storage_plugins
from workloads import raw, run

from trainmark.benchmarks.storage import mounts
from trainmark.benchmarks.storage.timeline import MAX_BINS, MAX_SPANS, BatchLog, JobTimeline, Timeline
from trainmark.cluster.base import Cluster
from trainmark.core.result import Mount
from trainmark.data.catalog import STORES
from trainmark.data.files import ReadStats
from trainmark.workload.reading import read_workload


def timeline_of(batches, clock_offset_s=0.0):
    """Each batch is its end, its reader's time and its bytes. It has two equally long reads."""
    log = BatchLog(timeline := Timeline(), clock_offset_s)
    for first in range(0, len(batches), 1000):
        latencies_s = []
        for ended, busy_s, size_bytes in batches[first : first + 1000]:
            cost = ReadStats(size_bytes, busy_s=busy_s, ended=ended, latencies_s=[busy_s / 2] * 2)
            log.add(cost)
            latencies_s += cost.latencies_s
        log.fold(latencies_s)
    return timeline


def steady(start, end, step_s, size_bytes):
    return [(start + step_s * (n + 1), step_s, size_bytes) for n in range(round((end - start) / step_s))]


def test_a_stall_is_at_its_time_on_hosts_with_different_clocks():
    def rank(zero, step_s):
        before, after = steady(zero, zero + 40, step_s, 1000), steady(zero + 50, zero + 100, step_s, 1000)
        return timeline_of([*before, (zero + 50, 10.0, 1000), *after], clock_offset_s=5000 - zero)

    (job := Timeline()).add(rank(7.0, 0.01))
    job.add(rank(86_400.0, 0.02))
    assert sum(job.bytes_read.values()) == pytest.approx((9001 + 4501) * 1000)
    assert sum(job.reads.values()) == 2 * (9001 + 4501)
    rates, medians = (
        {round(at - 5000, 2): y for at, y in each} for each in (job.rates(), job.latencies(0.5))
    )
    assert len(rates) > MAX_BINS / 2
    for at, rate in rates.items():
        assert rate == pytest.approx(200 if 40 < at < 50 else 150_000, rel=1e-3)
    assert {at for at, each in medians.items() if each > 1} == {42.75, 47.75}
    assert medians[42.75] == pytest.approx(5, rel=0.02)
    assert medians[10.25] == pytest.approx(0.005, rel=0.02)
    assert dict(job.latencies(0.99))[5010.25] == pytest.approx(0.01, rel=0.02)


def test_a_timeline_does_not_grow_with_the_run():
    job = JobTimeline()
    for epoch in range(1, 1001):
        job.add_epoch("train", epoch, 10, timeline_of(steady(epoch * 600.0, epoch * 600.0 + 600, 60, 6000)))
    series = {each.name: each for each in job.samples()}
    assert max(len(each.values) for each in series.values()) <= max(MAX_BINS, MAX_SPANS)
    assert len(pickle.dumps(job)) < 20_000
    assert series["timeline_read_bandwidth"].values == pytest.approx([100] * 147, rel=1e-6)
    assert series["span_number"].values[:3] == [1, 5, 9]
    assert series["span_start"].values[:3] == [0, 2400, 4800]


def test_a_loader_that_does_not_say_when_it_read_gets_no_curve():
    (untimed := timeline_of([(0.0, 1.0, 0), (0.0, 1.0, 5000)])).cover(10.0, 12.0)
    (job := JobTimeline()).add_epoch("train", 1, 2, untimed)
    assert {each.name for each in job.samples()} == {"span_number", "span_start", "span_end"}


@pytest.mark.ranks
def test_a_slow_stretch_and_a_checkpoint_are_found_where_they_were(tmp_path, monkeypatch):
    storage_plugins.install(tmp_path, monkeypatch)
    saving = {"model__model_size_bytes": "1MiB", "checkpoint__steps_between_checkpoints": 70}
    given = {"format": "npy", "files": 100, "threads": 0, "workflow__checkpoint": True} | saving
    result = run(generate=True, storage__storage_type="stalling", **given)

    def values(name, **labels):
        [line] = raw(result, name, **labels)
        return line["values"]

    lines = Path("reads").read_text().splitlines()[:100]  # the later reads try a deeper queue
    reads = [tuple(map(float, line.split())) for line in lines]
    began = [at - reads[0][0] for at, _ in reads]
    assert [index for index, (_, is_slow) in enumerate(reads) if is_slow] == [40, 41, 42, 43, 44]
    times = values("timeline_time", of="timeline_read_bandwidth")
    rates = dict(zip(times, values("timeline_read_bandwidth"), strict=True))
    size_bytes = result.metric("bytes_read", epoch=None).value / 100
    slow = [rate for at, rate in rates.items() if began[41] < at < began[44]]
    assert slow
    assert max(slow) < 1.05 * size_bytes / 0.1 < max(rates.values()) / 2
    times = values("timeline_time", statistic="p99")
    worst = zip(times, values("timeline_read_latency", statistic="p99"), strict=True)
    assert any(began[41] < at < began[44] and each > 0.098 for at, each in worst)
    assert began[60] < values("span_start", phase="save")[0] < values("span_end", phase="save")[0]
    assert values("span_end", phase="save")[0] < values("span_end", phase="train")[0]
    page = (result.folder / "report.html").read_text()
    for text in ("Read throughput over time", "Read latency over time", "saving a checkpoint", "epoch 1<"):
        assert text in page
    assert [(each.holds, each.kind) for each in result.system.storage] == [
        ("data", "stalling"),
        ("checkpoints", "stalling"),
    ]


@pytest.mark.skipif(not Path("/proc/mounts").exists(), reason="it needs Linux")
def test_a_link_is_followed_to_its_file_system(tmp_path):
    (tmp_path / "train").symlink_to("/proc/sys")
    found = mounts.mount_of("data", tmp_path / "train" / "not yet")
    assert (found.kind, found.mount_point[:5]) == ("proc", "/proc")
    assert {"rw", "ro"} & set(found.options)


@pytest.mark.parametrize(
    ("source", "options", "kept"),
    [
        ("//me:hunter2@filer/share", "rw,username=me,password=hunter2,vers=3.1", "@filer/share"),
        ("//me%hunter2@filer/share", "rw,pass=hunter2,password2=hunter2,vers=3.1", "@filer/share"),
        ("admin@4f.fs=/", "rw,secret=hunter2==,key=hunter2,vers=3.1", "admin@4f.fs=/"),
        ("10.0.0.1@tcp:10.0.0.2@tcp:/fs", "vers=3.1", "10.0.0.1@tcp:10.0.0.2@tcp:/fs"),
        (':s3,secret_access_key="a,hunter2":', "vers=3.1", ":s3,"),
        ("https://me:hunter2@dav/files", "vers=3.1", "@dav/files"),
        ("filer:/export/a@b", "vers=3.1", "filer:/export/a@b"),
    ],
)
def test_the_last_mount_is_recorded_without_its_secrets(monkeypatch, source, options, kept):
    table = [
        SimpleNamespace(device="/dev/sda", mountpoint="/", fstype="ext4", opts="rw"),
        SimpleNamespace(device="auto.data", mountpoint="/mnt/data", fstype="autofs", opts="rw"),
        SimpleNamespace(device=source, mountpoint="/mnt/data", fstype="cifs", opts=options),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: table)
    found = mounts.mount_of("data", Path("/mnt/data/train"))
    assert "hunter2" not in found.model_dump_json()
    assert (found.kind, kept in found.source, "vers=3.1" in found.options) == ("cifs", True, True)
    assert mounts.mount_of("data", Path("/mnt/database")).kind == "ext4"


def test_an_object_store_is_recorded_with_the_endpoint_of_the_environment(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://me:hunter2@127.0.0.1:9")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    workload = read_workload("default", {"dataset.data_folder": "s3://bucket/data"}).workload
    [found] = mounts.find("data", STORES.load("s3")(workload), "", workload, Cluster())
    assert found.place == "s3 from http://127.0.0.1:9"


def test_only_hosts_whose_mounts_differ_in_kind_or_tuning_get_a_warning():
    def on(host, options):
        return Mount(holds="data", kind="nfs4", options=[f"clientaddr={host}", *options], hosts=[host])

    alike = [on("a", ["rw", "nconnect=16"]), on("b", ["nconnect=16", "rw"])]
    assert [each.hosts for each in mounts.merged(alike)] == [["a", "b"]]
    assert not list(mounts.warnings(mounts.merged(alike)))
    [warning] = mounts.warnings(mounts.merged([*alike, on("c", ["rw"])]))
    assert warning == "The hosts mount the data differently: nfs4 with nconnect=16 on a and b; nfs4 on c."
