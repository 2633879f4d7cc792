"""What every process of a launcher but the first does: it starts its rank whenever the supervisor asks.

So each rank keeps the cores, the GPU and the variables that the launcher gave it.
"""

import contextlib
import os
import signal
import time
from pathlib import Path

from trainmark.cluster.base import Cluster
from trainmark.cluster.channel import Channel
from trainmark.cluster.launchers import membership
from trainmark.cluster.launchers.auth import knock
from trainmark.cluster.launchers.environment import LaunchEnv
from trainmark.cluster.launchers.launched import Call, Fork
from trainmark.cluster.launchers.rendezvous import board_for
from trainmark.cluster.node_agent import NodeAgent
from trainmark.core.errors import RunError
from trainmark.core.jobs import ENDING_SIGNALS
from trainmark.core.units import format_seconds

_Door = tuple[str, int, bytes]


def follow(place: LaunchEnv, timeout_s: float) -> int:
    """Returns the supervisor's exit code."""
    agent = NodeAgent()
    line, door = _join(place, agent, timeout_s)
    for number in ENDING_SIGNALS:  # so that it saves what finished, and ends the ranks in order
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: _pass_on(door, received))
    try:
        with line.socket:
            while not isinstance(message := line.receive(), int):
                if isinstance(message, Fork):
                    _fork(agent, door, message)
                else:
                    line.send(_answer(agent, message))
    except (EOFError, OSError):
        raise RunError(f"rank {place.rank} has lost rank 0, at {door[0]}") from None
    return message


def _join(place: LaunchEnv, agent: NodeAgent, timeout_s: float) -> tuple[Channel, _Door]:
    board, hello = board_for(place, Cluster(agent), timeout_s), membership.hello(place)
    where, why, patience_s = str(board), "", 0.5
    for card in board.cards(time.monotonic() + timeout_s):
        failures = []
        for door in ((address, port, card.key) for address in card.addresses for port in card.ports):
            try:
                line = knock(*door, hello, patience_s)
            except OSError as error:
                failures.append(error)
            else:
                return line, (line.socket.getpeername()[0], *door[1:])
        telling = next((each for each in failures if isinstance(each, PermissionError)), failures[0])
        where, why = str(card), f" ({telling.strerror or telling})"
        patience_s = min(5.0, 2 * patience_s, timeout_s / len(failures))
    raise RunError(f"rank {place.rank} found no rank 0 at {where} within {format_seconds(timeout_s)}{why}")


def _fork(agent: NodeAgent, door: _Door, fork: Fork) -> None:
    with (
        knock(*door, (fork, 0)).socket as status,
        knock(*door, (fork, 1)).socket as channel,
        Path(os.devnull).open("w") as nowhere,
    ):
        output_fd = nowhere.fileno() if fork.quiet else 2
        agent.spawner.hand_over(status, channel, (output_fd, output_fd))


def _answer(agent: NodeAgent, call: Call) -> tuple[int, str | None, object]:
    try:
        return call.number, None, call.method(agent, *call.args)
    except Exception as error:
        return call.number, f"{type(error).__name__}: {error}", None


def _pass_on(door: _Door, number: int) -> None:
    with contextlib.suppress(OSError):
        knock(*door, int(number), 2.0).socket.close()
