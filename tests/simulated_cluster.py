"""A cluster of GPU hosts on a simulated clock. Only the ranks' and the node agents' answers are made up.

`accept` plans its jobs, judges their answers and writes its result as it does on a real cluster.
"""

import contextlib
import dataclasses
import math
import random
from collections import Counter
from unittest import mock

from trainmark.analysis.hardware import GpuState, GpuUnderLoad, Hardware, PcieLink, Port, UnderLoad
from trainmark.benchmarks.accept import group_timing, training
from trainmark.benchmarks.collectives.operations import bus_factor
from trainmark.benchmarks.common import host_pool
from trainmark.benchmarks.common.link_analysis import LinkTimes, behind_the_best
from trainmark.benchmarks.health import installation, load
from trainmark.cluster.base import Cluster, HostError
from trainmark.cluster.channel import Heartbeat
from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.node_agent import NodeAgent
from trainmark.core.errors import RankError
from trainmark.core.result import Gpu
from trainmark.runner.execute import execute
from trainmark.runner.plan import plan_command
from trainmark.runner.recorder import Recorder

H100 = "NVIDIA H100 80GB HBM3"
RATES = {"gemm": 700e12, "memory_bandwidth": 2.9e12, "host_to_device": 55e9, "device_to_host": 55e9}
NVLINK, RAIL, HOST_BUS, BUS = 340e9, 48e9, 470e9, 380e9
STEP_S, COMPUTE_S, GRADIENT_BYTES = 0.12, 0.1, 1.5e9
# These times are assumed. They make 22 s for a job of 8,192 ranks to start, and 48 s if it starts NCCL too.
IMPORT_S, START_S, START_S_PER_RANK, NCCL_S, NCCL_S_PER_RANK = 20.0, 1.5, 0.0025, 1.5, 0.003
DIRECTION_S, GROUP_S, LATENCIES_S = 0.12, 2.0, [3e-5] * 20


