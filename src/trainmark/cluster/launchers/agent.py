"""The main loop of every process of a launcher but rank 0: serve the supervisor as a node agent.

Each process forks its own rank, so the rank keeps the cores, GPU and variables that the launcher assigned.
"""

import contextlib
import itertools
import os
import signal
import time
from pathlib import Path

from trainmark.cluster.base import Cluster
from trainmark.cluster.channel import Channel
from trainmark.cluster.launchers import membership
from trainmark.cluster.launchers.auth import connect
from trainmark.cluster.launchers.launched import Call, Fork
from trainmark.cluster.launchers.rendezvous import choose_backend
from trainmark.cluster.node_agent import NodeAgent
from trainmark.core.errors import RunError
from trainmark.core.jobs import ENDING_SIGNALS
from trainmark.core.launch_env import LaunchEnv
from trainmark.core.units import format_seconds

_Address = tuple[str, int, bytes]  # the supervisor's IP address, its port, and the job's key


def serve_supervisor(env: LaunchEnv, timeout_s: float) -> int:
    """Connect to the supervisor, serve its requests until it has finished, and return its exit code."""
    agent = NodeAgent()
    channel, supervisor = _join(env, agent, timeout_s)
    for number in ENDING_SIGNALS:  # so that the supervisor saves what has finished, and ends the ranks
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: _forward_signal(supervisor, received))
    try:
        with channel.socket:
            while not isinstance(message := channel.receive(), int):
                if isinstance(message, Fork):
                    _fork(agent, supervisor, message)
                else:
                    channel.send(_answer(agent, message))
    except (EOFError, OSError):
        raise RunError(f"rank {env.rank} has lost rank 0, at {supervisor[0]}") from None
    return message


def _join(env: LaunchEnv, agent: NodeAgent, timeout_s: float) -> tuple[Channel, _Address]:
    backend, hello = choose_backend(env, Cluster(agent), timeout_s), membership.hello(env)
    where, why, connect_s = str(backend), "", 0.5
    for endpoint in backend.poll(time.monotonic() + timeout_s):
        failures = []
        for supervisor in itertools.product(endpoint.addresses, endpoint.ports, [endpoint.key]):
            try:
                channel = connect(*supervisor, hello, connect_s)
            except OSError as error:
                failures.append(error)
            else:
                return channel, (channel.socket.getpeername()[0], *supervisor[1:])
        clearest = next((each for each in failures if isinstance(each, PermissionError)), failures[0])
        where, why = str(endpoint), f" ({clearest.strerror or clearest})"
        connect_s = min(5.0, 2 * connect_s, timeout_s / len(failures))
    raise RunError(f"rank {env.rank} found no rank 0 at {where} within {format_seconds(timeout_s)}{why}")


def _fork(agent: NodeAgent, supervisor: _Address, fork: Fork) -> None:
    with (
        connect(*supervisor, (fork, "server")).socket as server_end,
        connect(*supervisor, (fork, "rank")).socket as rank_end,
        Path(os.devnull).open("w") as devnull,
    ):
        output_fd = devnull.fileno() if fork.quiet else 2
        agent.fork_server.fork_on(server_end, rank_end, (output_fd, output_fd))


def _answer(agent: NodeAgent, call: Call) -> tuple[int, str | None, object]:
    try:
        return call.request_id, None, call.method(agent, *call.args)
    except Exception as error:
        return call.request_id, f"{type(error).__name__}: {error}", None


def _forward_signal(supervisor: _Address, number: int) -> None:
    with contextlib.suppress(OSError):
        connect(*supervisor, int(number), 2.0).socket.close()
