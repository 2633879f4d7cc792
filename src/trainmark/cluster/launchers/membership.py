"""Check that the joined processes form one job, and assign their ranks."""

import collections
import contextlib
import hashlib
import ipaddress
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TypedDict

from trainmark.cluster.host import facts, network
from trainmark.cluster.node_agent import Slot
from trainmark.core.errors import UsageError
from trainmark.core.launch_env import LaunchEnv
from trainmark.core.result import Host
from trainmark.core.secrets import hide_assigned
from trainmark.core.stalls import Deadline
from trainmark.core.units import name_all, name_ranks
from trainmark.core.version import VERSION

_PROTOCOL = 3  # raise this when the requests to a node agent change, since VERSION may not
_MAX_FILE_BYTES = 1 << 20
_DIGEST_TIMEOUT_S = 5.0
# These are expected to differ between slots.
_PER_SLOT_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
)


class Hello(TypedDict):
    """A process's first message to rank 0. It holds only built-in types, so that any version can read it."""

    rank: int
    size: int
    host: str
    aliases: list[str]
    """The names and addresses by which a launcher may list the host."""
    local_size: int | None
    restarts_left: int
    versions: dict[str, str]
    arguments: list[str]
    files: dict[str, str]
    """The SHA-256 of each existing file that the arguments name."""


def hello(env: LaunchEnv) -> Hello:
    addresses = [each.address for each in network.interfaces()]
    arguments = list(_without_out(sys.argv[1:]))
    versions = {
        "trainmark": f"{VERSION} (protocol {_PROTOCOL})",
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "torch": metadata.version("torch"),
    }
    return Hello(
        rank=env.rank,
        size=env.size,
        host=facts.name(),
        aliases=[facts.name(), os.environ.get("SLURMD_NODENAME", facts.name()), *addresses],
        local_size=env.local_size,
        restarts_left=env.restarts_left,
        versions=versions,
        arguments=arguments,
        files=dict(_digests(arguments)),
    )


def _without_out(words: Sequence[str]) -> Iterator[str]:
    """Leave out `--out`: only rank 0 writes the result, so the others may name any folder."""
    for before, word in itertools.pairwise(["", *words]):
        if not {before, word} & {"-o", "--out"} and not word.startswith("--out="):
            yield word


