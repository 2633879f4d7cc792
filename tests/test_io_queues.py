"""Many requests in flight for each reader, and checkpoints with O_DIRECT."""

import hashlib
import os
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import wait_for
from workloads import STORED, checkpoint, feed_of, files_in, read_epoch, train_files, workload_of, write_here

from trainmark.benchmarks.storage import eviction
from trainmark.data import pagecache
from trainmark.data.files import Reader
from trainmark.data.read_ahead import WHOLE, ReadAhead
from trainmark.data.stores import uring
from trainmark.data.stores.direct import DirectWriter
from trainmark.data.stores.local import Local


class Threaded(Local):
    """It opens its files itself, so its queue is made of threads. Each open takes `delay_s`."""

    delay_s, lock, now, most = 0.0, threading.Lock(), 0, 0

    def open(self, name):
        with self.lock:
            Threaded.now += 1
            Threaded.most = max(Threaded.most, Threaded.now)
        time.sleep(self.delay_s)
        with self.lock:
            Threaded.now -= 1
        return super().open(name)


@pytest.fixture(params=[Local, Threaded])
def store_type(request):
    if request.param is Local and (why := uring.why_unavailable()):
        pytest.skip(f"no io_uring: {why}")
    return request.param


@given(
    st.lists(st.tuples(st.integers(0, 4), st.floats(0, 1), st.floats(0, 1) | st.none()), max_size=40),
    st.sampled_from([2, 5, 64]),
    st.sampled_from([None, 4096, 20_000]),
    st.booleans(),
    st.sampled_from([Local, Threaded]),
)
def test_a_queue_gives_any_ranges_and_whole_files_in_order(wishes, depth, transfer, direct, store_type):
    contents = [hashlib.shake_128(b"%d" % size).digest(size) for size in (0, 1, 4096, 12_345, 150_001)]
    Path("data").mkdir(exist_ok=True)
    for index, data in enumerate(contents):
        if not (path := Path(f"data/{index}")).exists():
            path.write_bytes(data)
    requests = []
    for index, start, share in wishes:
        data = contents[index]
        offset = 0 if share is None else int(start * len(data))
        length = len(data) if share is None else int(share * (len(data) - offset))
        requests.append(
            (str(index), offset, WHOLE if share is None else length, data[offset : offset + length])
        )
    workload = workload_of(reader__odirect=direct)
    ahead = ReadAhead(Reader(store_type(workload), transfer), workload, depth, 3000)
    next(ahead.read(requests), None)  # a series that is given up must not disturb the next
    got = [(expected, bytes(data)) for expected, data in ahead.read(requests)]
    ahead.close()
    assert [data for _, data in got] == [expected for expected, _ in got] == [each[3] for each in requests]


@pytest.mark.parametrize("name", [*STORED, "webdataset", "megatron"])
def test_every_format_gives_the_same_batches_at_any_depth(name, monkeypatch):
    given = {"format": name, "files": 5, "per_file": 1 if name in ("png", "jpeg") else 7, "size": 5000}
    write_here(**given)
    given |= {"threads": 2, "shuffle": "seed", "verify": True, "reader__transfer_size": 8192}
    expected, plain = read_epoch(**given)
    for largest_fetched in (1 << 20, 0):
        monkeypatch.setattr("trainmark.data.records.MAX_FETCHED_BYTES", largest_fetched)
        batches, stats = read_epoch(reader__queue_depth=4, **given)
        assert batches == expected and stats.queue_cpu_s > 0
        assert stats.stored_bytes == pytest.approx(plain.stored_bytes)
        assert stats.bytes_read == pytest.approx(plain.bytes_read, rel=0.3)


@pytest.mark.parametrize(
    "given",
    [
        {"format": "npy", "files": 64},
        {"format": "megatron", "files": 1, "per_file": 64, "shuffle": "seed"},
        {"format": "webdataset", "files": 32, "per_file": 2},
        {"format": "npy", "files": 2, "size": "256KiB", "reader__transfer_size": "4KiB"},
    ],
)
def test_as_many_requests_are_in_flight_as_the_depth_says(given, monkeypatch):
    write_here(**given)
    monkeypatch.setattr(Threaded, "delay_s", 0.05)
    monkeypatch.setattr(Threaded, "most", 0)
    _, stats = read_epoch(Threaded, reader__queue_depth=16, **given)
    assert Threaded.most == 16 and min(sorted(stats.latencies_s)[8:]) >= 0.05


