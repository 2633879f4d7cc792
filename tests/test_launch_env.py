"""What follows from a launcher's variables, before any process is started."""

import os
import sys
from pathlib import Path

import pytest

from trainmark import UsageError
from trainmark.cluster.launchers.absent import hosts_in_command
from trainmark.core.host_lists import expand, listed_hosts
from trainmark.core.launch_env import find_launch_env, trainer_joins, why_alone, why_trainer_is_alone

SLURM = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[07-08]"
ONE_TASK = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1"
SHELL = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1 SLURM_PTY_PORT=4000"
TORCHRUN = "TORCHELASTIC_RUN_ID=a RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4"
MASTER = "MASTER_ADDR=job-master-0 MASTER_PORT=23456"


def variables(text):
    return dict(each.split("=") for each in text.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{SLURM} {TORCHRUN} GROUP_WORLD_SIZE=2", ("torchrun", 5, 8, False)),
        (f"{SLURM} PMI_RANK=1 PMI_SIZE=2 PMIX_RANK=1 PALS_RANKID=1", ("Slurm", 1, 2, False)),
        (f"{SLURM} SLURM_PTY_PORT=4000", ("Slurm", 1, 2, False)),
        (f"{SHELL} {TORCHRUN}", ("torchrun", 5, 8, False)),
        (f"{ONE_TASK} RANK=1 WORLD_SIZE=2 {MASTER}", ("RANK and WORLD_SIZE", 1, 2, False)),
        (f"{SLURM} FLUX_TASK_RANK=2 FLUX_JOB_SIZE=3 FLUX_JOB_NNODES=1 PMI_RANK=2", ("Flux", 2, 3, True)),
        ("JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=6 JSM_NAMESPACE_LOCAL_SIZE=6", ("jsrun", 0, 6, True)),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_SIZE=2", ("MVAPICH", 1, 4, False)),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2 I_MPI_ROOT=/opt", ("MPICH", 1, 2, True)),
        ("PALS_RANKID=1 PALS_LOCAL_SIZE=2 PMIX_RANK=1 WORLD_SIZE=2", ("PALS", 1, 2, True)),
        ("ALPS_APP_PE=3 WORLD_SIZE=4", ("ALPS", 3, 4, False)),
        ("PMIX_RANK=0 WORLD_SIZE=4", ("PMIx", 0, 4, False)),
        (
            f"RANK=1 WORLD_SIZE=2 PET_NNODES=2 PET_NPROC_PER_NODE=auto {MASTER}",
            ("RANK and WORLD_SIZE", 1, 2, False),
        ),
    ],
)
def test_the_innermost_launcher_counts(text, expected):
    found = find_launch_env(variables(text))
    assert (found.kind, found.rank, found.size, found.on_one_host) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=2 PMIX_RANK=0", "PALS_RANKID=0 .* set WORLD_SIZE"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=4 WORLD_SIZE=2", "WORLD_SIZE=2, but PALS started 4"),
        ("PMIX_RANK=1", "PMIX_RANK=1 .* set WORLD_SIZE"),
        ("ALPS_APP_PE=2", "ALPS_APP_PE=2 .* set WORLD_SIZE"),
        (f"RANK=1 {MASTER}", "RANK=1 .* set WORLD_SIZE"),
        ("RANK=0 WORLD_SIZE=2", "do not say where rank 0 is"),
        (f"RANK=2 WORLD_SIZE=2 {MASTER}", "RANK must be from 0 to 1"),
        (f"RANK=1 WORLD_SIZE=1 {MASTER}", "rank 1 in a job of 1 rank"),
        (f"RANK=$(INDEX) WORLD_SIZE=2 {MASTER}", r"RANK=\$\(INDEX\): must be a whole number"),
        (f"RANK=0 WORLD_SIZE=2.0 {MASTER}", "WORLD_SIZE=2.0: must be a whole number"),
        (f"RANK=0 WORLD_SIZE=0 {MASTER}", "WORLD_SIZE=0: a world size"),
        (f"RANK=0 WORLD_SIZE=2 {MASTER} MASTER_PORT=tcp://a:1", "is not a port"),
        (
            f"RANK=0 WORLD_SIZE=16 PET_NNODES=2 PET_NPROC_PER_NODE=8 {MASTER}",
            "several ranks in each pod.*torchrun",
        ),
        (f"RANK=0 WORLD_SIZE=16 PET_NPROC_PER_NODE=8 {MASTER}", "several ranks in each pod.*torchrun"),
        ("PET_NNODES=1:4 PET_RDZV_ENDPOINT=job-worker-0:23456", "PET_NNODES=1:4 .* torchrun"),
        ("PET_NNODES=2 PET_NODE_RANK=0 PET_MASTER_ADDR=a", "PET_NNODES=2 .* torchrun"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(text, message):
    given = variables(text)
    has_torchs = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= given.keys()
    for ask in [find_launch_env, trainer_joins] if has_torchs else [find_launch_env]:
        with pytest.raises(UsageError, match=message):
            ask(given)
    assert has_torchs or (not trainer_joins(given) and "trains alone" in why_trainer_is_alone(given))
    assert "apart from the launcher's other ranks" in why_alone(variables(text))


def test_a_torchrun_of_its_own_on_each_node_is_a_split():
    with pytest.raises(UsageError, match=r"split: torchrun was started 2 times.*--nnodes 2"):
        find_launch_env(variables(f"{SLURM} {TORCHRUN} RANK=0 WORLD_SIZE=1 GROUP_WORLD_SIZE=1"))


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (f"{SHELL} PMI_RANK=0 PMI_SIZE=4 PMIX_RANK=0", "interactive shell"),
        (
            "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_NODELIST=a[1-4]",
            "one of the 4 hosts in SLURM_JOB_NODELIST",
        ),
        (f"{ONE_TASK} SLURM_PTY_PORT=1 SLURM_STEP_NODELIST=a SLURM_JOB_NODELIST=a,b", "one of the 2 hosts"),
        ("PMIX_RANK=0", "PMIX_RANK is set"),
        (f"WORLD_SIZE=2 {MASTER}", "RANK is not set"),
        ("HOROVOD_RANK=0 HOROVOD_SIZE=2", "HOROVOD_RANK"),
        ("SOME_MPI_RANK=3", "SOME_MPI_RANK"),
        ("", None),
        ("LORA_RANK=16 PET_NNODES=1", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_NODELIST=a1", None),
        (f"{ONE_TASK} PMIX_RANK=0", None),
        (f"{SLURM} OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0", None),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=1 WORLD_SIZE=1", None),
    ],
)
def test_a_process_that_is_alone_says_so_if_it_may_have_peers(text, warning):
    assert find_launch_env(variables(text)) is None and not trainer_joins(variables(text))
    said = why_alone(variables(text))
    assert warning in said if warning else said is None


