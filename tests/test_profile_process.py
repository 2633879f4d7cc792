"""The command's input, output, signals and exit code are what they would be without `trainmark profile`."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from profiles import profiled
from support import wait_for

import trainmark

PROFILE = [sys.executable, "-m", "trainmark", "profile", "-o", "run", "--no-report"]
COUNTS_SIGNALS = """
import pathlib, signal, sys, time
got = []
signal.signal(int(sys.argv[1]), lambda *_: got.append(1))
pathlib.Path("ready").touch()
while not got:
    time.sleep(0.01)
time.sleep(1)
sys.exit(10 + len(got))
"""


def test_the_streams_the_words_and_the_exit_code_are_the_jobs():
    script = 'cat; printf "[%s]" "$@"; echo complaint >&2; echo extra >&$FD; exit 7'
    with Path("extra").open("w") as extra:
        done = subprocess.run(
            [
                *PROFILE,
                "--",
                "bash",
                "-c",
                script,
                "sh",
                "--json",
                "a b",
                "--",
                "--hf_token",
                "hf_0123456789",
            ],
            input=b"\xffinput",
            capture_output=True,
            pass_fds=[extra.fileno()],
            env=os.environ | {"FD": str(extra.fileno())},
        )
    assert (done.returncode, done.stdout) == (7, b"\xffinput[--json][a b][--][--hf_token][hf_0123456789]")
    assert done.stderr.startswith(b"complaint\n") and Path("extra").read_text() == "extra\n"
    result = trainmark.load("run")
    assert (result.status, result.metric("exit_code").value) == ("failed", 7)
    assert "Nothing was measured" in result.unknown[0].message and not result.select("time_spent")
    assert "hf_0123456789" not in Path("run/result.json").read_text()


def test_a_job_that_dies_of_a_signal_ends_the_command_likewise(cli):
    assert "signal 9" in profiled(cli, "sh", "-c", "kill -9 $$", code=-9).result.errors[0].message


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_job_exactly_once(number, send):
    words = [*PROFILE, sys.executable, "-c", COUNTS_SIGNALS, str(number.value)]
    with subprocess.Popen(words, start_new_session=True, stderr=subprocess.DEVNULL) as command:
        wait_for(Path("ready").exists)
        send(command.pid, number)
    assert command.returncode == 11
    assert trainmark.load("run").status == ("failed" if number == signal.SIGUSR1 else "interrupted")


def test_an_ignored_signal_stays_ignored():
    shell = f"trap '' HUP; exec {shlex.join(PROFILE)} -- sh -c 'kill -HUP $$ $PPID; echo alive'"
    assert subprocess.run(["sh", "-c", shell], capture_output=True, check=True).stdout == b"alive\n"


@pytest.mark.parametrize("own", ["print('mine'); VALUE = 1", "raise ValueError('mine')"])
def test_the_users_own_sitecustomize_runs_as_it_would(cli, start, tmp_path, own):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(f"import sys\nif sys.argv == ['-c']: {own}")
    show = "import sys; print(sys.path, getattr(sys.modules.get('sitecustomize'), 'VALUE', 0))"
    plain = start("-c", show, env={"PYTHONPATH": str(site)}).finish()
    done = profiled(cli, sys.executable, "-c", show, env={"PYTHONPATH": str(site)})
    assert done.out == plain.out and done.err.startswith(plain.err) and "mine" in plain.out + plain.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "give either a command"),
        (["--", "no-such-program"], "cannot run no-such-program"),
        (["--", "A=1", "true"], "begin with env"),
        (["--timeout", "soon", "--", "touch", "ran"], "timeout"),
        (["steps=3", "--", "touch", "ran"], "steps"),
        (["-o", "file/run", "--", "touch", "ran"], "cannot write to file/run"),
        (["--from", "nowhere", "--", "touch", "ran"], "cannot read nowhere"),
        (
            ["--from", Path(__file__).parent / "data/reports/io", "--", "touch", "ran"],
            "timed no large message",
        ),
    ],
)
def test_bad_input_is_refused_before_the_job_starts(cli_here, words, cause):
    Path("file").touch()
    done = cli_here("profile", *words)
    assert done.code == 2 and cause in done.err and [each.name for each in Path().iterdir()] == ["file"]


def test_a_folder_that_is_lost_meanwhile_does_not_change_the_exit_code(cli):
    done = cli("profile", "-o", "run", "--", "sh", "-c", "touch run; exit 5")
    assert done.code == 5 and "run" in done.err


def test_a_connection_without_the_key_is_dropped(start):
    script = 'echo "$TRAINMARK_PROFILE" > a; mv a invitation; while [ ! -e go ]; do sleep 0.05; done'
    command = start(*PROFILE, "--", "sh", "-c", script, python=False)
    wait_for(Path("invitation").exists)
    report = {"identity": {"rank": 0, "size": 1}, "has_joined": True}
    with socket.create_connection(
        ("127.0.0.1", json.loads(Path("invitation").read_text())["port"])
    ) as stranger:
        stranger.sendall(b"0" * 32 + b"\n" + json.dumps(report).encode() + b"\n")
        while stranger.recv(100):
            time.sleep(0.01)
    Path("go").touch()
    assert command.finish().code == 0 and not trainmark.load("run").select("time_spent")
