"""Launches that starve or confine a GPU's rank, with stand-ins for the GPUs."""

import os
import sys
from dataclasses import dataclass, replace

import pytest
from support import ROOT, program

import trainmark
from trainmark import UsageError, doctor
from trainmark.cluster import gpu_discovery
from trainmark.cluster.base import Cluster
from trainmark.cluster.host import facts
from trainmark.core.result import Gpu, Host
from trainmark.runner.fit import fit_device, fit_sizes, notes_on_cpus
from trainmark.runner.plan import plan_benchmarks


def cluster_of(cpus=({0, 1}, {2, 3}), visible=("0,1", "0,1"), quota=8):
    """One host with two ranks."""
    own = replace(Cluster().slots(1)[0], host=Host(name="gpu07", ranks=0), quota_cores=quota)
    slots = [
        replace(own, cpus=frozenset(bound), tuning_variables={"CUDA_VISIBLE_DEVICES": devices})
        for bound, devices in zip(cpus, visible, strict=True)
    ]
    cluster = Cluster()
    cluster.slots = lambda ranks: slots[:ranks]
    return cluster


@pytest.mark.parametrize(
    ("cpus", "quota", "device", "warns"),
    [
        (({0}, {1, 2, 3}), 8, "cuda", True),
        (({0, 1}, {0, 1}), 8, "cuda", True),
        (({0, 1}, {2, 3}), 2, "cuda", True),
        (({0, 1}, {2, 3}), 8, "cuda", False),
        (({0}, {1}), 8, "emulated", False),
    ],
)
def test_too_few_cpus_for_a_gpus_rank_are_warned_of(cpus, quota, device, warns):
    plan = plan_benchmarks(["memory"], {"ranks": 2, "device": device}, None, quick=False)
    notes = list(notes_on_cpus(plan, cluster_of(cpus, quota=quota)))
    assert ["gpu07" in each and "--cpus-per-task" in each for each in notes] == ([True] if warns else [])


def test_more_ranks_are_not_the_whole_advice_on_one_gpu():
    plan = fit_sizes(plan_benchmarks(["links"], {}, None, quick=False), Cluster(), 1)
    with pytest.raises(UsageError, match="use -n 2 or more, and with only 1 GPU, device cpu or emulated"):
        fit_device(plan, 1)


@pytest.mark.ranks
def test_a_run_on_gpus_under_mpiexec_records_that_it_was_short_of_cpus(start):
    launcher = [program("taskset"), "-c", facts.usable_cpus()[0], program("mpiexec.hydra"), "-n", 2]
    asked = ["run", "collectives", "ops=all_reduce", "max_size=64", "steps=3", "--exit-zero", "-o", "out"]
    stand_in = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests/gpu_stand_in"), *sys.path])}
    done = start(*launcher, program("trainmark"), *asked, "--no-report", python=False, env=stand_in).finish()
    result = trainmark.load("out")
    assert (result.status, result.system.device) == ("complete", "cuda"), done.err
    assert "fewer than 2 CPUs" in " ".join(done.out.split()) and "--gpus-per-node" not in str(result.warnings)


@dataclass
class Finds:
    """Stands in for the job in which each rank looks for its GPU."""

    cluster: Cluster
    seen: list
    cuda: bool = True
    group: bool = True

    def run(self, _function, ranks):
        return self.seen[:ranks]


@pytest.mark.parametrize(
    ("visible", "indices", "confined"),
    [(("0", "0"), (0, 0), True), (("0", "1"), (0, 0), False), (("0,1", "0,1"), (0, 1), False)],
    ids=["ConstrainDevices", "only CUDA_VISIBLE_DEVICES", "--gpus-per-node"],
)
def test_ranks_that_cannot_open_their_neighbours_gpus_get_a_note(visible, indices, confined):
    seen = [
        (Gpu(index=index, name="H100", memory_bytes=1, uuid=f"GPU-{rank}"), max(indices) + 1)
        for rank, index in enumerate(indices)
    ]
    cluster = cluster_of(visible=visible)
    gpus, notes = gpu_discovery.discover(Finds(cluster, seen), 2, needed=True)
    assert len(gpus) == 2 and notes == ([cluster.nccl_advice] if confined else [])
    assert ("--gpus-per-node" in cluster.nccl_advice) == confined


@pytest.mark.parametrize(
    ("variables", "gpus", "state", "said"),
    [
        ({"SLURM_JOB_ID": "7"}, 0, "note", "step has no GPU"),
        ({"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0,1"}, 0, "note", "step has no GPU"),
        ({"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "NoDevFiles"}, 0, "note", "step has no GPU"),
        ({"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "8"}, 0, "problem", "Install a build"),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, 0, "note", "CUDA_VISIBLE_DEVICES hides"),
        ({}, 0, "problem", "Install a build"),
        ({}, 8, "note", "--cpus-per-task"),
        ({}, 2, "ok", "2 GPUs"),
    ],
)
def test_doctor_says_why_a_host_with_a_driver_has_no_gpu(monkeypatch, tmp_path, variables, gpus, state, said):
    monkeypatch.setattr(doctor.os, "environ", variables)
    monkeypatch.setattr(doctor, "_NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(facts, "cores", lambda: 4)
    found = doctor._devices(gpus, "2.11")
    assert found.state == state and said in f"{found.message} {found.remedy}"
    assert ("Install" in found.remedy) == (state == "problem")