def test_a_request_is_timed_to_its_end_while_the_reader_is_away(store_type):
    write_here(format="npy", files=12)
    stream = feed_of(store_type, format="npy", files=12, reader__queue_depth=2).stream(1, 0)
    latencies_s = []
    for step, batch in enumerate(stream):
        latencies_s += batch.cost.latencies_s
        time.sleep(1.0 if step == 0 else 0)
    assert len(latencies_s) == 12 and max(latencies_s) < 0.9


@pytest.mark.parametrize(
    ("name", "damage", "said"),
    [
        ("npy", Path.unlink, "No such file"),
        ("npy", lambda path: os.truncate(path, 200), "cut short"),
        ("npy", lambda path: (path.unlink(), path.mkdir()), "cannot read"),
        ("megatron", lambda path: os.truncate(path, 200), "cut short"),
        ("webdataset", lambda path: os.truncate(path, 3000), "cut short"),
    ],
)
def test_a_damaged_file_is_named_and_nothing_stays_open(store_type, name, damage, said):
    given = {"format": name, "per_file": 3}
    write_here(**given)
    feed = feed_of(store_type, reader__queue_depth=8, **given)
    damage(path := train_files()[5])
    threads, descriptors = threading.active_count(), len(list(Path("/proc/self/fd").iterdir()))
    failure = list(feed.stream(1, 0))[-1].failure
    assert path.name in failure and said in failure
    wait_for(lambda: threading.active_count() <= threads)
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors


@pytest.mark.parametrize("sizes", [[], [1], [4096], [5000, 3, 8192, 70_001], [1 << 16] * 9])
@pytest.mark.parametrize("estimate", [1, 1 << 20])
def test_a_direct_file_has_exactly_its_bytes(sizes, estimate, monkeypatch):
    monkeypatch.setattr("trainmark.data.stores.direct._BLOCK_BYTES", 16384)
    pieces = [os.urandom(size) for size in sizes]
    with Path("file").open("wb") as file, DirectWriter(file.fileno(), estimate) as writer:
        for piece in pieces:
            writer.write(piece)
        writer.finish()
    assert Path("file").read_bytes() == b"".join(pieces)


@pytest.mark.ranks
@pytest.mark.parametrize("mechanism", ["files", "dcp"])
def test_direct_checkpoints_are_whole_and_leave_the_page_cache_alone(mechanism):
    given = {"blob": 20_000_001, "writes": 1, "reads": 1, "mechanism": mechanism}
    result = checkpoint(checkpoint__odirect=True, reader__verify=True, **given)
    assert result.metric("cached_fraction", phase="load").value < 0.01
    assert result.metric("checkpoint_file_bytes", phase="load").value == sum(files_in("saved").values())
    path = max(Path("saved").rglob("*"), key=lambda each: each.stat().st_size)
    assert pagecache.resident_share([path]) < 0.1
    if mechanism == "files":
        assert torch.load(path, weights_only=True)["0"].numel() == given["blob"]


@pytest.mark.parametrize(
    ("given", "expected"), [({}, {2, 3}), ({"shuffle": "seed", "per_file": 9}, {1, 3, 5, 7})]
)
def test_a_rank_evicts_what_it_will_read_or_else_its_share_of_all(given, expected, monkeypatch):
    given |= {"format": "megatron", "ranks": 4, "cache": "drop"}
    evicted = []
    monkeypatch.setattr(pagecache, "evict", lambda path, sync: evicted.append(path))
    worker = SimpleNamespace(local_index=1, local_size=2, tick=lambda: None)
    eviction.before_epoch(worker, replace(feed_of(**given), rank=1), 1)
    names = {f"img_{index}_of_8.{suffix}" for index in expected for suffix in ("bin", "idx")}
    assert sorted(path.name for path in evicted) == sorted(names)


def test_eviction_needs_no_flush_of_the_device_even_for_dirty_pages(monkeypatch):
    monkeypatch.delattr(os, "fdatasync")
    (path := Path("file")).write_bytes(bytes(1 << 20))
    assert pagecache.resident_share([path]) == 1
    pagecache.evict(path, sync=False)
    assert pagecache.resident_share([path]) == 0


@given(st.lists(st.sampled_from([0, 100, 4096, 5000, 9000, 70_000]), max_size=12), st.booleans())
def test_whole_files_are_read_whole_whatever_size_the_last_had(sizes, direct):
    Path("data").mkdir(exist_ok=True)
    reader = Reader(Local(workload_of(reader__odirect=direct)))
    for size in np.repeat(sizes, 2).astype(int).tolist():
        if not (path := Path(f"data/{size}")).exists():
            path.write_bytes(os.urandom(size))
        assert reader.fetch(path.name) == path.read_bytes()
    assert reader.cost.bytes_read == 2 * sum(sizes)
