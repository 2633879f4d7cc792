"""The user's command, as a child that has our terminal and descriptors, and gets each of our signals once."""

import contextlib
import os
import queue
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from trainmark.benchmarks.profile.attach.protocol import GRACE_S, VARIABLE
from trainmark.core.errors import UsageError

_SITE = str(Path(__file__).with_name("site"))
_PASSED_ON = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU),
)
_WITNESS_S = 0.15
_OPEN_MPI = ("orterun", "prterun", "prte")


class Process:
    """The child stays in our process group, so that Ctrl-C, Ctrl-Z and the terminal work as without us.

    A signal to the whole group therefore reaches it directly, and must not be passed on. The receiver cannot
    see whom a signal was aimed at, so an idle process in the group, the witness, shows that by dying of it.
    """

    def __init__(self, command: Sequence[str], invitation: str, stdout: int | None) -> None:
        self.signals: list[int] = []
        """Those that this process has received."""
        self._pending: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._doomed: list[psutil.Process] = []
        self._kill_at_s: float | None = None
        paths = os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")]))
        words, environment = _for_open_mpi(command, {**os.environ, "PYTHONPATH": paths, VARIABLE: invitation})
        with contextlib.ExitStack() as self._cleanup:
            self._witness = _start_witness()
            self._cleanup.callback(lambda: _stop_witness(self._witness))
            self._catch_signals()
            self.started_s = time.monotonic()
            try:
                self._child = subprocess.Popen(words, env=environment, stdout=stdout, close_fds=False)
            except OSError as error:
                hint = "; to set a variable, begin with env" if "=" in command[0] else ""
                raise UsageError(f"cannot run {command[0]}: {error.strerror}{hint}") from None
            thread = threading.Thread(target=self._pass_on, name="trainmark-signals", daemon=True)
            thread.start()
            self._cleanup.callback(thread.join)
            self._cleanup.callback(self._pending.put, 0)
            self._cleanup = self._cleanup.pop_all()

    def poll(self) -> int | None:
        if self._kill_at_s is not None and time.monotonic() > self._kill_at_s:
            self._kill_doomed()
        return self._child.poll()

    def terminate(self) -> None:
        """End the command, and kill whatever is left of it after a grace period."""
        with contextlib.suppress(psutil.Error):
            top = psutil.Process(self._child.pid)
            self._doomed = [top, *top.children(recursive=True)]
        self._kill_at_s = time.monotonic() + GRACE_S
        self._child.terminate()

    def close(self) -> int:
        """Wait for the command, however long it takes, and return its exit code."""
        with self._cleanup:
            while self._kill_at_s is not None and self.poll() is None:
                time.sleep(0.05)
            code = self._child.wait()
            self._kill_doomed()
        return code

    def _kill_doomed(self) -> None:
        for each in self._doomed:
            with contextlib.suppress(psutil.Error):
                each.kill()
        self._doomed, self._kill_at_s = [], None

    def _catch_signals(self) -> None:
        """One that is ignored, as under nohup, stays so, and the child inherits that."""
        if threading.current_thread() is threading.main_thread():
            for number in _PASSED_ON:
                if (before := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    signal.signal(number, self._receive)
                    self._cleanup.callback(signal.signal, number, before)

    def _receive(self, number: int, _frame: object) -> None:
        self.signals.append(number)
        self._pending.put(number)

    def _pass_on(self) -> None:
        while number := self._pending.get():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._witness.wait(_WITNESS_S)
            if self._witness.returncode != -number:
                self._child.send_signal(number)
            if self._witness.returncode is not None:
                _stop_witness(self._witness)
                with contextlib.suppress(OSError):
                    self._witness = _start_witness()


def _start_witness() -> subprocess.Popen[bytes]:
    """It ends when its input closes, and so cannot outlive us."""
    quiet = subprocess.DEVNULL
    words = ["/bin/sh", "-c", "ulimit -c 0; exec /bin/cat"]
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)


def _stop_witness(witness: subprocess.Popen[bytes]) -> None:
    with witness:
        witness.kill()


def _for_open_mpi(command: Sequence[str], environment: dict[str, str]) -> tuple[list[str], Mapping[str, str]]:
    """Unlike the other launchers, Open MPI's gives other hosts only the variables that it is asked to."""
    program = Path(shutil.which(command[0]) or command[0]).resolve()
    is_five = program.name == "mpirun" and program.with_name("ompi_info").exists()
    if not (program.name in _OPEN_MPI or is_five):
        return list(command), environment
    if listed := environment.get(name := "OMPI_MCA_mca_base_env_list"):  # it refuses -x beside this list
        return list(command), environment | {name: f"{listed};PYTHONPATH;{VARIABLE}"}
    if "mca_base_env_list" in command:
        return list(command), environment
    return [command[0], "-x", "PYTHONPATH", "-x", VARIABLE, *command[1:]], environment
