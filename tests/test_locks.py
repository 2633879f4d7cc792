"""No run changes what another is using, and no run that has died keeps others out."""

import pickle
import platform
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from saved_runs import STORED
from support import signal_all, wait_for
from workloads import attempt, checkpoint, checkpoint_words, generate, run, train_files, words

import trainmark
from trainmark import RunError, UsageError
from trainmark.benchmarks.common.checkpoints import read_filler
from trainmark.core import locks
from trainmark.core.folder import RunFolder
from trainmark.core.locks import InFolder, Lock, LockedError
from trainmark.core.result import Samples
from trainmark.report.saving import save_report

HOLDER = """
import pathlib, platform, sys, time
from trainmark.core import locks
locks.RENEW_S, platform.node = 0.1, lambda: sys.argv[1]
(lock := locks.Lock(locks.InFolder(pathlib.Path()), "data")).hold("replace")
print("held", flush=True)
while True:
    time.sleep(0.1)
    lock.check()
"""


def lock(subject="data"):
    return Lock(InFolder(Path()), subject)


def entries(folder="."):
    return list(Path(folder).glob(".trainmark-lock*"))


@pytest.fixture
def holder(start):
    def holder(host):
        command = start("-c", HOLDER, host)
        wait_for(lambda: "held" in command.output()[0])
        return command

    return holder


def test_readers_share_with_one_who_adds_and_subjects_are_apart():
    held = [lock(), lock(), lock(), lock("result")]
    for each, use in zip(held, ("read", "read", "add", "replace"), strict=True):
        each.hold(use)
    with pytest.raises(LockedError, match="another run is generating"):
        held[0].hold("add")
    held[2].release()
    with pytest.raises(LockedError, match="another run is reading"):
        held[0].hold("replace")
    held[1].release()
    held[0].hold("replace")
    for each in held:
        each.release()
    assert not entries()


def test_of_runs_that_come_at_once_exactly_one_wins():
    rivals, barrier = [lock() for _ in range(3)], threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        tries = [pool.submit(lambda each: (barrier.wait(), each.hold("replace")), each) for each in rivals]
    assert sorted(type(each.exception()).__name__ for each in tries) == [*["LockedError"] * 2, "NoneType"]
    for each in rivals:
        each.release()


@pytest.mark.parametrize("host", [platform.node(), "elsewhere"], ids=["here", "elsewhere"])
def test_a_lock_holds_while_its_run_lives_and_no_longer(holder, monkeypatch, host):
    command = holder(host)
    with pytest.raises(LockedError, match=f"process {command.process.pid} on"):
        lock().hold("read")
    command.process.kill()
    command.finish()
    monkeypatch.setattr(locks, "EXPIRY_S", 0.5 if host == "elsewhere" else 3600)
    (ours := lock()).hold("replace")
    ours.release()
    assert not entries()


def test_a_copy_of_a_living_runs_lock_expires_and_the_original_holds(holder, monkeypatch):
    command = holder(platform.node())
    Path("copy").mkdir()
    shutil.copy(*entries(), "copy")
    monkeypatch.setattr(locks, "EXPIRY_S", 0.5)
    (ours := Lock(InFolder(Path("copy")), "data")).hold("replace")
    ours.release()
    assert not entries("copy")
    with pytest.raises(LockedError):
        lock().hold("read")
    command.process.kill()
    command.finish()


def test_a_suspended_run_whose_lock_was_taken_over_finds_out(holder, monkeypatch):
    command = holder("elsewhere")
    command.process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(locks, "EXPIRY_S", 0.5)
    (ours := lock()).hold("replace")
    command.process.send_signal(signal.SIGCONT)
    assert "this run's lock is gone" in command.finish().err
    ours.release()


def test_an_output_folder_is_one_runs_also_across_a_restart():
    first, line = RunFolder(Path("r"), "run", overwrite=False), Samples(name="a", unit="count", values=[1])
    first.save(STORED)
    first.add(line, [])
    pickled = pickle.dumps(first)
    first.add(line, [])
    with pytest.raises(UsageError, match="another run is writing"):
        RunFolder(Path("r"), "run", overwrite=True)
    first.close()
    (resumed := pickle.loads(pickled)).rewind()
    assert Path("r/samples.jsonl").read_text().count("\n") == 1
    with pytest.raises(UsageError, match="another run is writing"):
        RunFolder(Path("r"), "run", overwrite=True)
    resumed.close()

    earlier, other = trainmark.load("r"), RunFolder(Path("r"), "run", overwrite=True)
    other.save(STORED.model_copy(update={"started": STORED.started.replace(year=2000)}))
    other.close()
    with pytest.raises(RunError, match="no longer this run's"):
        (late := pickle.loads(pickled)).rewind()
    late.close()
    assert save_report(earlier, (complaints := []).append) is None and "no longer" in complaints[0]


@pytest.mark.ranks
def test_a_data_set_that_is_being_read_is_neither_replaced_nor_removed(start):
    generate()
    reader = start("-m", "trainmark", *words(epochs=100_000, compute=0.1))
    wait_for(lambda: entries("data"))
    with pytest.raises(UsageError, match="another run is reading"):
        attempt(generate=True, per_file=2)
    assert any("removed nothing" in each for each in run(generate=True, dataset__keep_files=False).warnings)
    assert len(train_files()) == 8
    reader.process.kill()
    reader.finish()
    run(dataset__keep_files=False)
    assert not train_files() and not entries("data")


@pytest.mark.ranks
def test_checkpoints_are_one_runs_and_a_load_checks_its_bytes(start):
    given = {"blob": "1MiB", "writes": 1, "reads": 1}
    first = start("-m", "trainmark", *checkpoint_words(**given, checkpoint__time_between_checkpoints=3))
    path = Path("saved/global_epoch1_step1/model_states-0.pt")
    wait_for(path.exists)
    signal_all(family := first.family(), signal.SIGSTOP)
    for second in ({}, {"writes": 0}):
        with pytest.raises(UsageError, match="another run is writing"):
            checkpoint(**given | second)
    path.write_bytes(path.read_bytes()[:1000])
    signal_all(family, signal.SIGCONT)
    assert first.finish().code == 3 and "it has 1,000 bytes, where this model's tensors take" in first.err


@pytest.mark.root
def test_data_that_cannot_be_written_is_read_without_a_lock(mount):
    mount("tmpfs")
    generate()
    subprocess.run(["mount", "-o", "remount,ro", "data"], check=True)
    assert run().metric("samples", epoch=1).value == 8
    with pytest.raises(UsageError, match="Read-only file system"):
        attempt(generate=True)


def test_a_rehearsal_checks_the_bytes_of_its_padding():
    Path("filler").write_bytes(bytes(1000))
    with pytest.raises(RunError, match="has 1,000 bytes, and 4,096 were saved"):
        read_filler(Path("filler"), 4096, lambda: None)
