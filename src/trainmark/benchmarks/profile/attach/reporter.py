"""The thread that sends a rank's steps to the command, and that goes on reporting while the rank hangs.

If each host has a command of its own, all ranks report to rank 0's. They find it in the job's own store.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from typing import Any

import torch

from . import identity, stacks
from .connection import connect, describe, send
from .protocol import COLUMNS, COMPUTE, END_YOURSELF, GRACE_S, OTHER, SAMPLE_S
from .rank import Rank

_STORE_KEY = "trainmark/profile"
_REPORT_S = 0.5
_RANKS_AT_FULL_RATE = 256
_GOLDEN_RATIO = 0.618034
_LAST_WORDS_S = 5.0
_MAX_PLACES = 256


class Reporter:
    def __init__(self, invitation: dict[str, Any], rank: Rank) -> None:
        self._own = self._invitation = invitation
        self._rank, self._pid = rank, os.getpid()
        self._identity: dict[str, Any] | None = None
        self._device: dict[str, Any] = {}
        self._described: object = None
        self._store: Any = None
        """The job's store, for as long as rank 0's invitation is looked for in it."""
        self._leader: dict[str, Any] | None = None
        """The invitation of the command that gets this rank's steps, once that is known."""
        self._thread: threading.Thread | None = None
        self._connection: socket.socket | None = None
        self._joined: object = None
        """The identity under which the connection has carried steps."""
        self._wake, self._store_lock = threading.Event(), threading.Lock()
        self._is_ending = self._has_window = False
        self._problems: list[str] = []
        self._places: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self._progress, self._progress_s = -1, 0.0

    def begin_joining(self, rank: int, size: int) -> None:
        if self._identity is None:
            is_given = isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size
            self._start(identity.describe(*((rank, size) if is_given else identity.from_launcher()), ""))

    def join(self, store: Any) -> None:
        dist, rank = torch.distributed, self._rank
        if (backend := str(dist.get_backend())) == "fake":
            return
        rank.world_name, rank.world_size = getattr(dist.group.WORLD, "group_name", ""), dist.get_world_size()
        if dist.get_rank() == 0:
            store.set(_STORE_KEY, json.dumps(self._own))
            self._leader = self._own
        elif self._leader is None:
            self._store = store
        self._start(identity.describe(dist.get_rank(), rank.world_size, backend))

    def leave_group(self) -> None:
        """Let go of the store while its server is still there."""
        self._look_for_leader(is_last_try=True)

    def train(self) -> None:
        if not self._device or self._described is not self._rank.device:
            self._device, self._described = identity.describe_device(self._rank.device), self._rank.device
            if self._store is None and self._leader is None:
                self._leader = self._own
            self._start(self._identity or identity.describe(*identity.from_launcher(), ""))

    def give_up(self, problem: str) -> None:
        self._problems.append(problem)
        self._is_ending = True
        self._rank.timeline.stream = None
        with contextlib.suppress(Exception):
            self._rank.window.stop()
        with contextlib.suppress(Exception):
            self._leader = self._leader or (None if self._store else self._own)
            self._start(self._identity or identity.describe(*identity.from_launcher(), ""))

    def finish(self) -> None:
        if self._thread and os.getpid() == self._pid:
            with contextlib.suppress(Exception):  # as after a CUDA error, which the job reports itself
                self._rank.timeline.read_all(_LAST_WORDS_S / 5)
                self._rank.window.stop()
            self._is_ending = True
            self._wake.set()
            self._thread.join(_LAST_WORDS_S)

    def leave_to_parent(self) -> None:
        """In a forked child, drop the copy of the socket, which would hide the parent's end."""
        if self._connection:
            self._connection.close()

    def _start(self, who: dict[str, Any]) -> None:
        self._identity = who
        self._wake.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="trainmark-profile", daemon=True)
            self._thread.start()
            if finalizers := sys.modules.get("multiprocessing.util"):  # its forked children skip atexit
                finalizers.Finalize(None, self.finish, exitpriority=-100)

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they stay with the job's threads
        try:
            self._report_until_the_end()
        except Exception as error:
            with contextlib.suppress(OSError):
                if self._connection:
                    problems = self._problems or [f"its reports failed ({describe(error)})"]
                    send(self._connection, {"problems": problems})
        if self._connection:
            self._connection.close()

    def _report_until_the_end(self) -> None:
        next_report_s = phase = 0.0
        while True:
            phase = (phase + _GOLDEN_RATIO) % 1  # even samples could keep time with the steps
            is_woken = self._wake.wait(SAMPLE_S * (0.5 + phase))
            self._wake.clear()
            self._sample()
            is_last, now = self._is_ending, time.monotonic()
            if is_last or is_woken or now >= next_report_s:
                next_report_s = now + _REPORT_S * max(1, self._rank.world_size / _RANKS_AT_FULL_RATE)
                self._report(is_last)
            if is_last:
                return

    def _sample(self) -> None:
        """Note the line of the script if it is in its own code, outside all hooked calls."""
        rank = self._rank
        if rank.counts["steps"] and not (rank.depth or self._is_ending):
            place, column = stacks.place(rank.thread), rank.timeline.column()
            if column is None:
                column = COMPUTE if rank.is_computing else OTHER
            places = self._places[COLUMNS[column if column < len(COLUMNS) else COMPUTE]]
            if place and (place in places or len(places) < _MAX_PLACES):
                places[place] += 1
        if rank.progress != self._progress:
            self._progress, self._progress_s = rank.progress, time.monotonic()

    def _look_for_leader(self, is_last_try: bool) -> None:
        with self._store_lock:
            if self._store is None:
                return
            with contextlib.suppress(RuntimeError):
                if self._store.check([_STORE_KEY]):
                    self._leader = json.loads(self._store.get(_STORE_KEY))
            if self._leader or is_last_try:
                self._leader, self._store = self._leader or self._own, None

    def _report(self, is_last: bool) -> None:
        # After two steps, rank 0 has long since left init_process_group.
        self._look_for_leader(is_last or self._rank.counts["steps"] > 2)
        who, leader = self._identity, self._leader
        connection = self._connected(who, leader)
        send(connection, self._message(who, leader is not None, is_last))
        with contextlib.suppress(BlockingIOError):
            if connection.recv(len(END_YOURSELF), socket.MSG_DONTWAIT) == END_YOURSELF:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(GRACE_S)
                os.kill(os.getpid(), signal.SIGKILL)

    def _connected(self, who: object, leader: dict[str, Any] | None) -> socket.socket:
        if self._connection and self._joined not in (None, who):  # it has joined another group
            send(self._connection, {"has_moved": True})
            self._connection.close()
            self._connection = None
        self._connection = self._connection or connect(self._invitation)
        if leader and leader["key"] != self._invitation["key"]:
            if theirs := connect(leader):
                if self._connection:
                    with self._connection, contextlib.suppress(OSError):
                        send(self._connection, {"follows": leader["host"]})
                self._connection, self._invitation = theirs, leader
            else:
                self._problems.append(f"it could not reach port {leader['port']} of {leader['host']}")
                self._leader = self._invitation
        if not self._connection:
            raise ConnectionError("the command cannot be reached")
        self._joined = who if leader else None
        return self._connection

    def _message(self, who: object, has_joined: bool, is_last: bool) -> dict[str, Any]:
        rank = self._rank
        if rank.timeline.ledger.has_dropped_steps:
            raise OverflowError("the command took none for too long")
        state: dict[str, Any] = {
            **rank.counts,
            **self._device,
            "progress": rank.progress,
            "position": list(rank.position),
            "waiting": rank.waiting,
            "calls": [[*key, count] for key, count in rank.calls.copy().items()],
            "strategy": rank.strategy,
            "has_optimizer": rank.has_optimizer,
            "has_subgroups": rank.has_subgroups,
            "loader": rank.loaders.get(rank.timeline.ledger.training_loader),
            "places": {part: dict(own.most_common(3)) for part, own in self._places.items()},
            "samples": {part: sum(own.values()) for part, own in self._places.items()},
        }
        if time.monotonic() - self._progress_s > self._invitation["timeout_s"] / 4:
            state["stack"] = stacks.stack(rank.thread)
        message = {
            "identity": who,
            "state": state,
            "has_joined": has_joined,
            "has_ended": is_last,
            "problems": list(self._problems),
        }
        if has_joined:
            message["steps"], message["unfinished"] = rank.timeline.take()
            if rank.window.summary and not self._has_window:
                message["window"], self._has_window = rank.window.summary, True
        return message
