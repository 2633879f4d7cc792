"""The supervisor waits for no file for ever: not at a FIFO, and not on a file system that has stalled."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from saved_runs import save
from servers import Seaweed
from support import program, require_containment, wait_for
from workloads import attempt, checkpoint_words, words

import trainmark
from trainmark import UsageError
from trainmark.core import stalls
from trainmark.core.stalls import Deadline, StalledError

IMPATIENT = "from trainmark.core import stalls; stalls.DEFAULT_S = stalls.SHORTEST_S = 1"
MAIN = "from trainmark.__main__ import main; main()"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "SHORTEST_S", 0.5)


def test_work_that_hangs_fails_once_and_holds_back_later_work_until_it_returns(impatient):
    deadline, gate, done = Deadline("the disk", 0.5), threading.Event(), []

    def hang():
        gate.wait()
        stalls.tick()
        done.append("late")

    for work in (hang, lambda: done.append("overtaking")):
        with pytest.raises(StalledError, match="the disk has not answered for 500 ms"):
            deadline.run(work)
    gate.set()

    def works_again():
        with contextlib.suppress(StalledError):
            return deadline.run(lambda: True)

    assert wait_for(works_again) and not done


def test_work_that_makes_progress_may_take_longer_than_the_deadline(impatient):
    naps = stalls.in_threads(time.sleep, [0.05] * 100, 2)
    assert len(Deadline("it", 2).run(list, naps)) == 100


@pytest.mark.parametrize(
    "line", ["validate --config fifo", "io ./fifo", "report fifo", "report r --format csv -o fifo"]
)
def test_a_pipe_that_nobody_opens_is_given_up_and_the_process_exits(start, line):
    os.mkfifo("fifo")
    done = start("-c", f"{IMPATIENT}; {MAIN}", *line.replace(" r ", f" {save('r')} ").split()).finish()
    assert done.code == 2 and "fifo: it has not answered" in done.err


def test_a_pipe_with_a_writer_is_read():
    os.mkfifo("fifo")
    text = Path(save("r"), "result.json").read_text()
    threading.Thread(target=Path("fifo").write_text, args=(text,), daemon=True).start()
    assert trainmark.load("fifo").metrics == trainmark.load("r").metrics


@pytest.mark.parametrize("name", ["result.json", "samples.jsonl"])
def test_a_fifo_in_a_runs_folder_is_refused_at_once(cli_here, name):
    Path(save("r"), name).unlink()
    os.mkfifo(Path("r", name))
    done = cli_here("report", "r", "--format", "trace")
    assert done.code == 2 and f"{name}: it is not a regular file" in done.err


@pytest.mark.ranks
def test_a_fifo_in_a_manifests_place_is_refused():
    Path("data").mkdir()
    os.mkfifo("data/trainmark-manifest.json")
    with pytest.raises(UsageError, match="is damaged"):
        attempt()


@pytest.fixture
def mounted(tmp_path):
    """Mounts SeaweedFS on `far`, and gives the mount's process. SIGSTOP stalls the file system."""
    require_containment()
    for name in ("weed", "far"):
        Path(name).mkdir()
    with contextlib.ExitStack() as stack:
        stack.callback((server := Seaweed(tmp_path / "weed")).stop)
        options = [f"-filer={server.filer}", f"-dir={tmp_path}/far", f"-cacheDir={tmp_path}/weed"]
        options.append("-localSocket=mount.sock")
        with Path("weed/mount.log").open("w") as log:
            mount = subprocess.Popen([program("weed"), "mount", *options], cwd="weed", stderr=log)
        stack.callback(subprocess.run, ["umount", "--lazy", tmp_path / "far"])
        stack.callback(mount.wait)
        stack.callback(mount.kill)
        wait_for(lambda: mount.poll() is not None or Path("far").is_mount())
        assert mount.poll() is None, Path("weed/mount.log").read_text()
        Path("far/ready").write_bytes(bytes(1 << 20))  # the first write may wait for a volume
        yield mount


@pytest.mark.root
def test_every_command_gives_up_on_a_file_system_that_has_stalled(start, mounted):
    save("r")
    mounted.send_signal(signal.SIGSTOP)
    lines = [
        [*words(generate=True), "--timeout=2", "-o", "far/out"],
        [*words(generate=True, folder="far/data"), "--timeout=2"],
        [*checkpoint_words(blob=64, folder="far/saved"), "--timeout=2"],
        ["io", "far/workload.yaml"],
        ["validate", "--config", "far/settings.yaml"],
        ["compare", "r", "far/run"],
        ["report", "r", "-o", "far/page.html"],
    ]
    for command in [start("-c", f"{IMPATIENT}; {MAIN}", *line) for line in lines]:
        assert command.finish().code in (2, 3) and "has not answered" in command.err
        assert "far/" in command.err and "Traceback" not in command.err


@pytest.mark.root
def test_a_run_ends_when_its_folders_stall_under_it(start, mounted):
    endless = {"generate": True, "epochs": 100_000, "compute": 0.1}
    saves = {"blob": 64, "writes": 100_000, "checkpoint__time_between_checkpoints": 0.5}
    runs = {
        "far/out": words(**endless),
        "reading": words(**endless, folder="far/data"),
        "saving": checkpoint_words(**saves, folder="far/saved"),
    }
    commands = [start("-m", "trainmark", *line, "--timeout=10", "-o", out) for out, line in runs.items()]
    files = [Path(out, "samples.jsonl") for out in runs]

    def are_under_way():
        assert not [each.output() for each in commands if each.process.poll() is not None]
        return all(path.exists() and path.stat().st_size for path in files)

    wait_for(are_under_way)
    mounted.send_signal(signal.SIGSTOP)
    # The kernel lets no process exit while it has a file open on FUSE, so this waits for the verdict alone.
    for command in commands:
        wait_for(lambda: "FAILED" in command.output()[0])  # noqa: B023
    assert "has not answered" in commands[0].output()[1]
    assert trainmark.load("reading").status == trainmark.load("saving").status == "failed"
    mounted.kill()
    assert [command.finish().code for command in commands] == [3] * 3