def test_pythons_prompt_under_srun_is_a_shell_too(monkeypatch):
    task = variables(f"{SHELL} SLURM_TASK_PID={os.getpid()}")
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert not trainer_joins(task) and "interactive shell" in why_alone(task)


def test_a_trainer_joins_only_by_torchs_variables():
    assert trainer_joins(variables(f"{SLURM} RANK=1 WORLD_SIZE=2 {MASTER}"))
    for text, kind in ((f"{SLURM} {MASTER}", "Slurm"), ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2", "MPICH")):
        warning = why_trainer_is_alone(variables(text))
        assert not trainer_joins(variables(text))
        assert all(each in warning for each in (kind, "MASTER_ADDR", "torchrun", "WORLD_SIZE=1"))
        assert why_trainer_is_alone(variables(f"{text} WORLD_SIZE=1")) is None
    for wrong, message in (("MASTER_ADDR=a:1", "belongs in MASTER_PORT"), ("MASTER_PORT=0", "is not a port")):
        with pytest.raises(UsageError, match=message):
            trainer_joins(variables(f"RANK=0 WORLD_SIZE=2 {MASTER} {wrong}"))


@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        ("a,b", "a b"),
        ("gpu[08-10,12],cpu1", "gpu08 gpu09 gpu10 gpu12 cpu1"),
        ("r[2,4]n[9-10].x,b", "r2n9.x r2n10.x r4n9.x r4n10.x b"),
    ],
)
def test_slurms_node_lists_are_expanded(nodes, names):
    assert expand(nodes) == names.split()


def test_a_host_file_lists_each_host_once():
    Path("nodes").write_text("# two hosts\na.example slots=4\na.example\n\n  b:8\n")
    assert listed_hosts({"PBS_NODEFILE": "nodes"}) == ("PBS_NODEFILE", ["a.example", "b"])
    assert listed_hosts({"PBS_NODEFILE": "missing"}) is None


@pytest.mark.parametrize(
    "command", ["--host a:2,b:2 -n 4 sh x", "-hosts a 2 b 2 sh x", "-H a sh : -H b sh", "-n 4 -f nodes sh x"]
)
def test_the_hosts_in_the_arguments_of_mpiexec(command, tmp_path):
    Path("nodes").write_text("a:2\nb:2\n")
    assert list(hosts_in_command(["mpiexec", *command.split()], tmp_path)) == ["a", "b"]
