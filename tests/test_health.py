"""`health` and `accept` on this host's CPUs, and on the stand-in for GPUs."""

import json
import threading

import pytest
from support import ROOT, unpack_h100_ports

import trainmark
from trainmark.benchmarks.health import load

# No rate can be this far below another, so these tests pass on a busy host.
ANY_SPEED = {"tolerance": "100%", "duration": "200ms"}


def named(result):
    return [(each.kind, each.ranks) for each in result.findings]


@pytest.mark.alone
def test_a_slow_device_is_measured_and_named_alone():
    result = trainmark.run("health", ranks=4, duration="2s", inject={"slow_rank": 2, "slow_by": 1})
    assert named(result) == [("slow_device", [2])] and result.findings[0].hosts == [
        result.system.hosts[0].name
    ]
    for name in ("gemm", "memory_bandwidth"):
        rates = [result.metric(name, rank=rank).value for rank in range(4)]
        assert rates[2] / rates[1] == pytest.approx(0.5, abs=0.15)
    assert result.drain is None and not (result.folder / "drain.txt").exists()


@pytest.mark.ranks
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_one_wrong_bit_is_found_with_any_number_of_peers(ranks):
    result = trainmark.run("health", ranks=ranks, inject={"corrupt_rank": 0}, **ANY_SPEED)
    assert named(result) == [("silent_corruption", [0])] and result.verdict == "fail"


def test_a_fault_that_comes_only_once_is_found(monkeypatch):
    import torch

    class Alone:
        device = torch.device("cpu")

        def tick(self):
            pass

        def time(self, work, **_):
            return [1.0]

    device, real = load._Device(Alone(), load.Load(1, 0, 0, 1)), torch.mm
    device.make_pass()
    device.report(healthy := load.Measured())

    def flips_a_bit_once(*factors, out):
        real(*factors, out=out).view(torch.int32)[7, 7] ^= 1
        monkeypatch.undo()

    assert healthy.wrong == []
    monkeypatch.setattr(torch, "mm", flips_a_bit_once)
    device.make_pass()
    device.report(faulty := load.Measured())
    assert faulty.wrong == ["1 of 6 repeats of a product differed"]


@pytest.mark.ranks
def test_a_floor_is_judged_on_a_single_device():
    result = trainmark.run(
        "health", ranks=1, targets={"gemm": "700T", "memory_bandwidth": "1MB"}, **ANY_SPEED
    )
    assert [result.check(name).verdict for name in ("gemm", "memory_bandwidth")] == ["fail", "pass"]
    assert (
        named(result) == [("slow_device", [0])] and "700 TFLOP/s (targets.gemm)" in result.findings[0].message
    )


@pytest.mark.ranks
def test_the_sample_ports_pass_until_errors_rise_during_the_run(tmp_path):
    ports = unpack_h100_ports(tmp_path / "sys" / "class" / "infiniband")
    settings = {"ranks": 1, "health": {"sysfs": str(tmp_path / "sys"), "ports": "mlx5_0"}, **ANY_SPEED}
    healthy = trainmark.run("health", **settings)
    assert (healthy.verdict, healthy.check("hardware_counters").verdict) == ("pass", "pass")
    assert "mlx5_0" in [each.name for each in healthy.system.hosts[0].parts]

    def count_errors():
        for count in range(1, 60_000):
            (draft := tmp_path / "draft").write_text(f"{count}\n")
            draft.replace(ports / "mlx5_0/ports/1/counters/symbol_error")
            if done.wait(0.05):
                return

    done = threading.Event()
    (thread := threading.Thread(target=count_errors)).start()
    try:
        [finding] = trainmark.run("health", **settings).findings
    finally:
        done.set()
        thread.join()
    assert finding.kind == "port_errors" and "mlx5_0:1" in finding.message


@pytest.mark.ranks
def test_a_prolog_exits_with_0_unless_there_is_a_fault(cli_here, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "gpu07")
    words = [
        "accept",
        "--quick",
        "-n",
        2,
        "duration=200ms",
        "tolerance=100%",
        "--json",
        "--overwrite",
        "-o",
        "out",
    ]
    done = cli_here(*words, "targets.link_bandwidth=1GB")
    assert (done.code, json.loads(done.out)["verdict"]) == (0, "inconclusive")
    assert "Only CPUs and TCP were tested" in " ".join(done.err.split())
    done = cli_here(*words, "accelerator=h100")
    assert done.code == 1 and "no GPU" in json.loads(done.out)["findings"][0]["message"]
    assert (tmp_path / "out" / "drain.txt").read_text() == "gpu07\n"


@pytest.mark.ranks
def test_every_stage_runs_on_the_stand_in_for_gpus(start, tmp_path):
    (tmp_path / "gpus.yaml").write_text(
        "stand-in: {devices: [Stand-in GPU], memory: 6GiB, floors: {gemm: 1G}}"
    )
    env = {"PYTHONPATH": str(ROOT / "tests" / "gpu_stand_in"), "STAND_IN_GPUS": "2"}
    env["STAND_IN_GEMM_S"] = "0.03"  # a pass then has fewer products, each of which is checked on the CPU
    # On GPUs, the collectives and the training go on for their share of the budget.
    brief = "from trainmark.benchmarks.accept import schedule; schedule.FIRST_PASS = 0.01"
    accept = ["-c", f"{brief}; from trainmark.__main__ import main; main()", "accept"]
    words = ["catalogue=gpus.yaml", "accelerator=stand-in", "tolerance=100%", "--timeout", "2min"]
    done = start(*accept, *words, "inject.corrupt_rank=1", "duration=200ms", "--json", env=env).finish()
    result = trainmark.Result.model_validate_json(done.out)
    assert (done.code, result.system.device, named(result)) == (1, "cuda", [("silent_corruption", [1])])
    assert result.check("gemm").target == 1e9
    names = {"host_to_device", "device_to_host", "host_link_bandwidth", "bus_bandwidth", "step_time"}
    assert names <= {each.name for each in result.metrics}, result.checks
