"""Rates and counters cover the spans that they claim, and what cannot be measured is unknown."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from servers import Seaweed
from support import require_containment, wait_for
from workloads import attempt, checkpoint, checkpoint_settings, generate, run, value, words

import trainmark
from trainmark import Metric, UsageError
from trainmark.analysis.hosts import Readings
from trainmark.benchmarks.hosts import measure as hosts
from trainmark.benchmarks.storage import caches
from trainmark.cluster.host.monitor import Monitor
from trainmark.compat.dlio.summary import MB, loading_metrics
from trainmark.core.result import Unknown
from trainmark.data import pagecache
from trainmark.workload.reading import read_workload

NOBODY = 65534


@pytest.mark.ranks
def test_bytes_that_are_prefetched_during_checkpoints_are_divided_by_that_time(plug_ins, monkeypatch):
    """One reader takes 50 ms a file, so no rate can be above 20 files a second."""
    given = {"format": "npy", "files": 12, "storage__storage_type": "paced"}
    generate(**given | {"storage__storage_type": "slow"})
    monkeypatch.setenv("SLOW_S", "0.05")
    monkeypatch.setenv("PACE", '{"model_states": 0.5}')
    given |= {
        "workflow__checkpoint": True,
        "checkpoint__steps_between_checkpoints": 2,
        "framework": "pytorch",
    }
    result = run(threads=1, reader__prefetch_size=12, train__total_training_steps=8, **given)
    file_bytes = value(result, "bytes_read") / 8
    assert value(result, "read_bandwidth") <= 20 * file_bytes
    # The checkpoints after the last read are no part of it.
    assert value(result, "bytes_read") / value(result, "read_bandwidth") < value(result, "elapsed_time") + 1.5
    in_summary = loading_metrics(result, read_workload("default").workload)["train_io_mean_MB_per_second"]
    assert in_summary * MB < value(result, "steady_throughput") * file_bytes


@pytest.mark.ranks
def test_profiling_leaves_out_the_time_between_epochs():
    """The flush command writes 32 MiB to the disk before the epoch, and the epoch writes nothing."""
    generate(size="1MiB")
    noise = "dd if=/dev/zero of=noise bs=1M count=32 conv=fsync status=none"
    command = shlex.join(["sh", "-c", f"{noise}; sleep 3"])
    result = run(size="1MiB", compute="10ms", workflow__profiling=True, storage__flush_command=command)
    if os.major(Path().stat().st_dev):
        read = sum(each.value for each in result.select("disk_read_bandwidth"))
        assert read > 0.5 * value(result, "read_bandwidth")
    assert sum(each.value for each in result.metrics if each.name.startswith("cpu_")) == pytest.approx(1)


@pytest.mark.ranks
def test_the_flush_command_runs_once_on_a_host_before_each_epoch_and_load():
    command = "sh -c 'echo flushed >> log'"
    run(generate=True, ranks=2, epochs=3, storage__flush_command=command)
    assert Path("log").read_text().count("flushed") == 3
    checkpoint(storage__flush_command=command, writes=2, reads=2)
    assert Path("log").read_text().count("flushed") == 5


@pytest.mark.idle
@pytest.mark.parametrize(
    ("script", "message"),
    [("echo not allowed >&2; exit 7", "code 7: not allowed"), ("sleep 987 & wait", "did not end within 4 s")],
)
def test_a_flush_command_that_fails_or_hangs_ends_the_run(script, message):
    generate()
    (error,) = attempt(storage__flush_command=shlex.join(["sh", "-c", script]), timeout=4).errors
    assert message in error.message and error.phase == "running storage.flush_command"
    wait_for(
        lambda: all(each.info["cmdline"] != ["sleep", "987"] for each in psutil.process_iter(["cmdline"]))
    )


@pytest.mark.ranks
@pytest.mark.parametrize(("command", "message"), [("no-such-flush -a", "no program"), ("a 'b", "quotation")])
def test_a_flush_command_that_cannot_run_is_refused(command, message):
    with pytest.raises(UsageError, match=message):
        attempt(generate=True, storage__flush_command=command)
    assert not Path("data").exists()


@pytest.mark.parametrize("file_system", ["fuse.seaweedfs", "fuse", "gpfs", "zfs", "beegfs", "wekafs"])
@pytest.mark.parametrize("direct", [False, True])
def test_a_file_system_with_its_own_cache_has_no_known_share(monkeypatch, file_system, direct):
    monkeypatch.setattr(pagecache, "file_system_of", lambda _: file_system)
    watch = caches.CacheWatch(read_workload("default").workload, Path(), [], direct=direct)
    assert file_system in watch.missed(4096, 0)[1]


@pytest.mark.root
def test_on_a_fuse_mount_the_cached_share_and_mlperfs_rule_are_unknown(tmp_path):
    if not shutil.which("weed") or not Path("/dev/fuse").exists():
        pytest.skip("needs SeaweedFS's weed and /dev/fuse")
    require_containment()
    Path("data").mkdir()
    (tmp_path / "server").mkdir()
    server = Seaweed(tmp_path / "server")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    filer = "127.0.0.1:{}.{}".format(*server._ports[6:])  # its HTTP port, and its gRPC port
    options = [f"-filer={filer}", f"-dir={tmp_path}/data", f"-cacheDir={tmp_path}"]
    daemon = subprocess.Popen(["weed", "mount", *options, f"-localSocket={tmp_path}/s"], **quiet)
    try:
        wait_for(lambda: pagecache.file_system_of(Path("data")).startswith("fuse"))
        result = run(generate=True)
        assert not result.select("cached_fraction") and "cache of its own" in result.unknown[0].message
        result = trainmark.io("llama3_8b", **checkpoint_settings(folder="data/saved"))
        assert not result.select("cached_fraction") and result.unknown[0].name == "cached_fraction"
        assert {each.name: each.verdict for each in result.rules}["mlperf_caches_cleared"] == "unknown"
    finally:
        daemon.kill()
        daemon.wait()
        subprocess.run(["umount", "-l", "data"], check=False)
        server.stop()


@pytest.mark.root
def test_files_that_the_user_neither_owns_nor_may_write_are_not_called_cached():
    """Root without its powers over other users' files is such a user, and can still run this Python."""
    given = {"format": "indexed_binary", "size": "64KiB"}
    generate(per_file=64, **given)
    for path in Path("data/train").iterdir():
        os.chown(path, NOBODY, NOBODY)
    powerless = ["setpriv", "--bounding-set=-fowner,-dac_override", sys.executable, "-m", "trainmark"]
    for cache in ("drop", "keep"):
        for path in Path("data/train").iterdir():
            pagecache.evict(path, sync=True)
        subprocess.run([*powerless, *words(per_file=16, cache=cache, **given), "-o", cache], check=True)
    assert value(trainmark.load("drop"), "cached_fraction") < 0.05
    kept = trainmark.load("keep")
    assert not kept.select("cached_fraction") and "owns the files" in kept.unknown[0].message


