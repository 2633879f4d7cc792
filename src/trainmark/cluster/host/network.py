"""This host's network interfaces."""

import os
import socket
from typing import NamedTuple

import psutil

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo" if psutil.LINUX else "lo0"


class Interface(NamedTuple):
    name: str
    address: str
    bits_per_s: int
    """0 if it does not say."""


def interfaces() -> list[Interface]:
    """Those that are up and have an IPv4 address, without loopback.

    The user's choice comes first, then the fastest.
    """
    states, asked = psutil.net_if_stats(), os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    found = [
        Interface(name, each.address, states[name].speed * 10**6)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET
        and name in states
        and states[name].isup
        and name != LOOPBACK_INTERFACE
    ]
    return sorted(found, key=lambda each: (each.name not in asked, -each.bits_per_s))
