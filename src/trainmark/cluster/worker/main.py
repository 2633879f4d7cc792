"""The life of a rank, from the fork to its answer."""

import contextlib
import ctypes
import faulthandler
import io
import os
import pickle
import signal
import sys
import time
import traceback
from dataclasses import replace

import cloudpickle

from trainmark.cluster.channel import Channel, Raised, Returned
from trainmark.cluster.task import Task
from trainmark.cluster.worker.base import Worker
from trainmark.cluster.worker.heartbeat import HeartbeatSender, interval_for
from trainmark.core.errors import DataError, one_line

_PR_SET_PDEATHSIG = 1


def serve(channel: Channel, server_pid: int) -> None:
    _die_with(server_pid)
    try:
        task: Task = channel.receive()
    except EOFError:
        return
    if task.placement.cpus and hasattr(os, "sched_setaffinity"):  # the supervisor's own have been widened
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, task.placement.cpus)
    if task.batch_scheduling:  # before any thread starts, so that all inherit it
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    sender = HeartbeatSender(channel, interval_for(int(task.environment["WORLD_SIZE"]), task.timeout_s))
    offset_s = task.placement.clock_offset_s
    answer: Returned | Raised
    try:
        _adopt(task)
        function, args = pickle.loads(task.call)
        rank = _join(task, sender)
        rank.progress("running")
        sender.cpu_is_progress = False
        value = function(rank, *args)
        sender.cpu_is_progress = True
        rank.progress("returning its value")
        answer = Returned(cloudpickle.dumps(value))
    except DataError as error:
        answer = Raised(time.monotonic() + offset_s, sender.state.phase, str(error), "")
    except BaseException as error:
        answer = Raised(time.monotonic() + offset_s, sender.state.phase, one_line(error), _traceback(error))
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    with contextlib.suppress(OSError):
        sender.send(answer)
    # Leaving now would break the peers' connections, and bury the first error under theirs.
    sender.join()


def _die_with(server_pid: int) -> None:
    """Have the kernel end this rank with the server, which works even while it is stopped."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != server_pid:
        os._exit(1)


def _adopt(task: Task) -> None:
    """Look like a process that the supervisor has just started, not like a copy of the server."""
    if origin := task.origin:
        os.environ.clear()
        os.environ.update(origin.environment)
        os.chdir(origin.folder)
        sys.path[:] = origin.import_path
        sys.argv[:] = origin.argv
    os.environ.update(task.environment)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()


def _join(task: Task, sender: HeartbeatSender) -> Worker:
    if not task.group:
        return Worker(sender, task.placement)
    sender.update(replace(sender.state, phase="joining the process group"))
    sender.beat()
    from trainmark.cluster.worker import rank

    return rank.join(task, sender)


def _traceback(error: BaseException) -> str:
    """Without the launcher's own frames at the top."""
    frames = error.__traceback__
    while frames and frames.tb_next and "trainmark/cluster/" in frames.tb_frame.f_code.co_filename:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
