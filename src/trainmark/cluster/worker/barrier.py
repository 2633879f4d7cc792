"""A dissemination barrier over plain sockets, fast enough for every step of a short loop.

Gloo's barrier passes through two threads on each rank, which on a small host takes as long as CosmoFlow's
whole step. This one sends a byte from the caller's own thread in each of log2(ranks) rounds.
"""

import socket

import torch.distributed as dist


class Barrier:
    """All ranks must create it together. It has no timeout, since the supervisor detects a stuck rank."""

    def __init__(self, rank: int, ranks: int, address: str, store: dist.Store) -> None:
        self._rounds: list[tuple[socket.socket, socket.socket]] = []
        for distance in (1 << level for level in range((ranks - 1).bit_length())):
            with socket.create_server((address, 0)) as listener:
                store.set(f"barrier/{distance}/{rank}", f"{address} {listener.getsockname()[1]}")
                host, port = store.get(f"barrier/{distance}/{(rank + distance) % ranks}").decode().split()
                # Not create_connection, which asks a resolver even about a numeric address.
                (ahead := socket.socket()).connect((host, int(port)))
                ahead.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._rounds.append((ahead, listener.accept()[0]))

    def wait(self) -> None:
        for ahead, behind in self._rounds:
            ahead.send(b".")
            if not behind.recv(1):
                raise ConnectionError("a peer has left the barrier")
