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
    bits_per_s: int  # 0 if the driver does not report a speed


def interfaces() -> list[Interface]:
    """List the IPv4 interfaces that are up, without loopback: the user's choice first, then the fastest."""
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
