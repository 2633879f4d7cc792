"""`trainmark io` as a command: what it prints, its exit codes, and signals."""

import contextlib
import json
import signal
from pathlib import Path

import jsonschema
import psutil
import pytest
from support import ROOT, signal_all, wait_for
from workloads import generate, train_files, value, words

import trainmark

pytestmark = pytest.mark.ranks

LONG = {"files": 16, "epochs": 100, "compute": 0.25, "ranks": 2}


def in_second_epoch(start, **given):
    generate(**LONG)
    command = start("-m", "trainmark", *words(**LONG | given), "-o", "out")
    wait_for(lambda: Path("out/result.json").exists() and trainmark.load("out").select("steps", epoch=1))
    return command


def ranks_of(command):
    (server,) = psutil.Process(command.process.pid).children()
    return sorted(server.children(), key=lambda process: (process.create_time(), process.pid))


def test_a_run_prints_its_epochs_and_saves_a_valid_result(cli):
    given = {
        "epochs": 20,
        "files": 2,
        "output__folder": "out[b]",
        "storage__storage_options__secret_access_key": "hunter2hunter2",
    }
    command = cli(*words(generate=True, **given), "--json")
    assert command.code == 0 and "hunter2" not in command.out + command.err
    saved = json.loads(Path("out[b]/result.json").read_text())
    assert json.loads(command.out) == saved and saved["system"]["device"] == "emulated"
    jsonschema.validate(saved, json.loads((ROOT / "docs" / "result.schema.json").read_text()))
    for text in ("Generated 2 files", "Epoch 20", "All", "Client CPU per GiB", "Saved out[b]/result.json"):
        assert text in command.err
    assert "Epoch 10" not in command.err
    assert cli(*words(**given)).code == 2


def test_exit_codes(cli):
    generate()
    missed = words(compute="1ms", reader__preprocess_time="20ms")
    assert (cli(*missed).code, cli(*missed, "--exit-zero").code) == (1, 0)
    refused = cli(*words(), "reader.batchsize=8")
    assert (refused.code, refused.err) == (
        2,
        "Error: unknown setting 'reader.batchsize'; did you mean reader.batch_size?\n",
    )
    train_files()[5].write_bytes(b"")
    failed = cli(*words(), "--exit-zero")
    assert failed.code == 3 and "img_5_of_8.npz" in failed.err and "Traceback" not in failed.err


def test_help_and_list_name_the_keys_and_presets(cli):
    assert "reader.cache=auto" in (text := cli("io", "--help").out) and "train.computation_time=0" in text
    assert all(name in cli("list").out for name in ("unet3d_h100", "native_dali"))


def test_a_rank_that_is_killed_is_named_and_the_first_epoch_is_kept(start):
    command = in_second_epoch(start, loader="pytorch")
    ranks_of(command)[1].kill()
    assert command.finish().code == 3 and "rank 1 failed" in command.err
    result = trainmark.load("out")
    assert (result.status, value(result, "samples")) == ("failed", 16) and result.verdict != "pass"


def test_a_rank_that_is_stopped_is_named(start):
    command = in_second_epoch(start, timeout=8)
    ranks_of(command)[0].suspend()
    assert command.finish().code == 3 and "rank 0 failed while" in command.err and "epoch" in command.err


def test_a_worker_that_is_killed_fails_its_rank(start):
    command = in_second_epoch(start, loader="dali", ranks=1, compute=0.1, timeout=30)
    (rank,) = ranks_of(command)

    def kill_workers():
        """Each epoch has its own workers, and one that has already delivered its batches is not missed."""
        with contextlib.suppress(psutil.NoSuchProcess):
            signal_all(rank.children())
        return command.process.poll() is not None

    wait_for(kill_workers)
    assert command.finish().code == 3 and "rank 0 failed" in command.err
    assert "no progress" not in command.err


@pytest.mark.parametrize(("number", "loader"), [(signal.SIGTERM, "native"), (signal.SIGKILL, "pytorch")])
def test_a_signal_keeps_what_finished_and_leaves_no_worker(start, number, loader):
    command = in_second_epoch(start, loader=loader, ranks=1, compute=0.15, threads=2)
    command.process.send_signal(number)
    assert command.finish().code in (143, -9) and "Traceback" not in command.err
    result = trainmark.load("out")
    assert value(result, "samples") == 16
    assert result.status == ("interrupted" if number == signal.SIGTERM else "running")


@pytest.mark.alone
def test_an_interrupt_leaves_no_semaphore_of_spawned_workers(start):
    before = set(Path("/dev/shm").glob("sem.trainmark-*"))
    command = in_second_epoch(
        start, loader="pytorch", ranks=1, compute=0.1, reader__multiprocessing_context="spawn"
    )
    semaphores = set(Path("/dev/shm").glob("sem.trainmark-*")) - before
    command.process.send_signal(signal.SIGINT)
    assert command.finish().code == 130
    assert semaphores and not any(path.exists() for path in semaphores)
