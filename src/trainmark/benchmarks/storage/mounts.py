"""What holds a workload's files: each host's file system with its mount options, or an object store."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from trainmark.cluster.base import Cluster
from trainmark.core.result import Mount
from trainmark.core.secrets import REDACTED, is_secret
from trainmark.core.units import name_all
from trainmark.data import pagecache
from trainmark.data.stores.base import Store
from trainmark.workload.locations import store_name
from trainmark.workload.schema import Workload

Holds = Literal["data", "checkpoints"]

_ASSIGNED = re.compile(r"""([\w.-]+)=("[^"]*"|'[^']*'|[^,]*)""")
_SHORT_SECRET = re.compile(r"(pass|pwd|key)\d*|.*(passphrase|token)", re.I)
_PASSWORD = re.compile(r"^((?:\w+:)?//[^/:%@]*[:%]|[^/:@]+:(?!/)).*@")


def find(holds: Holds, store: Store, name: str, workload: Workload, cluster: Cluster) -> list[Mount]:
    """Describe where the store's file `name` is, or is going to be. Hosts that agree share a record."""
    hosts = [each.name for each in cluster.hosts(workload.ranks)]
    if store.folder is None:
        return [Mount(holds=holds, kind=store_name(workload), source=store.endpoint, hosts=hosts)]
    found = cluster.on_hosts(workload.ranks, mount_of, holds, store.folder / name)
    return merged(each.model_copy(update={"hosts": [host]}) for host, each in zip(hosts, found, strict=True))


def mount_of(holds: Holds, path: Path) -> Mount:
    if not (found := pagecache.mount_above(path)):
        return Mount(holds=holds, kind="unknown")
    return Mount(
        holds=holds,
        kind=found.fstype,
        source=_printable(without_secrets(found.device)) or None,
        mount_point=_printable(found.mountpoint),
        options=list(filter(None, _printable(without_secrets(found.opts)).split(","))),
    )


def without_secrets(text: str) -> str:
    """The options of CIFS and Ceph, and the sources of FUSE mounts, can hold passwords and keys."""

    def hidden(match: re.Match[str]) -> str:
        return (
            f"{match[1]}={REDACTED}" if is_secret(match[1]) or _SHORT_SECRET.fullmatch(match[1]) else match[0]
        )

    return _PASSWORD.sub(rf"\1{REDACTED}@", _ASSIGNED.sub(hidden, text))


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def merged(mounts: Iterable[Mount]) -> list[Mount]:
    """Join the records that differ only in their hosts, or in options that name the client."""
    alike: dict[object, list[Mount]] = {}
    for each in mounts:
        alike.setdefault((each.holds, each.kind, each.source, each.mount_point, *each.tuning), []).append(
            each
        )
    return [
        own[0].model_copy(update={"hosts": list(dict.fromkeys(host for each in own for host in each.hosts))})
        for own in alike.values()
    ]


def warnings(mounts: Sequence[Mount]) -> Iterator[str]:
    """Say how the hosts of one folder differ. Their own disks and servers may have any names."""
    shared = set.intersection(*(set(each.tuning) for each in mounts))
    hosts: dict[str, list[str]] = {}
    for each in mounts:
        own = ",".join(option for option in each.tuning if option not in shared)
        hosts.setdefault(f"{each.kind} with {own}" if own else each.kind, []).extend(each.hosts)
    if len(hosts) > 1:
        ways = "; ".join(f"{text} on {name_all(names)}" for text, names in hosts.items())
        yield f"The hosts mount the {mounts[0].holds} differently: {ways}."
