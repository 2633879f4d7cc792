"""`--measured` and `--from`: effects that are planted in the steps and the runs must reach the forecast."""

import itertools
from pathlib import Path

import pytest
from forecasts import LAYOUT, LLAMA_70B, forecast, inputs, margin, plan, values, write
from reports import DATA
from saved_runs import figure, save
from simulated_cluster import BUS, SimulatedCluster
from support import ROOT

import trainmark
from trainmark import UsageError
from trainmark.core.result import Gpu, Host, System

JOB = {"model": "llama3-8b", "accelerator": "h100", "global_batch": 64, "strategy": "zero1"}
SEEN = [
    JOB | {"ranks": ranks, "parallel.tp": tp, "parallel.pp": pp}
    for ranks, tp, pp in [(8, 1, 1), (8, 2, 1), (16, 2, 2), (16, 8, 1), (32, 4, 1), (64, 1, 1)]
]
LARGE = LLAMA_70B | LAYOUT


def measured(factors, rows=SEEN, **truth):
    """A file of the steps that a cluster with these settings has, each times its factor."""
    steps_s = values(forecast(*rows, **truth))
    return write(
        [row | {"measured_step_time": s * by} for row, s, by in zip(rows, steps_s, factors, strict=False)]
    )


def on_gpus(name, metrics, hosts=2, gpu="NVIDIA H100 80GB HBM3", shared_gpus=False, **fields):
    gpus = [Gpu(index=index, name=gpu, memory_bytes=2**36) for index in range(8)]
    own = [Host(name=f"n{each}", ranks=8, gpus=gpus) for each in range(hosts)]
    system = System(device="cuda", backend="nccl", hosts=own, shared_gpus=shared_gpus)
    return save(name, system=system, metrics=metrics, verdict="skipped", checks=[], **fields)


def bus(op, rate, ranks=16, size_bytes=2**30):
    return figure("collectives", "bus_bandwidth", rate, op=op, ranks=ranks, size_bytes=size_bytes)


def test_a_slower_framework_is_learnt_and_the_interval_narrows():
    unseen = JOB | {"ranks": 16, "parallel.tp": 2}
    blind, fitted = forecast(unseen), forecast(unseen, measured=measured(itertools.repeat(1.3)))
    assert values(fitted)[0] == pytest.approx(1.3 * values(blind)[0], rel=0.03)
    assert margin(fitted) - 1 < (margin(blind) - 1) / 3
    assert (inputs(blind)["Calibrating steps"].origin, inputs(fitted)["Calibrating steps"].origin) == (
        "assumed",
        "measured",
    )
    assert fitted.metric("calibration_error").value < 0.05


def test_the_interval_widens_with_the_distance_from_what_was_measured():
    rows = (
        SEEN[1],
        SEEN[1] | {"ranks": 1024, "global_batch": 512},
        LARGE | {"accelerator": "b200", "precision": "fp8"},
    )
    result = forecast(*rows, measured=measured(itertools.repeat(1.0)))
    assert margin(result, 0) < margin(result, 1) < margin(result, 2)
    assert "No step was measured on b200" in " ".join(result.warnings)


def test_repeats_of_one_job_do_not_narrow_the_interval_of_another():
    once, often = (forecast(LARGE, measured=measured([1.0] * count, SEEN[:1] * count)) for count in (1, 100))
    assert margin(often) - 1 > 0.7 * (margin(once) - 1)


def test_a_note_names_the_keys_that_measured_rows_took_from_the_command():
    result = forecast(LARGE, measured=measured([1.0]), recompute="full", strategy="fsdp", tokens="1T")
    assert [each for each in result.warnings if "took recompute=full from the command" in each]


def test_two_runs_that_contradict_each_other_are_named():
    result = forecast(LARGE, measured=measured([1, 10], SEEN[:1] * 2))
    assert [each for each in result.warnings if "line 2" in each and "line 3" in each]


def test_a_slow_network_is_told_from_slow_compute():
    rows = [JOB | {"ranks": 8, "parallel.tp": 4}, JOB | {"ranks": 128, "parallel.tp": 2}]
    truth, blind = forecast(*rows, network="80GB"), forecast(*rows)
    fitted = forecast(*rows, measured=measured(itertools.repeat(1.0), network="80GB"))
    assert values(blind)[1] < 0.75 * values(truth)[1]
    assert values(fitted) == pytest.approx(values(truth), rel=0.1)


