"""A rank's connection to the command. It carries lines of JSON."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import socket
from typing import Any

_CONNECT_S = 3.0
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


def greeting(key: str) -> bytes:
    """The command says this first, so that a rank gives the key to no other program."""
    return hashlib.sha256(key.encode()).hexdigest().encode() + b"\n"


def connect(invitation: dict[str, Any]) -> socket.socket | None:
    """Try each address that the command may have, the likeliest first."""
    hinted = [os.environ.get(name, "") for name in ("SLURM_LAUNCH_NODE_IPADDR", "MASTER_ADDR")]
    remote = [*hinted, invitation["host"], *invitation["addresses"]]
    is_here = invitation["host"] == socket.gethostname()
    expected = greeting(invitation["key"])
    for address in dict.fromkeys(["127.0.0.1", *remote] if is_here else [*remote, "127.0.0.1"]):
        if not address:
            continue
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            connection = stack.enter_context(
                socket.create_connection((address, invitation["port"]), _CONNECT_S)
            )
            connection.settimeout(5 * _CONNECT_S)
            with connection.makefile("rb") as stream:
                if stream.read(len(expected)) != expected:
                    continue
            connection.sendall(invitation["key"].encode() + b"\n", _NO_SIGPIPE)
            connection.settimeout(None)
            stack.pop_all()
            return connection
    return None


def send(connection: socket.socket, message: dict[str, Any]) -> None:
    connection.sendall(json.dumps(message, separators=(",", ":")).encode() + b"\n", _NO_SIGPIPE)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def report_failure(invitation: str, error: BaseException) -> None:
    """Tell the command that this process could not be hooked."""
    if connection := connect(json.loads(invitation)):
        with connection:
            send(connection, {"problems": [f"torch could not be hooked ({describe(error)})"]})
