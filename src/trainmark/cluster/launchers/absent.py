"""Name the hosts of the ranks that have not joined, as far as the launcher knows them."""

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from shutil import which

import psutil

from trainmark.cluster.launchers.membership import Hello
from trainmark.core.host_lists import HostList, listed_hosts, read_host_file
from trainmark.core.launch_env import BY_HAND, LaunchEnv
from trainmark.core.units import name_all

_MPIEXEC = ("mpiexec", "mpirun", "orterun", "prterun")
_LIST_OPTIONS = ("H", "host", "hosts")
_FILE_OPTIONS = ("f", "hostfile", "machinefile")


def absent_hosts(env: LaunchEnv, joined: Collection[Hello], missing: Sequence[int]) -> tuple[list[str], str]:
    """Return the hosts that lack ranks, and a sentence on them. Both are empty if nothing is known."""
    if env.on_one_host:
        return [], ""
    if env.kind == BY_HAND and (job := re.match(r"([^.]+)-master-0\b", os.environ["MASTER_ADDR"])):
        pods = [f"{job[1]}-worker-{rank - 1}" for rank in missing]  # as a PyTorchJob names them
        return pods, f"No rank came from {name_all(pods)}."
    counts = collections.Counter(each["host"] for each in joined)
    expected = {each["host"]: each.get("local_size") or 0 for each in joined}
    partial = {host: expected[host] - count for host, count in counts.items() if count < expected[host]}
    hosts, sentences = (
        list(partial),
        [f"Some did not come from {name_all(list(partial))}."] if partial else [],
    )
    listed = _mpiexec_hosts() or listed_hosts(os.environ, whole_job=False)
    if listed and sum(partial.values()) < len(missing):
        aliases = [{*map(_short, each.get("aliases", ()))} for each in joined]
        known, names = set().union(*aliases), set(map(_short, listed.names))
        if not all(own & names for own in aliases):  # the hosts go by other names there
            sentences.append(f"{listed.source} lists {name_all(listed.names)}.")
        elif absent := [name for name in listed.names if _short(name) not in known]:
            hosts += absent
            sentences.insert(0, f"No rank came from {name_all(absent)}, which {listed.source} lists.")
    return hosts, " ".join(sentences)


def _short(name: str) -> str:
    """Drop a name's domain, but keep an address whole."""
    return name if name.replace(".", "").isdecimal() else name.partition(".")[0].lower()


def _mpiexec_hosts() -> HostList | None:
    """Read the hosts from mpiexec's arguments, if it runs on this host."""
    names: list[str] = []
    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if ancestor.name().startswith(_MPIEXEC):
                names += hosts_in_command(ancestor.cmdline(), Path(ancestor.cwd()))
    return HostList("mpiexec's command", list(dict.fromkeys(names))) if names else None


def hosts_in_command(words: Sequence[str], folder: Path) -> Iterator[str]:
    for index, (word, value) in enumerate(itertools.pairwise(words)):
        option = word.lstrip("-") if word.startswith("-") else None
        if option in _FILE_OPTIONS:
            yield from read_host_file(folder / value)
        elif option in _LIST_OPTIONS:
            # MPICH cuts its own argument at each comma and colon, so that it reads as several.
            more = itertools.takewhile(lambda each: each[:1] != "-" and not which(each), words[index + 2 :])
            parts = re.split("[,:]", ",".join([value, *more]))
            yield from (each for each in parts if each and not each.isdecimal())