def _digests(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    deadline = Deadline("a file", _DIGEST_TIMEOUT_S)
    for word in words:
        name = word.rpartition("=")[2].partition(":")[0]
        # The run names a file that it cannot read, if it needs it.
        with contextlib.suppress(OSError, ValueError):
            if digest := deadline.run(_digest, Path(name)):
                yield name, digest


def _digest(path: Path) -> str | None:
    is_small = path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES
    return hashlib.sha256(path.read_bytes()).hexdigest() if is_small else None


def describe(hellos: Sequence[Hello]) -> str:
    """Return, for example, `ranks 2 and 3 on gpu07`."""
    return name_ranks(sorted(each["rank"] for each in hellos), (each["host"] for each in hellos))


def refuse_split_job(hellos: Sequence[Hello]) -> None:
    """The first hello is rank 0's own."""
    first, by_rank = hellos[0], dict[int, Hello]()
    for each in hellos:
        if each["size"] != first["size"]:
            raise UsageError(
                f"the job has split: {describe([each])} is in a job of {each['size']} ranks, and "
                f"{describe([first])} in one of {first['size']}; give all hosts the same job size"
            )
        if (earlier := by_rank.setdefault(each["rank"], each)) is not each:
            raise UsageError(
                f"the job has split: there is a {describe([earlier])} and a {describe([each])}; give each "
                "process its own rank, and each job its own port"
            )


def refuse_differences(hellos: Sequence[Hello]) -> None:
    """Raise UsageError if a process has other versions, arguments or input files than rank 0."""
    first = hellos[0]

    def differing(value: Callable[[Hello], object]) -> list[Hello]:
        others = [each for each in hellos if value(each) != value(first)]
        return [each for each in others if value(each) == value(others[0])]

    for package, version in first["versions"].items():
        if others := differing(lambda each, name=package: each["versions"].get(name)):  # type: ignore[misc]
            raise UsageError(
                f"the versions differ: {package} is {others[0]['versions'].get(package)} for "
                f"{describe(others)}, and {version} for {describe([first])}; "
                "install the same on every host"
            )
    if others := differing(lambda each: each["arguments"]):
        theirs, ours = others[0]["arguments"], first["arguments"]
        shown = [
            hide_assigned(" ".join(word for word in one if word not in other)) or "nothing"
            for one, other in ((theirs, ours), (ours, theirs))
        ]
        detail = f"{shown[0]} in place of {shown[1]}" if set(theirs) != set(ours) else "another order"
        raise UsageError(
            f"{describe(others)} got other arguments than {describe([first])}: {detail}; give all the same"
        )
    for name, digest in first["files"].items():
        if others := [each for each in hellos if each["files"].get(name, digest) != digest]:
            raise UsageError(
                f"{name} differs between {describe(others)} and {describe([first])}; copy it over"
            )


def order_by_host(slots: Mapping[int, Slot]) -> list[int]:
    """Return the launcher's ranks sorted by host, so that a smaller job fills one host before the next."""
    firsts: dict[object, int] = {}
    return sorted(slots, key=lambda rank: firsts.setdefault(slots[rank].host_key, rank))


def assign_addresses(slots: Sequence[Slot]) -> list[Slot]:
    """Give each host one address and a unique name. Rank 0's address is the one most hosts connected to."""
    first = {slot.host_key: slot for slot in reversed(slots)}
    used_addresses = collections.Counter(
        slot.supervisor_address for key, slot in first.items() if key != slots[0].host_key
    )
    if not used_addresses:
        return list(slots)
    address = used_addresses.most_common(1)[0][0]
    first[slots[0].host_key] = replace(slots[0], address=address, supervisor_address=address)
    hosts = dict(zip(first, _with_unique_names(list(first.values())), strict=True))
    assigned = []
    for slot in slots:
        own, host = first[slot.host_key], hosts[slot.host_key]
        assigned.append(
            replace(slot, host=host, address=own.address, supervisor_address=own.supervisor_address)
        )
    return assigned


def _with_unique_names(slots: Sequence[Slot]) -> Iterator[Host]:
    """Add an address to the names that several hosts have. There is one slot for each host.

    `compare` matches hosts by name. So it is a host's lowest address that no other has, and not the one
    that it uses, which depends on where rank 0 is.
    """
    names = collections.Counter(slot.host.name for slot in slots)
    counts = collections.Counter(each.address for slot in slots for each in slot.interfaces)
    for slot in slots:
        own = (each.address for each in slot.interfaces if counts[each.address] == 1)
        unique = f"{slot.host.name}@{min(own, key=ipaddress.IPv4Address, default=slot.address)}"
        yield slot.host.model_copy(update={"name": unique}) if names[slot.host.name] > 1 else slot.host


def notes_on(slots: Sequence[Slot], order: Sequence[int]) -> Iterator[str]:
    if list(order) != sorted(order):
        yield "The launcher dealt its ranks out in turns, so they are numbered anew, host by host."
    ours = slots[0].tuning_variables
    for name in sorted({name for slot in slots for name in slot.tuning_variables} - {*_PER_SLOT_VARIABLES}):
        if others := [slot.host.name for slot in slots if slot.tuning_variables.get(name) != ours.get(name)]:
            yield f"{name} on {name_all(list(dict.fromkeys(others)))} is not as for rank 0."
    if slots[0].host_key != slots[-1].host_key and "GLOO_SOCKET_IFNAME" not in os.environ:
        used = slots[0].interface
        # An interface with the same address on another host, such as Docker's bridge, leads nowhere.
        theirs = {each.address for each in slots[-1].interfaces}
        own = [each for each in slots[0].interfaces if each.address not in theirs]
        if used and own and own[0].bits_per_s > used.bits_per_s > 0:
            yield (
                f"Gloo talks over {used.name} ({used.bits_per_s / 1e9:g} Gbit/s), though {own[0].name} "
                f"({own[0].bits_per_s / 1e9:g} Gbit/s) is up. To choose, set GLOO_SOCKET_IFNAME."
            )
