"""What every process of a launcher but the first does: it starts its rank whenever the supervisor asks.

So each rank keeps the cores, the GPU and the variables that the launcher gave it.
"""

import contextlib
import os
import signal
import time
from pathlib import Path

from trainmark.cluster import roster
from trainmark.cluster.channel import Channel
from trainmark.cluster.door import knock
from trainmark.cluster.launcher import Place
from trainmark.cluster.leader import Call, Fork
from trainmark.cluster.rendezvous import board_for
from trainmark.cluster.seat import Attendant
from trainmark.cluster.site import Site
from trainmark.core.errors import RunError
from trainmark.core.jobs import ENDING_SIGNALS
from trainmark.core.units import format_seconds

_Door = tuple[str, int, bytes]


def follow(place: Place, timeout_s: float) -> int:
    """Returns the supervisor's exit code."""
    attendant = Attendant()
    line, door = _join(place, attendant, timeout_s)
    for number in ENDING_SIGNALS:  # so that it saves what finished, and ends the ranks in order
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: _pass_on(door, received))
    try:
        with line.socket:
            while not isinstance(message := line.receive(), int):
                if isinstance(message, Fork):
                    _fork(attendant, door, message)
                else:
                    line.send(_answer(attendant, message))
    except (EOFError, OSError):
        raise RunError(f"rank {place.rank} has lost rank 0, at {door[0]}") from None
    return message


def _join(place: Place, attendant: Attendant, timeout_s: float) -> tuple[Channel, _Door]:
    board, hello = board_for(place, Site(attendant), timeout_s), roster.hello(place)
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


def _fork(attendant: Attendant, door: _Door, fork: Fork) -> None:
    with (
        knock(*door, (fork, 0)).socket as status,
        knock(*door, (fork, 1)).socket as channel,
        Path(os.devnull).open("w") as nowhere,
    ):
        output_fd = nowhere.fileno() if fork.quiet else 2
        attendant.spawner.hand_over(status, channel, (output_fd, output_fd))


def _answer(attendant: Attendant, call: Call) -> tuple[int, str | None, object]:
    try:
        return call.number, None, call.method(attendant, *call.args)
    except Exception as error:
        return call.number, f"{type(error).__name__}: {error}", None


def _pass_on(door: _Door, number: int) -> None:
    with contextlib.suppress(OSError):
        knock(*door, int(number), 2.0).socket.close()