def test_one_disturbed_run_is_named_and_hardly_moves_the_forecast():
    result = forecast(SEEN[1], measured=measured([1, 1, 1, 3, 1, 1]))
    assert values(result) == pytest.approx(values(forecast(SEEN[1])), rel=0.03)
    assert [each for each in result.warnings if "line 5" in each and "line 2" not in each]


def test_runs_that_scatter_widen_the_interval():
    steady, noisy = (
        forecast(SEEN[0], measured=measured(each, SEEN[:1] * 6)) for each in ([1] * 6, [0.8, 1.25] * 3)
    )
    assert margin(steady) < 1.1 < 1.25 < margin(noisy)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"measured_step_time": "0.5"}, "line 3: a step of 500 ms is impossible"),
        ({"measured_step_time": "8400"}, "line 3: .* milliseconds"),
        ({"measured_step_time": "0"}, "line 3: measured_step_time=0: must be above 0"),
        ({"measured_step_time": ""}, "line 3: measured_step_time must be given"),
        (
            {"model": "llama3-405b", "measured_step_time": 900},
            "line 3: this run is impossible, .* weights alone",
        ),
    ],
)
def test_an_impossible_run_is_refused(change, cause):
    good = SEEN[0] | {"measured_step_time": 8}
    with pytest.raises(UsageError, match=cause):
        plan(measured=write([good, good | change]), **LLAMA_70B)
    assert not list(Path().glob("plan*"))


def test_an_acceptance_gives_the_gpu_and_its_rates():
    cluster = SimulatedCluster(4)
    cluster.group_share = lambda hosts: 0.25 if len(hosts) > 1 else 1.0
    accepted = cluster.accept(out=Path("accepted"))
    job = {key: value for key, value in LARGE.items() if key != "accelerator"}
    result = forecast(job, from_runs="accepted")
    found = inputs(result)
    assert result.system.accelerator.name == "h100"
    assert found["Network out of a host"].value == pytest.approx(BUS / 4, rel=0.05)
    assert found["Matrix products"].value == pytest.approx(accepted.select("gemm")[0].value, rel=0.05)
    rates = ("Matrix products", "Memory bandwidth", "Links inside a host", "Network out of a host")
    assert {(found[name].origin, found[name].source.split()[-1]) for name in rates} == {
        ("measured", "accepted")
    }
    assert (
        values(result, "time_spent", part="dp")[0] > 3 * values(forecast(LARGE), "time_spent", part="dp")[0]
    )
    assert margin(result) < margin(forecast(LARGE, network=BUS / 4 / 0.9))


def test_the_all_reduce_of_two_hosts_is_not_taken_for_the_networks_rate():
    both = on_gpus("both", [bus("all_reduce", 470e9), bus("all_gather", 350e9)])
    alone = on_gpus("alone", [bus("all_reduce", 470e9)])
    rates = [inputs(forecast(LARGE, from_runs=each))["Network out of a host"].value for each in (both, alone)]
    assert rates == pytest.approx([350e9, 470e9 * (1 / 2) / (15 / 16)])


def test_the_links_of_a_rack_are_not_taken_for_its_network():
    run = on_gpus("rack", [bus("all_gather", 700e9)], gpu="NVIDIA GB200")
    found = inputs(forecast(LARGE | {"accelerator": "gb200"}, from_runs=run))
    assert (found["Links inside a rack"].origin, found["Network out of a host"].origin) == (
        "measured",
        "assumed",
    )


def test_a_given_network_wins_and_another_gpu_takes_nothing():
    run = on_gpus("slow", [bus("all_gather", 20e9)])
    for row in (LARGE | {"network": "400GB"}, LARGE | {"accelerator": "b200"}):
        result = forecast(row, from_runs=run)
        assert values(result) == values(forecast(row))
        assert result.warnings
    assert values(forecast(LARGE, from_runs=run))[0] > 1.3 * values(forecast(LARGE))[0]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: DATA / "reports" / "network", "without GPUs"),
        (lambda: DATA / "reports" / "rehearsal", "without GPUs"),
        (lambda: DATA / "result-1.json", "without GPUs"),
        (lambda: on_gpus("shared", [bus("all_gather", 1e9)], shared_gpus=True), "shared a GPU"),
        (lambda: on_gpus("small", [bus("all_gather", 1e7, size_bytes=1024)]), "large message"),
    ],
)
def test_a_run_that_says_nothing_of_gpus_calibrates_nothing(make, reason):
    result, blind = forecast(LARGE, from_runs=make()), forecast(LARGE)
    assert result.metrics == blind.metrics
    assert "measured" not in {each.origin for each in result.forecast.inputs}
    assert reason in " ".join(result.warnings)


