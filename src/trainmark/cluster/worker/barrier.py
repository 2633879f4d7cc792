"""A barrier for every step of a short loop.

Gloo's passes through two threads on each rank, and on a small host that takes as long as CosmoFlow's whole
step. This one is a byte on a socket in the caller's own thread, in log2(ranks) rounds.
"""

import socket
from collections.abc import Callable


class Barrier:
    """Every rank must make one at the same time. The supervisor holds the deadline of each wait."""

    def __init__(
        self,
        rank: int,
        ranks: int,
        address: str,
        publish: Callable[[str, str], None],
        look_up: Callable[[str], bytes],
    ) -> None:
        """It listens on `address`. `publish` and `look_up` are those of a store that the ranks share."""
        self._rounds: list[tuple[socket.socket, socket.socket]] = []
        for distance in (1 << level for level in range((ranks - 1).bit_length())):
            with socket.create_server((address, 0)) as listener:
                publish(f"barrier/{distance}/{rank}", f"{address} {listener.getsockname()[1]}")
                host, port = look_up(f"barrier/{distance}/{(rank + distance) % ranks}").decode().split()
                # Not create_connection, which asks a resolver even about a number.
                (ahead := socket.socket()).connect((host, int(port)))
                ahead.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._rounds.append((ahead, listener.accept()[0]))

    def wait(self) -> None:
        for ahead, behind in self._rounds:
            ahead.send(b".")
            if not behind.recv(1):
                raise ConnectionError("a peer has left the barrier")