class SimulatedCluster(Cluster):
    """A test plants a fault by setting one of the attributes that `__init__` documents."""

    launcher = "Slurm"

    def __init__(self, hosts, gpus=8, *, per_switch=None, node=None, noise=0.01, seed=0):
        super().__init__()
        self.size, self.gpus, self.noise, self._random = hosts * gpus, gpus, noise, random.Random(seed)
        self.names = [f"node{number}" for number in range(hosts)]
        self.device_share = lambda rank, name: 1
        """The fraction of RATES[name] that a rank's GPU gives. The next two are alike."""
        self.link_share = lambda source, target: 1
        self.group_share = lambda hosts: 1
        self.collisions = 0.0
        """The chance that a link has half its rate when every rank of the cluster is timed at once."""
        self.gpu_names, self.gpu_counts, self.digests, self.ports_down = {}, {}, {}, {}
        """These are by the number of the host, except `digests`, which is by rank."""
        self.dies_in = {}
        """The name of a job's function, and the number of the host that dies in it."""
        self.now, self.jobs, self.dead, self._imported = 0.0, Counter(), set(), set()
        own, self._slots = self.agent.describe(), []
        for number, name in enumerate(self.names):
            switch = per_switch and f"leaf{number // per_switch}"
            host = own.host.model_copy(
                update={"name": name, "switch": switch, "node": node, "rdma_ports": ["mlx5_0:1"]}
            )
            slot = dataclasses.replace(own, host=host, kernel=name, cpus=frozenset(range(96)), quota_cores=96)
            self._slots += [slot] * gpus

    def accept(self, out=None, overwrite=False, **settings):
        def run_each(executor, function, args):
            return self._run(executor, function, dict(zip(executor.cluster._ranks, args, strict=True)))

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(JobExecutor, "run_each", run_each))
            stack.enter_context(mock.patch.object(host_pool.HostPool, "now", lambda _: self.time()))
            stack.enter_context(mock.patch.object(host_pool, "_SIGNAL_GRACE_S", 0))
            return execute(
                plan_command("accept", settings, None, quick=False), self, Recorder(out, overwrite)
            )

    def time(self):
        """The simulated time. A benchmark adds the real time that the supervisor takes."""
        return self.now

    def slots(self, ranks):
        return self._slots[:ranks]

    def ask(self, ranks, method, *args):
        if dead := [self.names[rank // self.gpus] for rank in ranks if rank // self.gpus in self.dead]:
            raise HostError("it is gone", dead)
        self.now += 2.0 if method is NodeAgent.call else 0.1
        return [self._hardware(rank // self.gpus) if method is NodeAgent.call else 0 for rank in ranks]

    def ask_reachable(self, ranks, method, *args):
        return {rank: 0 for rank in ranks if rank // self.gpus not in self.dead}

    def _uuids(self, host):
        return [f"{host:08x}-0000-0000-0000-{local:012x}" for local in range(self._count(host))]

    def _count(self, host):
        return self.gpu_counts.get(host, self.gpus)

    def _hardware(self, host):
        link = PcieLink(16, 5, 16, 5)
        counts = dict.fromkeys(("corrected_errors", "uncorrected_errors", "pcie_replays"), 0)
        gpus = [
            GpuState(
                f"gpu{local}",
                model=self.gpu_names.get(host, H100),
                uuid=f"GPU-{uuid}",
                torch_uuids=(uuid,),
                serial=f"165{host:06}{local:04}",
                vbios="96.00.74.00.01",
                pcie=link,
                active_links=18,
                **counts,
            )
            for local, uuid in enumerate(self._uuids(host))
        ]
        ports = [
            Port(
                f"mlx5_{local}:1",
                "DOWN" if self.ports_down.get(host) == local else "ACTIVE",
                bytes_per_s=50e9,
                link_layer="InfiniBand",
                errors={"symbol_error": 0},
                model="MT4129",
                firmware="28.39.1002",
                guid=f"946d:ae03:{host:04x}:{local:04x}",
                pcie=link,
            )
            for local in range(self.gpus)
        ]
        return Hardware(tuple(gpus), tuple(ports), f"SN{host:06}", {"nvidia": "570.86.15"}, ())

    def _noisy(self, value):
        return value / (1 + self._random.expovariate(1 / self.noise))

    def _run(self, executor, function, args):
        name, ranks = function.__name__, list(args)
        self.jobs[name] += 1
        self.now += START_S + START_S_PER_RANK * len(ranks)
        if executor.group and executor.collectives:
            self.now += NCCL_S + NCCL_S_PER_RANK * len(ranks)
        if (libraries := name == "train") not in self._imported:
            self._imported.add(libraries)
            self.now += IMPORT_S
        self.dead.update([self.dies_in.pop(name)] if name in self.dies_in else [])
        if lost := [index for index, rank in enumerate(ranks) if rank // self.gpus in self.dead]:
            raise RankError(lost[0], "running", "its host has dropped the connection", lost=True)
        values = getattr(self, f"_{name}")(args)
        executor.on_heartbeat(Heartbeat())
        return values

    def _look(self, args):
        found = []
        for host, local in (divmod(rank, self.gpus) for rank in args):
            uuids, name = self._uuids(host), self.gpu_names.get(host, H100)
            gpu = uuids and Gpu(index=local, name=name, memory_bytes=80 << 30, uuid=uuids[local % len(uuids)])
            found.append(installation.Seen(len(uuids), gpu or None))
        return found

    def _load_device(self, args):
        self.now += 2 + next(iter(args.values()))[0].seconds
        watched = UnderLoad(tuple(GpuUnderLoad(f"gpu{n}", 100, 0, (), 70, 16, 5) for n in range(self.gpus)))
        return [
            load.Measured(
                {name: self._noisy(rate * self.device_share(rank, name)) for name, rate in RATES.items()},
                digest=self.digests.get(rank, "usual"),
                under_load=watched if own.watched_gpus else None,
            )
            for rank, (own,) in args.items()
        ]

    def _time_stages(self, args):
        ranks, found = list(args), [[] for _ in args]
        stages, messages, _, seconds, may_end_after = args[ranks[0]]
        deadline = self.now + seconds

        def run_stage(number, wanted=None):
            own = [(index, pair) for index, rank in enumerate(ranks) for pair in args[rank][0][number]]
            pairs = [
                pair for index, pair in own if pair[0] == index and (not wanted or pair in wanted[index])
            ]
            for source, target in pairs:
                ends = ranks[source], ranks[target]
                is_inside = ends[0] // self.gpus == ends[1] // self.gpus
                rate = (NVLINK if is_inside else RAIL) * self.link_share(*ends)
                collides = not is_inside and self._random.random() < self.collisions * len(pairs) / self.size
                times_s = [(1 + collides) / self._noisy(rate) for _ in range(3)]
                found[source].append(((source, target), LinkTimes(times_s, LATENCIES_S)))
            self.now += DIRECTION_S * min(2, len(pairs))

        for done in range(len(stages)):
            run_stage(done)
            if done in may_end_after and self.now >= deadline:
                break
        for _ in range(messages.repeats):
            wanted = list(map(behind_the_best, found))
            for number in range(done + 1):
                run_stage(number, wanted)
        return found

    def _time_groups(self, args):
        ranks, (steps, most_bytes, _) = list(args), next(iter(args.values()))
        found = [[None] * len(steps) for _ in ranks]
        for number, step in enumerate(steps):
            self.now += GROUP_S + NCCL_S_PER_RANK * len(step.groups[0]) / 4
            for members in step.groups:
                hosts = {ranks[index] // self.gpus for index in members}
                rate = self._noisy((BUS if len(hosts) > 1 else HOST_BUS) * self.group_share(hosts))
                seconds = most_bytes * bus_factor(step.operation, len(members)) / rate
                for index in members:
                    found[index][number] = group_timing.Timed(most_bytes, most_bytes, seconds, 0)
        return [(own, {"P2P", "NET/IB"}) for own in found]

    def _train(self, args):
        count = max(3, min(50, math.ceil(next(iter(args.values()))[1] / STEP_S)))
        self.now += 5 + count * STEP_S
        return [training.Steps([STEP_S] * count, COMPUTE_S, GRADIENT_BYTES, (10.4, 7.0)) for _ in args]
