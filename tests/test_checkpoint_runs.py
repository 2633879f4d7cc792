"""How checkpoints are timed, synced, evicted and protected."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import program, wait_for
from workloads import (
    checkpoint,
    checkpoint_settings,
    checkpoint_words,
    files_in,
    rank_peak_bytes,
    raw,
    run,
    value,
)

import trainmark
from trainmark import UsageError
from trainmark.benchmarks.storage import saving
from trainmark.benchmarks.storage.driver import Driver
from trainmark.cluster.base import Cluster
from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.task import Placement
from trainmark.workload.reading import read_workload

pytestmark = pytest.mark.ranks

GIB = 1 << 30
PACED = {"storage__storage_type": "paced", "reads": 0}


def traced(**given):
    """The syncs and renames of one checkpoint, with each fsync made to take 0.2 s."""
    options = ["-fy", "-o", "trace", "-e", "trace=/sync$|^rename", "-e", "inject=fsync:delay_enter=200000"]
    words = checkpoint_words(reads=0, writes=1, output__folder="out", **given)
    subprocess.run([program("strace"), *options, sys.executable, "-m", "trainmark", *words], check=True)
    return [line for line in Path("trace").read_text().splitlines() if "saved" in line]


def test_fsync_covers_every_file_and_the_folder_within_the_time():
    calls = [re.search(r"(fsync|rename).*saved/?([^>\"]*)", line).groups() for line in traced()]
    stems = ("model_0_model_states.pt", "zero_pp_rank_0_mp_rank_0_optim_states.pt")
    folder = "global_epoch1_step1"
    drafted = [
        (("fsync", f"{folder}/.{stem}.trainmark-part"), ("rename", f"{folder}/{stem}")) for stem in stems
    ]
    assert calls[1:] == [*drafted[0], *drafted[1], ("fsync", folder), ("fsync", "")]
    assert trainmark.load("out").metric("checkpoint_time", phase="save").value >= 4 * 0.2


def test_without_fsync_nothing_is_synced_and_the_result_says_so():
    assert not any("sync(" in line for line in traced(checkpoint__fsync=False))
    assert any("page cache" in warning for warning in trainmark.load("out").warnings)


def test_files_are_evicted_before_they_are_read():
    result = checkpoint(blob="16MiB", checkpoint__fsync=False)
    assert result.metric("cached_fraction", phase="load").value < 0.02


@pytest.mark.root
def test_a_share_that_stays_cached_is_reported(mount):
    mount("tmpfs")
    result = checkpoint(blob="4MiB", folder="data")
    assert result.metric("cached_fraction", phase="load").value > 0.99
    assert any("came from memory" in warning for warning in result.warnings)


def test_too_few_checkpoints_to_read_are_refused():
    checkpoint(reads=0)
    with pytest.raises(UsageError, match="5 checkpoints to read, and saved has 2 whole"):
        checkpoint(writes=0, reads=5)
    with pytest.raises(UsageError, match="where this model's tensors take"):
        checkpoint(writes=0, model__num_layers=3)
    path = Path("saved/global_epoch1_step2/model_0_model_states.pt")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UsageError, match=r"has 1 whole: .*model_0_model_states.pt is cut short"):
        checkpoint(writes=0)
    path.unlink()
    with pytest.raises(UsageError, match=r"lacks model_0_model_states\.pt"):
        checkpoint(writes=0)


@pytest.mark.idle
@pytest.mark.usefixtures("plug_ins")
def test_the_rate_is_total_bytes_over_total_time(monkeypatch):
    monkeypatch.setenv("PACE", json.dumps({"step1/model": 1, "step2/model": 3}))
    result = checkpoint(blob="256MiB", **PACED)
    times_s = [line["values"][0] for line in raw(result, "checkpoint_time")]
    assert times_s == pytest.approx([1, 3], abs=0.4)
    assert result.metric("checkpoint_bandwidth", phase="save").value == pytest.approx(GIB / 2 / sum(times_s))


@pytest.mark.alone
@pytest.mark.usefixtures("plug_ins")
def test_the_time_is_the_slowest_ranks_and_its_peers_are_not_taken_for_hung(monkeypatch):
    monkeypatch.setenv("PACE", json.dumps({"model_states-1": 4}))
    result = checkpoint(blob="32MiB", ranks=2, writes=1, timeout=3, **PACED)
    assert raw(result, "checkpoint_time")[0]["values"][0] < 2 < 4 <= result.metric("checkpoint_time").value
    assert not result.findings


@pytest.mark.alone
@pytest.mark.usefixtures("plug_ins")
def test_a_store_that_is_faster_than_the_making_of_bytes_is_not_taken_for_the_limit():
    result = checkpoint(blob="1GiB", writes=1, **PACED)
    assert [finding.kind for finding in result.findings] == ["checkpoint_client_cpu"]


@pytest.mark.alone
@pytest.mark.usefixtures("plug_ins")
@pytest.mark.parametrize("mechanism", ["files", "dcp_async"])
def test_checkpoints_lie_outside_the_steps_and_an_asynchronous_one_does_not_block(monkeypatch, mechanism):
    monkeypatch.setenv("PACE", json.dumps({"model_states": 0.6, "distcp": 0.6}))
    given = {
        "workflow__checkpoint": True,
        "checkpoint__steps_between_checkpoints": 8,
        "checkpoint__mechanism": mechanism,
    }
    result = run(
        format="synthetic", loader="synthetic", files=16, compute=0.1, storage__storage_type="paced", **given
    )
    assert value(result, "elapsed_time") == pytest.approx(1.6, abs=0.4)
    total_s, blocked_s = (
        result.metric(name).value for name in ("checkpoint_time", "checkpoint_blocked_time")
    )
    assert result.metric("checkpoints").value == 2 and total_s >= 0.6
    assert blocked_s < 0.3 if mechanism == "dcp_async" else blocked_s >= 0.6


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_checkpoint_is_never_read_also_where_a_whole_one_lay(start, number):
    given = {"blob": "1GiB", "writes": 1, "reads": 0, "checkpoint__fsync": False}
    checkpoint(**given | {"blob": 4096})
    command = start("-m", "trainmark", *checkpoint_words(**given))
    wait_for(lambda: list(Path("saved").rglob("*-part")) and not list(Path("saved").rglob("*.pt")))
    command.process.send_signal(number)
    assert command.finish().code in (143, -9)
    wait_for(lambda: not command.family())
    assert number == signal.SIGKILL or not list(Path("saved").rglob("*-part"))
    with pytest.raises(UsageError, match="global_epoch1_step1 was interrupted"):
        checkpoint(blob="1GiB", writes=0, reads=1)
    checkpoint(blob=4096, writes=1, reads=1, framework="tensorflow")
    assert all(".trainmark" not in name for name in files_in("saved"))


@pytest.mark.root
def test_checkpoints_that_cannot_fit_are_refused_and_a_disk_that_fills_leaves_no_whole_one(mount):
    mount("tmpfs", "size=8m")
    with pytest.raises(UsageError, match="will need 10 MiB and data has 8 MiB free"):
        checkpoint(blob="5MiB", folder="data")
    (error,) = checkpoint("failed", blob="4MiB", folder="data").errors
    assert "global_epoch1_step2/model_states-0.pt: No space left" in error.message
    assert set(files_in()) == {
        "global_epoch1_step1/model_states-0.pt",
        "global_epoch1_step2/.trainmark-unfinished",
    }


def test_only_our_own_checkpoints_are_replaced():
    checkpoint(blob=4096)
    Path("saved/global_epoch1_step1/notes.txt").write_text("mine")
    assert "This replaces 2 earlier checkpoints in saved." in checkpoint(blob=4096).warnings
    (theirs := Path("saved/global_epoch1_step2/model_states-0.pt")).write_bytes(b"precious" * 100)
    with pytest.raises(UsageError, match="1 checkpoint that trainmark did not write"):
        checkpoint(blob=4096)
    assert theirs.read_bytes() == b"precious" * 100 and Path("saved/global_epoch1_step1/notes.txt").exists()
    with pytest.raises(UsageError, match="is not a folder that can be written"):
        checkpoint(folder=theirs / "below")


def test_no_whole_is_made_of_two_runs_halves():
    checkpoint(blob=4096, ranks=2)
    checkpoint(blob=4096)
    with pytest.raises(UsageError, match=r"lacks model_states-1\.pt"):
        checkpoint(blob=4096, ranks=2, writes=0)


def test_a_model_that_dcp_cannot_hold_is_refused():
    with pytest.raises(UsageError, match=r"checkpointing needs .* use checkpoint.mechanism=files"):
        checkpoint(blob="512TiB", mechanism="dcp")


def test_the_rank_shift_reads_the_next_hosts_files():
    def on_two_hosts(member, job):
        member.placement, opened = Placement(largest_host=1), []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
        saving.write_and_read(member, job)
        return {Path(each).name for each in opened if each.endswith(".pt")}

    request = read_workload(
        "llama_7b", checkpoint_settings(blob=64, ranks=2, checkpoint__recovery_rank_shift=True)
    )
    job = Driver(request, Cluster(), print).checkpoints.job
    read = JobExecutor(False, 60).run(on_two_hosts, job, ranks=2)
    assert read == [{"model_states-1.pt"}, {"model_states-0.pt"}]


def test_four_gibibytes_go_through_little_memory(start):
    given = {"writes": 1, "reads": 1, "checkpoint__fsync": False}
    peak = rank_peak_bytes(
        start("-m", "trainmark", *checkpoint_words(blob=4 * GIB + 5, **given), "-o", "out")
    )
    path = Path("saved/global_epoch1_step1/model_states-0.pt")
    try:
        assert 0 < peak < 256 << 20
        assert (
            trainmark.load("out").metric("checkpoint_file_bytes", phase="load").value == path.stat().st_size
        )
        assert torch.load(path, weights_only=True, mmap=True)["0"].numel() == 4 * GIB + 5
    finally:
        path.unlink()
