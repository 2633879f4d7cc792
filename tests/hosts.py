"""Several hosts on this machine, each with its own network, name, monotonic clock and working folder."""

import contextlib
import itertools
import os
import shlex
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest
from support import program, require_containment, signal_all, wait_for

_SLURM = """ClusterName=test
SlurmctldHost={first}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/ctld.log
SlurmdLogFile={folder}/%n.log
NodeName={names} CPUs=2 State=UNKNOWN
PartitionName=all Nodes=ALL Default=YES State=UP
"""
_ports = itertools.count(29600)


class Hosts:
    """Each rail is a switch, on which they all hang. `own` is a folder that each has to itself."""

    def __init__(self, folder, count, rails=1):
        self._rails = rails
        self.folder, self.own, self.shared = folder, folder / "own", folder / "shared"
        self.names = [f"node{number}" for number in range(count)]
        self.addresses = [f"10.77.0.{number + 1}" for number in range(count)]
        self._processes, self._holders = [], []

    def __enter__(self):
        require_containment()
        for name in ("ip", "tc", "unshare", "nsenter"):
            program(name)
        if not Path("/proc/self/ns/time").exists():
            pytest.skip("needs time namespaces, which came with Linux 5.6")
        with contextlib.ExitStack() as stack:
            stack.push(self)
            self._build()
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self._holders.clear()
        for process in reversed(self._processes):
            with contextlib.suppress(psutil.Error):
                signal_all([process, *psutil.Process(process.pid).children(recursive=True)])
            process.communicate()

    def _build(self):
        self.own.mkdir()
        self.shared.mkdir()
        pairs = [("127.0.0.1", "localhost"), *zip(self.addresses, self.names, strict=True)]
        lines = (f"{address} {name}\n::ffff:{address} {name}\n" for address, name in pairs)
        (self.folder / "hosts").write_text("".join(lines))
        self._holders = [self._hold(1000 * number) for number in range(len(self.names) + 1)]
        for rail in range(self._rails):
            self.shell(-1, f"ip link add switch{rail} type bridge; ip link set switch{rail} up")
            for number, name in enumerate(self.names):
                self.shell(
                    -1,
                    f"ip link add {name}-{rail} type veth peer name eth{rail} netns {self._pid(number)}; "
                    f"ip link set {name}-{rail} master switch{rail} up",
                )
                address = f"10.77.{rail}.{number + 1}/24"
                self.shell(number, f"ip addr add {address} dev eth{rail}; ip link set eth{rail} up")
        for number, name in enumerate(self.names):
            self.shell(
                number,
                f"hostname {name}; ip link set lo up; mount -t tmpfs tmpfs {self.own}; "
                f"mount --bind {self.folder}/hosts /etc/hosts",
            )
        # Stands in for ssh, which takes options, a host and a command for its shell.
        cases = "".join(
            f'{name}) exec {shlex.join(self.on(number))} sh -c "$*";; '
            for number, name in enumerate(self.names)
        )
        self.ssh = self.folder / "remote"
        self.ssh.write_text(
            f'#!/bin/sh\nwhile [ "${{1#-}}" != "$1" ]; do shift; done\nh=$1; shift\ncase $h in {cases}esac\n'
        )
        self.ssh.chmod(0o755)

    def _hold(self, clock_offset_s):
        """Start a process that keeps a set of namespaces alive until its input closes."""
        command = ["unshare", "-n", "-u", "-m", "-T", f"--monotonic={clock_offset_s}"]
        holder = subprocess.Popen([*command, "sh", "-c", "echo; read _"], stdin=PIPE, stdout=PIPE)
        self._processes.append(holder)
        assert holder.stdout.readline(), "unshare failed"
        return holder

    def _pid(self, number):
        """A holder is our own child, and only `__exit__` reaps it, so no other process can have its pid."""
        assert self._holders[number].returncode is None
        return self._holders[number].pid

    def on(self, number, folder=None):
        """The words that run a command on a host. The last one is the switch."""
        pid = self._pid(number)
        namespaces = ["-n", "-u", "-m", f"--time=/proc/{pid}/ns/time_for_children"]
        return ["nsenter", "-t", str(pid), *namespaces, "env", "-C", str(folder or self.own)]

    def shell(self, number, script):
        subprocess.run([*self.on(number), "sh", "-ec", script], check=True)

    def path(self, number, name=""):
        """Of a file in a host's own folder."""
        return Path(f"/proc/{self._pid(number)}/root{self.own}", name)

    def shape(self, number, rate, towards=None, rail=0, burst="64kb"):
        """Limit all that a host sends, or what it sends to one other. No rate lifts the limit."""
        device = f"dev eth{rail}"
        self.shell(number, f"tc qdisc del {device} root 2>/dev/null || true")
        bucket = f"tbf rate {rate} burst {burst} latency 50ms"
        if rate and towards is None:
            self.shell(number, f"tc qdisc add {device} root {bucket}")
        elif rate:
            self.shell(
                number,
                f"tc qdisc add {device} root handle 1: htb; "
                f"tc class add {device} parent 1: classid 1:1 htb rate {rate} quantum 65536; "
                f"tc filter add {device} parent 1: u32 match ip dst 10.77.{rail}.{towards + 1} flowid 1:1",
            )

    def sent_bytes(self, number):
        """What the kernel has counted leaving a host."""
        lines = Path(f"/proc/{self._pid(number)}/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[8]) for line in lines if line.strip().startswith("eth0:"))

    def torchrun(self, counts, *options, static=True):
        """For each host, the words that start `counts[host]` ranks of trainmark there."""
        port, words = next(_ports), []
        for number, count in enumerate(counts):
            meeting = [f"--node-rank={number}", f"--master-addr={self.names[0]}", f"--master-port={port}"]
            if not static:
                meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={self.names[0]}:{port}", "--rdzv-id=job"]
            launcher = [program("torchrun"), f"--nnodes={len(counts)}", f"--nproc-per-node={count}"]
            words.append([*self.on(number), *launcher, *meeting, *options, "-m", "trainmark"])
        return words

    def by_hand(self, numbers, size=None):
        """For each rank, the words that start it on its host with no launcher."""
        shared = [f"WORLD_SIZE={size or len(numbers)}", "MASTER_ADDR=node0", f"MASTER_PORT={next(_ports)}"]
        return [
            [*self.on(number), f"RANK={rank}", *shared, sys.executable, "-m", "trainmark"]
            for rank, number in enumerate(numbers)
        ]

    def mpich(self, hosts, count):
        launcher = ["-launcher", "rsh", "-launcher-exec", self.ssh, "-hosts", hosts, "-n", count]
        return [*self.on(0), program("mpiexec.hydra"), *launcher]

    def open_mpi(self, hosts, count):
        launcher = ["--allow-run-as-root", "--mca", "plm_rsh_agent", self.ssh, "--bind-to", "none"]
        return [*self.on(0), program("mpiexec.openmpi"), *launcher, "--host", hosts, "-n", count]

    def slurm(self, count, topology=None):
        """Starts its daemons on the first hosts, and returns the words that run its commands."""
        (folder := self.folder / "slurm").mkdir()
        names = ",".join(self.names[:count])
        settings = _SLURM.format(first=self.names[0], folder=folder, names=names)
        (folder / "slurm.conf").write_text(settings + ("TopologyPlugin=topology/tree\n" if topology else ""))
        if topology:
            (folder / "topology.conf").write_text(topology)
        # contained.sh hides the cgroups. slurmd ends if it must detect their version, though it uses none.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        setting = f"SLURM_CONF={folder}/slurm.conf"
        for number, daemon in ((0, "slurmctld"), *((number, "slurmd") for number in range(count))):
            command = [*self.on(number), setting, program(daemon), "-D"]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self._processes.append(subprocess.Popen(command, **quiet, env={"PATH": os.environ["PATH"]}))
        ask = [*self.on(0), setting, program("sinfo"), "-hN", "-o", "%t"]
        wait_for(lambda: subprocess.run(ask, capture_output=True, check=False).stdout.count(b"idle") == count)
        return [*self.on(0), setting]
