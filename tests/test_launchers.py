"""The same commands on two hosts under each real launcher. Their clocks differ, and only data is shared."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import psutil
import pytest
from hosts import Hosts
from support import ROOT, TINY_WORDS, program, signal_all, wait_for
from workloads import checkpoint_settings, words

import trainmark

pytestmark = pytest.mark.root

VALIDATE = ["validate", *TINY_WORDS, "duration=100ms", "--exit-zero"]
IO = ["io", "default", "reader.data_loader=synthetic", "workflow.generate_data=false", "train.epochs=1"]
IO += ["train.computation_time=0", "evaluation.eval_time=0", "--exit-zero"]
ON_PATH = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
# sbatch --wait looks only every half minute.
SUBMIT = 'sbatch -N2 -o job.log "$0" "$@"; while squeue -h | grep -q .; do sleep 0.2; done; cat job.log >&2'
_names = (f"out{number}" for number in range(1000))


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("launchers"), 2) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def slurm(hosts):
    return hosts.slurm(2)


@pytest.fixture
def launch(start, hosts):
    """Runs a command as each of `launchers` starts it, and gives them, and the result on the first host."""

    def launch(launchers, *words, code=0, **options):
        out = next(_names)
        started = [
            start(*each, *words, "-o", out, python=False, env=ON_PATH, **options) for each in launchers
        ]
        said = "".join(each.finish().err for each in started)
        assert [each.code for each in started] == [code] * len(started), said
        assert not hosts.path(1, out).exists()
        return said, trainmark.load(hosts.path(0, out)) if hosts.path(0, out).exists() else None

    return launch


@pytest.fixture
def under(request, hosts):
    """Words for two ranks, or for three of which the launcher deals two to the first host."""
    tool = program("trainmark")
    return {
        "torchrun": lambda: hosts.torchrun([1, 1]),
        "MPICH": lambda: [[*hosts.mpich("node0,node1", 3), tool]],
        "Open MPI": lambda: [[*hosts.open_mpi("node0,node1", 2), tool]],
        "Slurm": lambda: [
            [*request.getfixturevalue("slurm"), "sh", "-ec", SUBMIT, ROOT / "examples/slurm.sbatch"]
        ],
    }


def layout(result):
    return [(each.name, each.ranks, each.interface) for each in result.system.hosts]


@pytest.mark.parametrize("launcher", ["MPICH", "Open MPI", "Slurm"])
def test_validate_completes_and_skips_recovery(launch, under, launcher):
    said, result = launch(under[launcher](), *VALIDATE)
    first = 2 if launcher == "MPICH" else 1
    assert (result.status, result.system.launcher) == ("complete", launcher) and "Traceback" not in said
    assert layout(result) == [("node0", first, "eth0"), ("node1", 1, "eth0")]
    assert [each.labels["ranks"] for each in result.select("memory_imbalance")] == [2, 3][:first]
    assert result.check("gradients_correct").verdict == "pass" and result.verdict != "pass"
    check = result.check("recovery_time")
    assert check.verdict == "skipped" and "cannot restart" in check.reason
    assert any("numbered anew" in each for each in result.warnings) == (launcher == "MPICH")
    assert {each.labels["host"] for each in result.select("host_memory_used")} == {"node0", "node1"}


@pytest.mark.parametrize("launcher", ["torchrun", "MPICH", "Open MPI", "Slurm"])
def test_io_completes(launch, under, hosts, launcher):
    asked = words(
        generate=True, files=12, size="64KiB", folder=hosts.shared / launcher, verify=True, epochs=2
    )
    _, result = launch(under[launcher](), *asked)
    ranks = result.settings["ranks"]
    assert len(result.system.hosts) == 2 and ranks == (3 if launcher == "MPICH" else 2)
    assert result.metric("samples", phase="train", epoch=2).value == 12
    # Taken across the hosts' clocks as they stand, the time would be 1,000 s.
    assert result.metric("generated_bytes").value / result.metric("generate_bandwidth").value < 60


def test_a_rank_killed_on_the_second_host_is_recovered_by_torchrun(launch, hosts):
    script = [ROOT / "examples/torchrun.sh", 2, "node0"]
    launchers = [[*hosts.on(number), "RANKS=1", "RESTARTS=1", *script] for number in (0, 1)]
    said, result = launch(launchers, *VALIDATE)
    assert result.status == "complete" and said.count("exitcode: 75") >= 1
    recovery = result.metric("recovery_time", ranks=2, failed="1")
    phases = [each.value for each in result.select("recovery_phase_time")]
    assert 1 < recovery.value < 30 and min(phases) >= 0 and sum(phases) == pytest.approx(recovery.value)
    assert result.check("recovered_state").verdict == "pass"
    assert len(result.select("scaling_efficiency")) == len(result.select("throughput_drift")) == 1
    assert sorted(each.name for each in hosts.path(0, result.folder.name).iterdir()) == [
        "report.html",
        "result.json",
        "samples.jsonl",
    ]


def test_a_run_resumes_when_one_of_torchruns_own_processes_is_killed(start, hosts):
    asked = ["run", "memory", "sustained", *TINY_WORDS, "duration=2s", "--exit-zero", "-o", "killed"]
    first, second = (
        start(*each, *asked, python=False) for each in hosts.torchrun([1, 1], "--max-restarts=1")
    )
    saved = hosts.path(0, "killed")
    wait_for(lambda: (saved / "result.json").exists() and trainmark.load(saved).select("host_cpu_busy"))
    wait_for(lambda: len(psutil.Process(second.process.pid).children(recursive=True)) > 2)
    psutil.Process(second.process.pid).children()[0].kill()
    assert (first.finish().code, second.finish().code) == (0, 0), first.err
    result = trainmark.load(saved)
    assert result.status == "complete" and len(result.select("memory_imbalance")) == 1
    assert any("restarted during sustained" in each for each in result.warnings) and result.select(
        "throughput"
    )


def test_torchrun_does_not_repeat_a_run_that_has_ended(launch, hosts):
    said, _ = launch(hosts.torchrun([2], "--max-restarts=1"), "run", "nothing", code=1)
    assert said.count("unknown benchmark") == 1


def test_a_rank_that_never_joins_is_named(launch, hosts):
    first, second = hosts.by_hand([0, 1])
    said, result = launch([first], "validate", "--timeout=1", code=3)
    assert "rank 1 never joined at node0, port 29" in said and result.status == "failed"
    assert hosts.path(0, f"{result.folder.name}/report.html").exists()
    assert "Only rank 0 on node0" in result.errors[0].message
    said, _ = launch([second], "validate", "timeout=1", code=3)
    assert "rank 1 found no rank 0 at node0, port 29" in said


@pytest.mark.parametrize(("launcher", "rank"), [("mpich", "PMI_RANK"), ("open_mpi", "OMPI_COMM_WORLD_RANK")])
def test_a_rank_that_never_joins_is_named_under_mpi(start, hosts, launcher, rank):
    script = (
        f"[ ${rank} = 1 ] && exec sleep 200; exec trainmark validate --timeout 2 2>{hosts.shared / launcher}"
    )
    command = start(
        *getattr(hosts, launcher)("node0,node1", 2), "sh", "-c", script, python=False, env=ON_PATH
    )
    said = hosts.shared / launcher
    wait_for(lambda: said.exists() and "never joined" in said.read_text())
    signal_all(each for each in command.family() if each.info["name"] == "sleep")
    assert command.finish().code and "rank 1 never joined at 10.77.0.1" in said.read_text()
    assert "No rank came from node1, which mpiexec's command lists" in said.read_text()


def test_slurms_node_that_never_joins_is_named(launch, slurm):
    script = '[ $SLURMD_NODENAME = node1 ] || exec trainmark "$@"'
    _, result = launch([[*slurm, "srun", "-N2", "-n4", "sh", "-c", script, "sh"]], *IO, "--timeout=5", code=3)
    [error] = result.errors
    assert error.host == "node1" and "ranks 2 and 3 never joined" in error.message
    assert layout(result) == [("node0", 2, None)]


def test_a_step_whose_other_tasks_have_ended_does_not_cost_the_timeout(launch, slurm):
    script = '[ $SLURM_PROCID = 1 ] || exec trainmark "$@"'
    said, _ = launch(
        [[*slurm, "srun", "-w", "node0", "-n2", "sh", "-c", script, "sh"]], *IO, "--timeout=50", code=3
    )
    assert "some of srun's tasks on this host have ended" in said and "50 s" not in said


@pytest.mark.parametrize(
    ("srun", "typed", "ranks"),
    [
        ("-n4 --pty bash --norc", "trainmark {}", 1),
        ("-n2 --pty bash --norc", "srun --overlap trainmark {}", 2),
        ("-n2 --pty trainmark {}", "", 2),
        ("-n2 --pty bash --norc", "sbatch -N1 -n1 -w node0 --wrap 'trainmark {}'", 1),
    ],
)
def test_a_command_in_slurms_interactive_shell_waits_for_no_other_task(
    start, hosts, slurm, srun, typed, ranks
):
    out = hosts.shared / next(_names)
    asked = shlex.join([*IO, "--timeout=20", "-o", str(out)])
    # `script` gives srun a terminal, and the input is kept open until the result is there.
    (keys := hosts.shared / "keys").write_text(f"{typed.format(asked)}; exit\n" if typed else "")
    session = f'(cat {keys}; until [ -e {out}/report.html ]; do sleep 0.1; done) | script -qec "$0" /dev/null'
    done = start(
        *slurm, "sh", "-c", session, f"srun -N2 {srun.format(asked)}", python=False, env=ON_PATH
    ).finish()
    result = trainmark.load(out)
    assert (result.status, result.settings["ranks"]) == ("complete", ranks), done.out
    assert any("interactive shell" in each for each in result.warnings) == (ranks == 1)


def changed(launchers, *variables):
    """The last of them with other variables."""
    *others, last = launchers
    at = last.index(sys.executable)
    return [*others, [*last[:at], *variables, *last[at:]]]


def test_a_split_world_is_named(launch, hosts):
    said, _ = launch(changed(hosts.by_hand([0, 1]), "WORLD_SIZE=3"), "validate", code=2)
    assert "split: rank 1 on node1 is in a job of 3 ranks, and rank 0 on node0 in one of 2" in said
    said, _ = launch(changed(hosts.by_hand([0, 0, 1]), "RANK=1"), "validate", code=2)
    assert "split: there is a rank 1 on node" in said


def test_a_process_with_another_secret_cannot_join(launch, hosts):
    said, _ = launch(changed(hosts.by_hand([0, 1]), "TRAINMARK_SECRET=x"), "validate", "timeout=50", code=3)
    assert "rank 1 never joined" in said and "another TRAINMARK_SECRET" in said and "50 s" not in said


def test_other_versions_and_settings_are_named(launch, hosts):
    (info := hosts.path(1, "old/torch-2.11.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.11.0\n")
    older = f"PYTHONPATH=old:{os.environ.get('PYTHONPATH', '')}"
    said, _ = launch(changed(hosts.by_hand([0, 1]), older), "validate", code=2)
    assert "torch is 2.11.0 for rank 1 on node1" in said
    first, second = hosts.by_hand([0, 1])
    said, _ = launch([[*first, "validate", "steps=3"], [*second, "validate", "steps=4"]], code=2)
    assert "rank 1 on node1 got other arguments than rank 0 on node0: steps=4 in place of steps=3" in said
    for number in (0, 1):
        hosts.path(number, "job.yaml").write_text(f"steps: {number + 1}")
    said, _ = launch(hosts.by_hand([0, 1]), "validate", "--config", "job.yaml", code=2)
    assert "job.yaml differs between rank 1 on node1 and rank 0 on node0" in said


def test_data_that_a_host_cannot_see_is_refused(launch, hosts):
    said, _ = launch(hosts.by_hand([0, 1]), *words(generate=True), code=2)
    assert "data is not shared with node1" in said and not hosts.path(0, "data").exists()
    trainmark.io(
        "default", **dict(each.split("=") for each in words(generate=True, folder=hosts.path(0, "data"))[2:])
    )
    said, _ = launch(hosts.by_hand([0, 1]), *words(), code=2)
    assert "is missing on node1" in said
    shutil.copytree(hosts.path(0, "data"), hosts.path(1, "data"))
    os.truncate(max(hosts.path(1, "data/train").iterdir()), 10)
    said, _ = launch(hosts.by_hand([0, 1]), *words(), code=2)
    assert "has 10 bytes, not" in said


def test_dlio_benchmark_counts_the_hosts_and_reads_the_next_ones_checkpoint(start, hosts):
    folder, out = hosts.shared / "checkpoints", hosts.shared / "dlio"
    asked = checkpoint_settings(blob=64, checkpoint__recovery_rank_shift=True)
    asked |= {"checkpoint.checkpoint_folder": folder}
    overrides = [f"++workload.{key}={value}" for key, value in asked.items() if value is not None]
    command = [program("dlio_benchmark"), "workload=llama_7b", *overrides, f"hydra.run.dir={out}"]
    done = start(*hosts.mpich("node0,node1", 2), *command, python=False).finish()
    assert done.code == 0, done.err
    summary = json.loads((out / "summary.json").read_text())
    assert summary["num_hosts"] == len(summary["host_memory_GB"]) == 2
    assert json.loads((out / "1_output.json").read_text())["hostname"] == "node1"
    result = trainmark.load(out)
    assert result.select("checkpoint_time", phase="load") and not any(
        "one host" in each for each in result.warnings
    )


def test_dlio_benchmarks_counters_describe_each_host(start, hosts):
    out = hosts.shared / "counters"
    asked = ["workflow.profiling=True", "workflow.generate_data=False", "reader.data_loader=synthetic"]
    asked += ["train.epochs=1", "train.computation_time=0", "evaluation.eval_time=0"]
    command = [program("dlio_benchmark"), *(f"++workload.{each}" for each in asked), f"hydra.run.dir={out}"]
    first, second = (each[: each.index(sys.executable)] for each in hosts.by_hand([0, 1]))
    started = [start(*each, *command, python=False) for each in (first, [*second, "setarch", "linux32"])]
    for each in started:
        assert (done := each.finish()).code == 0, done.err
    found = json.loads((out / "iostat.json").read_text())["sysstat"]["hosts"]
    assert [each["machine"] == os.uname().machine for each in found] == [True, False]


@pytest.mark.parametrize("victim", ["rank", "host"])
def test_a_loss_on_the_second_host_is_named_and_ends_all(start, hosts, victim):
    asked = words(generate=True, folder=hosts.shared / victim, epochs=1000, compute="10ms")
    first, second = (start(*each, *asked, "-o", victim, python=False) for each in hosts.by_hand([0, 1]))
    saved = hosts.path(0, victim)
    wait_for(lambda: (saved / "result.json").exists() and trainmark.load(saved).select("steps", epoch=1))
    family = sorted(second.family(), key=lambda each: len(each.parents()))
    signal_all(family if victim == "host" else family[-1:])
    assert first.finish().code == 3 and second.finish().code == (3 if victim == "rank" else -9)
    [error] = trainmark.load(saved).errors
    assert (error.rank, error.host) == (1, "node1") and "rank 1 on node1 failed" in first.err