def observed(**gpu_series):
    series = {("sample_time", "seconds", ""): [1, 2, 3, 4], ("memory_used", "bytes", ""): [1] * 4}
    series |= {("cpu_" + part, "fraction", ""): [0.25] * 4 for part in ("user", "nice", "system", "idle")}
    series |= {(name, "", "gpu0"): values for name, values in gpu_series.items()}
    return list(hosts.observations({"a": Readings(0.0, has_gpus=True, series=series)}, "scaling"))


def test_gpu_counters_leave_out_the_time_in_which_the_gpu_is_idle():
    found = observed(gpu_utilization=[0, 0, 1, 0.8], gpu_clock=[2, 2, 18, 20], gpu_throttled=[0, 0, 1, 0])
    figures = {each.name: each.value for each in found if isinstance(each, Metric)}
    assert [figures[f"gpu_{name}"] for name in ("utilization", "clock", "throttled")] == [0.9, 19, 0.5]
    assert [each.name for each in found if isinstance(each, Unknown)] == ["gpu_power_capped"]


def test_a_gpu_that_no_sample_saw_at_work_is_not_called_unthrottled():
    found = observed(gpu_utilization=[0] * 4, gpu_throttled=[0] * 4)
    assert not any(each.name.startswith("gpu") for each in found if isinstance(each, Metric))
    assert "gpu_throttled" in [each.name for each in found if isinstance(each, Unknown)]


def test_hidden_network_and_disk_counters_are_unknown_and_not_zero(monkeypatch):
    def hidden(**_):
        raise PermissionError

    monkeypatch.setattr(psutil, "net_io_counters", hidden)
    monkeypatch.setattr(psutil, "disk_io_counters", hidden)
    found = list(hosts.observations({"a": Monitor([], ()).stop()}, "io"))
    assert {type(each) for each in found if each.name == "host_receive_bandwidth"} == {Unknown}