def test_a_run_without_gpus_calibrates_a_forecast_of_such_runs():
    runs = [
        DATA / "result-1.json",
        DATA / "reports" / "rehearsal",
        on_gpus("gpus", [bus("all_gather", 1e11)]),
    ]
    result = forecast({"ranks": 4}, model="llm", device="emulated", from_runs=runs)
    found = inputs(result)
    assert (found["Restart time"].origin, found["Checkpoint time"].origin) == ("measured", "measured")
    assert found["Network out of a host"].origin == "assumed"
    assert "gpus was not used, because it ran on GPUs" in " ".join(result.warnings)


def test_a_plan_that_lacks_a_gpu_says_why_its_run_gave_none():
    with pytest.raises(trainmark.UsageError, match=r"without GPUs.*needs --device cpu.*Or else name the GPU"):
        trainmark.plan(model="llm", ranks=2, from_runs=DATA / "reports" / "network")


def test_emulated_rows_of_a_file_calibrate_no_gpu():
    result = forecast(LARGE, measured=write([SEEN[0] | {"device": "emulated", "measured_step_time": 99}]))
    assert values(result) == values(forecast(LARGE))
    assert "device=emulated" in " ".join(result.warnings)


def test_the_storage_that_io_measured_sets_the_checkpoints_time():
    run = save("store", metrics=[figure("io", "checkpoint_bandwidth", 2e9, phase="save")], benchmarks=["io"])
    result = forecast(LARGE, from_runs=run)
    found = inputs(result)
    assert found["Checkpoint time"].value == pytest.approx(found["Checkpoint size"].value / 2e9)
    assert values(result, "goodput") < values(forecast(LARGE), "goodput")


def test_a_breakdown_on_gpus_calibrates_as_a_measured_step():
    job = forecast(SEEN[2])
    step_s = 1.4 * values(job)[0]
    rate = figure("breakdown", "tokens_per_second", 64 * 8192 / step_s, ranks=16)
    run = on_gpus("steps", [rate], settings=job.settings, benchmarks=["breakdown"])
    assert values(forecast(SEEN[2], from_runs=run)) == [pytest.approx(step_s, rel=0.02)]
    slowed = job.settings | {"inject": {"slow_rank": 0, "slow_by": 0.4}}
    assert values(forecast(SEEN[2], from_runs=on_gpus("planted", [rate], settings=slowed))) == values(job)


def test_a_forecast_and_mixed_gpus_are_refused_as_evidence():
    with pytest.raises(UsageError, match="is a forecast itself"):
        forecast(LARGE, from_runs=forecast(LARGE).folder)
    runs = [on_gpus(name, [bus("all_gather", 1e11)], gpu=f"NVIDIA {name}") for name in ("H200", "B200")]
    with pytest.raises(UsageError, match="different GPUs"):
        forecast(LARGE, from_runs=runs)


def test_logs_of_nccl_tests_give_their_rates():
    if not (log := ROOT.parent / "shared" / "samples" / "nccl-tests" / "a100x8_allgather.log").exists():
        pytest.skip(f"needs {log}")
    two_hosts = forecast(LARGE, from_runs=log.with_name("h100x16_efa_allreduce.log"))
    assert inputs(two_hosts)["Network out of a host"].origin == "measured"
    assert "lists no hosts" in " ".join(two_hosts.warnings)
    links = inputs(forecast(LARGE | {"accelerator": "a100-40gb"}, from_runs=log))["Links inside a host"]
    largest = trainmark.load(log).select("bus_bandwidth")[-1]
    assert (links.origin, links.value) == ("measured", pytest.approx(largest.value, rel=0.02))
