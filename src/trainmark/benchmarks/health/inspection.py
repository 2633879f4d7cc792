"""What `health` and `accept` have found out so far, and the checks that follow from it."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from trainmark.analysis.hardware import UnderLoad
from trainmark.benchmarks.base import Context, Summary
from trainmark.benchmarks.common.host_pool import HostPool, UnfinishedError, is_hardware_error
from trainmark.benchmarks.health.metrics import HOSTS
from trainmark.core.errors import UsageError
from trainmark.core.result import Check, CheckDef, Finding, Gpu, Host, Labels, Unknown, Verdict
from trainmark.core.units import name_all, natural_order, plural, uncapitalized
from trainmark.parallel import accelerators
from trainmark.parallel.accelerators import Accelerator, Floor


class Inspection:
    def __init__(self, context: Context, expected: Sequence[CheckDef]) -> None:
        """A check of `expected` that nothing concludes is skipped, so that the run cannot pass."""
        if (given := context.plan.accelerator) and not given.devices:
            raise UsageError(
                f"accelerator={given.name} cannot be recognised; give its entry in the catalogue `devices`, "
                "the names that torch.cuda.get_device_name gives"
            )
        self.context, self.settings, self._expected = context, context.settings, expected
        self.pool = HostPool(context.executor, self.settings.ranks[-1], self._note_loss)
        self.hosts: dict[str, Host] = {each.name: each for each in context.stored.system.hosts}
        self._distrust_shared_nodes()
        self.gpus: dict[int, Gpu] = {}
        """By rank."""
        self.under_load: dict[str, UnderLoad] = {}
        self.faults: list[Finding] = []
        """Each of these is a reason to take its hosts out."""
        self.other_findings: list[Finding] = []
        self.checks: dict[str, Check] = {}
        self.without_floor: list[str] = []
        self._accelerators: dict[str, Accelerator | None] = {}
        self._is_finished = False

    @property
    def cuda(self) -> bool:
        return self.pool.executor.cuda

    @property
    def faulty_hosts(self) -> list[str]:
        return sorted({host for each in self.faults for host in each.hosts}, key=natural_order)

    def sound_hosts(self) -> list[str]:
        """The hosts in use that have no fault so far, in the order of their ranks. If all have one, all."""
        faulty = set(self.faulty_hosts)
        return [host for host in self.pool.ranks_of if host not in faulty] or list(self.pool.ranks_of)

    def slow_hosts(self) -> set[str]:
        """The hosts that a fault so far slows down, whether it is their own or the network's."""
        of_network = (each for each in self.other_findings if each.cause == "communication")
        return {host for each in (*self.faults, *of_network) for host in each.hosts}

    def labels(self, rank: int) -> Labels:
        return {"rank": rank, "host": self.pool.host_of(rank), "local_rank": self.pool.local_rank(rank)}

    def accelerator(self, rank: int) -> Accelerator | None:
        """The catalogue's entry for this rank's GPU."""
        if (gpu := self.gpus.get(rank)) is None:
            return None
        if gpu.name not in self._accelerators:
            plan = self.context.plan
            is_given = plan.accelerator and plan.accelerator.is_called(gpu.name)
            found = plan.accelerator if is_given else accelerators.of_device(plan.catalogue, gpu.name)
            self._accelerators[gpu.name] = found
        return self._accelerators[gpu.name]

    def given_floor(self, name: str) -> Floor | None:
        value = getattr(self.settings.targets, name, None)
        return Floor(value, f"targets.{name}") if value else None

    def catalogue_floor(self, name: str, rank: int) -> Floor | None:
        known = self.accelerator(rank)
        return known.floor(name) if known else None

    def device(self, rank: int) -> str:
        """Such as `GPU 3 of node7`. A host's GPUs are numbered by their local ranks."""
        host = self.pool.host_of(rank)
        return (
            f"GPU {self.pool.local_rank(rank)} of {host}"
            if self.cuda
            else f"the CPU of rank {rank} on {host}"
        )

    def errors_of_software(self, errors: Mapping[int, str]) -> tuple[set[int], list[str]]:
        """Find the ranks whose errors most hosts share, and no broken GPU would give. Return doubts too."""
        by_text = defaultdict(list)
        for rank, text in errors.items():
            by_text[text].append(rank)
        ranks, doubts = set[int](), []
        for text, own in by_text.items():
            hosts = list(dict.fromkeys(map(self.pool.host_of, own)))
            if not is_hardware_error(text) and len(hosts) > len(self.hosts) / 2:
                ranks.update(own)
                doubts.append(f"The devices of {name_all(hosts)} cannot be used: {text.rstrip('.')}.")
        return ranks, doubts

    def uuid_sentence(self, rank: int) -> str:
        """The end of a message about this rank's GPU, by which the report finds its serial number."""
        return f" Its UUID is GPU-{self.gpus[rank].uuid}." if self.cuda else ""

    def update_host(self, name: str, **fields: Any) -> None:
        """Change a host's record. `update_system` puts the records into the result."""
        self.hosts[name] = self.hosts[name].model_copy(update=fields)

    def update_system(self, **fields: Any) -> None:
        stored = self.context.stored
        stored.system = stored.system.model_copy(update={"hosts": list(self.hosts.values()), **fields})

    def unknown(self, name: str, message: str) -> None:
        self.context.record(Unknown(name=name, message=message))

    def not_covered(self, what: str) -> None:
        self.context.stored.not_covered.append(what)

    def conclude(
        self,
        check: CheckDef,
        reason: str,
        *,
        failed: object = False,
        doubts: Sequence[str] = (),
        **fields: Any,
    ) -> None:
        """Give a check its verdict. Each of `doubts` is a sentence on what keeps it from passing."""
        verdict: Verdict = "fail" if failed else "inconclusive" if doubts else "pass"
        for doubt in doubts:
            self.unknown(check.name, doubt)
        self.checks[check.name] = Check(name=check.name, verdict=verdict, reason=reason, **fields)

    def does_not_apply(self, check: CheckDef, reason: str) -> None:
        self.checks[check.name] = Check(name=check.name, verdict="skipped", reason=reason, requested=False)

    def require(self, check: CheckDef) -> None:
        if self.checks[check.name].verdict == "skipped":
            raise UnfinishedError(f"the check {check.name} did not")

    @contextlib.contextmanager
    def doing(self, *checks: CheckDef) -> Iterator[None]:
        """If the block cannot finish, those of these checks that have no verdict yet are skipped."""
        try:
            yield
        except UnfinishedError as error:
            for each in (each for each in checks if each.name not in self.checks):
                reason = f"it did not finish, because {error}"
                self.checks[each.name] = Check(name=each.name, verdict="skipped", reason=reason)

    def finish(self) -> None:
        """Look for hosts that have gone since the last job, and say what the verdict rests on."""
        self.pool.call_roll()
        self._is_finished, scope = True, self.context.stored.scope
        if not self.cuda:
            scope.append(f"Only CPUs{'' if self.context.plan.needs_every_host else ' and TCP'} were tested.")
        if self.without_floor:
            titles = name_all([*map(uncapitalized, self.without_floor)])
            scope.append(f"With no floor for {titles}, only uniformity was judged there.")

    def summary(self) -> Iterator[Summary]:
        faulty = self.faulty_hosts
        if (stored := self.context.stored).drain is not None:
            stored.drain = list(dict.fromkeys(map(self._node_of, faulty)))
        yield from (*self.faults, *self.other_findings)
        yield self._check_of_hosts(faulty)
        for each in (each for each in self._expected if each != HOSTS):
            yield self.checks.get(each.name) or Check(
                name=each.name, verdict="skipped", reason="it did not run"
            )

    def _check_of_hosts(self, faulty: Collection[str]) -> Check:
        count = plural(len({*self.hosts, *faulty}), "host")
        if not faulty:
            verdict: Verdict = "pass" if self._is_finished else "skipped"
            return Check(name=HOSTS.name, verdict=verdict, reason=f"no fault of a host was found on {count}")
        return Check(
            name=HOSTS.name,
            verdict="fail",
            headline=f"Take out {name_all(list(faulty))}",
            hosts=list(faulty),
            reason=f"{len(faulty):,} of {count} {'has a fault' if len(faulty) == 1 else 'have faults'}",
        )

    def _distrust_shared_nodes(self) -> None:
        """A launcher that hands its own environment to every host gives them all one node's name."""
        kernels = defaultdict(set)
        for slot in self.pool.slots:
            kernels[slot.host.node].add(slot.kernel)
        if any(node and len(own) > 1 for node, own in kernels.items()):
            for name in self.hosts:
                self.update_host(name, node=None, switch=None)
            self.update_system()
            self.context.warn("Several machines claim to be one node, so their host names are used instead.")

    def _node_of(self, host: str) -> str:
        return (self.hosts[host].node if host in self.hosts else None) or host.partition("@")[0]

    def _note_loss(self, host: str, evidence: str) -> None:
        message = f"Host {host} stopped working, and the run went on without it: {evidence.rstrip('.')}."
        self.faults.append(Finding(kind="host_lost", subject=f"host {host}", hosts=[host], message=message))
