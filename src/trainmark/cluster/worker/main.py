"""A rank's main function: receive the task, join the process group, call the function, send the outcome."""

import contextlib
import ctypes
import faulthandler
import io
import logging
import os
import pickle
import signal
import sys
import time
import traceback

import cloudpickle

from trainmark.cluster import rank_logs
from trainmark.cluster.channel import Channel, Raised, Returned
from trainmark.cluster.task import Task
from trainmark.cluster.worker.base import Worker
from trainmark.cluster.worker.heartbeat import HeartbeatSender, interval_for
from trainmark.core.errors import DataError, describe_os_error, one_line

_PR_SET_PDEATHSIG = 1
_LOG = logging.getLogger(__name__)


def serve(channel: Channel, server_pid: int) -> None:
    _die_with(server_pid)
    try:
        task: Task = channel.receive()
    except EOFError:
        return
    if task.placement.cpus and hasattr(os, "sched_setaffinity"):  # the supervisor has widened its own
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, task.placement.cpus)
    if task.batch_scheduling:  # before any thread starts, so that all inherit it
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    sender = HeartbeatSender(channel, interval_for(int(task.extra_variables["WORLD_SIZE"]), task.timeout_s))
    if task.debug_log:
        rank_logs.forward(sender.send, task.placement.clock_offset_s)
    outcome: Returned | Raised
    held: list[BaseException] = []
    try:
        _inherit_from_supervisor(task)
        function, args = pickle.loads(task.call)
        rank = _join(task, sender)
        rank.progress("running")
        sender.cpu_is_progress = not task.ticks
        value = function(rank, *args)
        sender.cpu_is_progress = True
        rank.progress("returning its value")
        outcome = Returned(cloudpickle.dumps(value))
    except BaseException as error:
        raised_at = time.monotonic() + task.placement.clock_offset_s
        held.append(error)  # its frames keep the function's sockets open, so that no peer fails first
        if isinstance(error, DataError):
            outcome = Raised(raised_at, sender.state.phase, str(error), "")
        elif isinstance(error, OSError) and task.ticks:  # a user's own function keeps its traceback
            _LOG.debug("%s", _format_traceback(error))
            outcome = Raised(raised_at, sender.state.phase, describe_os_error(error), "")
        else:
            outcome = Raised(raised_at, sender.state.phase, one_line(error), _format_traceback(error))
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    with contextlib.suppress(OSError):
        sender.send(outcome)
    held.clear()
    # Exiting now would break the peers' connections, and bury the first error under theirs.
    sender.join()


def _die_with(server_pid: int) -> None:
    """Have the kernel kill this rank when the fork server dies, which works even if the rank is stopped."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != server_pid:
        os._exit(1)


def _inherit_from_supervisor(task: Task) -> None:
    """Look like a process that the supervisor has just started, not like a copy of the server."""
    if state := task.process_state:
        os.environ.clear()
        os.environ.update(state.environment)
        os.chdir(state.folder)
        sys.path[:] = state.import_path
        sys.argv[:] = state.argv
    os.environ.update(task.extra_variables)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()


def _join(task: Task, sender: HeartbeatSender) -> Worker:
    if not task.group:
        return Worker(sender, task.placement)
    from trainmark.cluster.worker import rank

    sender.cpu_is_progress = False  # NCCL polls while it starts, also for a peer that it will never reach
    return rank.join(task, sender)


def _format_traceback(error: BaseException) -> str:
    """Format the traceback without this package's own frames at its top."""
    frames = error.__traceback__
    while frames and frames.tb_next and "trainmark/cluster/" in frames.tb_frame.f_code.co_filename:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
