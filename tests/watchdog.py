"""Bound the memory of a pytest run, and end the processes that it leaves, even if pytest is killed.

The memory of a run is the proportional set size (PSS) of its processes, plus the growth of the machine's
shared memory, which holds the files in tmpfs. No process owns such a file, so other programs' count too.
A cgroup would need root, and RLIMIT_AS bounds only one process, and only its address space.
"""

import argparse
import contextlib
import os
import select
import shutil
import sys
import time

import psutil

GB = 10**9
INTERVAL_S = 0.25


class Run:
    """The processes of one run: pytest, its descendants, and orphans with its TEST_RUN variable."""

    def __init__(self, pytest_pid, scratch):
        self.pytest, self._scratch = psutil.Process(pytest_pid), scratch
        self._members = {pytest_pid: self.pytest}
        self._seen = {pytest_pid, os.getpid()}

    def processes(self):
        """Return those that exist now. Each pid is looked at only once, which keeps this cheap."""
        pids = set(psutil.pids())
        self._members = {pid: process for pid, process in self._members.items() if pid in pids}
        for pid in pids - self._seen:
            with contextlib.suppress(psutil.Error):
                if self._belongs(process := psutil.Process(pid)):
                    self._members[pid] = process
        self._seen = pids
        return list(self._members.values())

    def _belongs(self, process):
        if any(self._members.get(parent.pid) == parent for parent in process.parents()):
            return True
        return process.environ().get("TEST_RUN") == self._scratch

    def kill(self):
        """Kill all but pytest, and also what they start meanwhile. psutil never signals a reused pid."""
        killed = {self.pytest}
        while left := set(self.processes()) - killed:
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            killed |= left


def resident_bytes(process):
    with contextlib.suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def proportional_bytes(process):
    """Return the PSS, which takes milliseconds to read, or the RSS where the PSS is not to be had."""
    with contextlib.suppress(psutil.Error, AttributeError):
        return process.memory_full_info().pss
    return resident_bytes(process)


def shared_bytes():
    return getattr(psutil.virtual_memory(), "shared", 0)


def describe(sizes, in_files, tests):
    lines = [f"  running: {test}" for test in sorted(tests)] or ["  running: no test"]
    lines.append(f"  {in_files / GB:5.2f} GB  files in memory")
    for process in sorted(sizes, key=sizes.get, reverse=True)[:8]:
        with contextlib.suppress(psutil.Error):
            lines.append(f"  {sizes[process] / GB:5.2f} GB  {' '.join(process.cmdline())[:130]}")
    return "\n".join(lines)


class Messages:
    """The lines that isolation.py sends."""

    def __init__(self):
        self.tests, self.stopped, self._rest = set(), False, b""

    def read(self):
        while not self.stopped and select.select([sys.stdin], [], [], 0)[0]:
            data = os.read(sys.stdin.fileno(), 1 << 16)
            *lines, self._rest = (self._rest + data).split(b"\n")
            for line in lines:
                verb, _, test = line.decode().partition(" ")
                if verb == "start":
                    self.tests.add(test)
                else:
                    self.tests.discard(test)
            self.stopped = not data or b"stop" in lines


def say(text):
    with contextlib.suppress(OSError):  # the terminal may be gone
        print(f"\n{text}", file=sys.stderr, flush=True)


def watch(run, limit_gb, measure):
    """Return when pytest has ended, or is about to."""
    messages, shared_at_start = Messages(), shared_bytes()
    peak, at_peak = 0, ""
    # A fork of pytest may keep the pipe open, so its closing is not proof enough.
    while not messages.stopped and os.getppid() == run.pytest.pid:
        time.sleep(INTERVAL_S)
        messages.read()
        processes, in_files = run.processes(), max(0, shared_bytes() - shared_at_start)
        # The RSS is cheap to read and never below the PSS, so it mostly settles the matter.
        if in_files + sum(map(resident_bytes, processes)) <= (peak if measure else limit_gb * GB):
            continue
        sizes = {process: proportional_bytes(process) for process in processes}
        if (used := in_files + sum(sizes.values())) > peak:
            peak, at_peak = used, describe(sizes, in_files, messages.tests)
        if used > limit_gb * GB:
            say(f"FAILED: the tests took {used / GB:.2f} GB, over --memory-limit={limit_gb:g}\n{at_peak}")
            with contextlib.suppress(psutil.Error):
                run.pytest.kill()
            return
    if measure:
        say(f"Peak memory: {peak / GB:.2f} GB\n{at_peak}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pytest_pid", type=int)
    parser.add_argument("scratch")
    parser.add_argument("limit_gb", type=float)
    parser.add_argument("--measure", action="store_true")
    args = parser.parse_args()
    run = Run(args.pytest_pid, args.scratch)
    watch(run, args.limit_gb, args.measure)
    run.kill()
    shutil.rmtree(args.scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
