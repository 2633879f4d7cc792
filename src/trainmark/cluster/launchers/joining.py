"""Rank 0's wait for the launcher's other processes."""

import collections
import contextlib
import logging
import queue
import time
from collections.abc import Collection

from trainmark.cluster.base import Absent, JoinError
from trainmark.cluster.channel import Channel
from trainmark.cluster.launchers import membership, obstacles
from trainmark.cluster.launchers.absent import absent_hosts
from trainmark.cluster.launchers.auth import AuthListener
from trainmark.cluster.launchers.membership import Hello
from trainmark.cluster.launchers.rendezvous import Endpoint
from trainmark.core.errors import UsageError
from trainmark.core.launch_env import LaunchEnv
from trainmark.core.result import Host
from trainmark.core.units import name_ranks

_LOG = logging.getLogger(__name__)
_POLL_S = 0.25
# A rejected process gives up at about the same time as rank 0. If it found rank 0 gone, it would take it for
# late, and wait for the whole timeout.
_OUTLAST_REJECTED_S = 3.0


class Arrivals:
    """The processes that have greeted rank 0."""

    def __init__(self, env: LaunchEnv, timeout_s: float, needs_all: bool = True) -> None:
        self._env, self._resolver, self._needs_all = env, obstacles.Resolver(timeout_s), needs_all
        self._waited = ""
        self._queue: queue.SimpleQueue[tuple[Hello, str, Channel]] = queue.SimpleQueue()
        self._hellos = [membership.hello(env)]
        self.addresses: dict[int, str] = {}
        self.channels: dict[int, Channel] = {}
        """These two are by the launcher's rank."""
        self.connections: list[Channel] = []
        """Those of all that have greeted, also if they do not belong to the job."""

    def put(self, hello: Hello, address: str, channel: Channel) -> None:
        """The listener's threads call this."""
        self.connections.append(channel)
        self._queue.put((hello, address, channel))

    def wait(self, endpoint: Endpoint, listener: AuthListener, patience: obstacles.Patience) -> list[Hello]:
        """Return all hellos in rank order. Raise UsageError if they are not of one job, or JoinError."""
        own, misfit, obstacle = self._hellos[0], False, None
        # After a misfit the wait goes on briefly: a process that finds rank 0 gone cannot learn why.
        expected = self._env.size
        while len(self._hellos) < expected:
            with contextlib.suppress(queue.Empty):
                hello = self._take()
                is_twin = len(self.channels) < len(self._hellos) - 1
                misfit, expected = misfit or is_twin or _differs(own, hello), max(expected, hello["size"])
                continue
            obstacle = self._obstacle(endpoint, listener)
            waiting_for = "" if misfit else f"{name_ranks(self._missing())} to join"
            if patience.has_run_out(misfit or obstacle, waiting_for):
                break
        membership.refuse_split_job(self._hellos)
        hellos = sorted(self._hellos, key=lambda each: each["rank"])
        membership.refuse_differences(hellos)
        missing, self._waited = self._missing(), patience.waited
        # If most are missing, the fault is more likely the launch's than theirs.
        if missing and (self._needs_all or len(missing) > len(hellos)):
            hosts, where = absent_hosts(self._env, hellos, missing)
            advice = obstacle or "every rank must run this command, and be able to reach that address"
            sentences = (
                f"{name_ranks(missing)} never joined at {endpoint} within {patience.waited}; {advice}.",
                where,
                f"Only {membership.describe(hellos)} joined.",
            )
            only_host = hosts[0] if len(hosts) == 1 else None
            if listener.rejected_addresses:
                time.sleep(_OUTLAST_REJECTED_S)
            raise JoinError(" ".join(filter(None, sentences)), self.hosts(), missing[0], only_host)
        return hellos

    def absent(self, present: Collection[int]) -> Absent | None:
        """Describe the launcher's ranks that are not among these."""
        if not (missing := [rank for rank in range(self._env.size) if rank not in present]):
            return None
        silent = [each for each in self._hellos if each["rank"] not in present]
        hosts, where = absent_hosts(self._env, self._hellos, self._missing()) if self._missing() else ([], "")
        hosts = list(dict.fromkeys([*hosts, *(each["host"] for each in silent)]))
        message = f"The launcher's {name_ranks(missing)} did not join within {self._waited}. {where}"
        return Absent(missing, hosts, message.rstrip())

    def hosts(self) -> list[Host]:
        counts = collections.Counter(each["host"] for each in sorted(self._hellos, key=lambda h: h["rank"]))
        return [Host(name=name, ranks=count) for name, count in counts.items()]

    def _take(self) -> Hello:
        hello, address, channel = self._queue.get(timeout=_POLL_S)
        _LOG.debug("The launcher's rank %d has joined from %s", hello["rank"], hello["host"])
        self._hellos.append(hello)
        self.addresses[hello["rank"]], self.channels[hello["rank"]] = address, channel
        return hello

    def _missing(self) -> list[int]:
        return [rank for rank in range(1, self._env.size) if rank not in self.channels]

    def _obstacle(self, endpoint: Endpoint, listener: AuthListener) -> str | None:
        if rejected := ", ".join(sorted(listener.rejected_addresses)):
            return f"a process at {rejected} is of another job, or has another TRAINMARK_SECRET"
        if ended := obstacles.ended_tasks_obstacle(self._env):
            return ended
        # Rank 0 may have chosen the address itself, or another host may have reached it.
        if endpoint.secret or not all(map(obstacles.is_loopback, self.addresses.values())):
            return None
        return obstacles.own_address_obstacle(self._env, endpoint.addresses[0], self._resolver)


def _differs(own: Hello, other: Hello) -> bool:
    try:
        membership.refuse_split_job([own, other])
        membership.refuse_differences([own, other])
    except UsageError:
        return True
    return False
