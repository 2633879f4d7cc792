import os
from pathlib import Path

import pytest
from support import MODELS, ROOT, TINY

import trainmark

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize(
    ("fault", "given"),
    [("kill", {"heartbeat_timeout": 60}), pytest.param("hang", {}, marks=pytest.mark.alone)],
    ids=["kill", "hang"],
)
def test_the_default_scenarios_recover_bit_for_bit(fault, given):
    result = trainmark.run("recovery", fault=fault, **given, **TINY | {"step_time": "90ms"})
    assert (result.errors, result.check("recovered_state").verdict) == ([], "pass")
    totals = result.select("recovery_time", fault=fault)
    assert [(each.labels["ranks"], each.labels["failed"]) for each in totals] == [
        (4, "1"),
        (8, "2,5"),
        (4, "0"),
    ]
    for total in totals:
        phases = {
            each.labels["phase"]: each.value for each in result.select("recovery_phase_time", **total.labels)
        }
        assert list(phases) == ["detect", "regroup", "restore", "redo"]
        assert min(phases.values()) > 0 and sum(phases.values()) == pytest.approx(total.value)
        assert phases["redo"] > 0.05
        assert result.metric("lost_steps", **total.labels).value == 1
    assert {each.name for each in result.folder.iterdir()} == {"report.html", "result.json", "samples.jsonl"}


@pytest.mark.idle
def test_a_hang_is_noticed_only_by_missing_heartbeats():
    result = trainmark.run("recovery", fault="hang", scenarios="2:1", heartbeat_timeout=5, **TINY)
    assert result.metric("recovery_phase_time", phase="detect").value > 4


def recover(model, **settings):
    result = trainmark.run(
        "recovery", model=f"{MODELS}:{model}", device="cpu", ranks=2, scenarios="2:0", **settings
    )
    assert result.errors == [] and result.metric("recovery_time").value > 0
    return result


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_model_with_dropout_recovers(strategy):
    assert recover("plain", strategy=strategy).check("recovered_state").verdict == "pass"


@pytest.mark.parametrize("model", ["damaged_weights", "damaged_momentum", "state_outside_the_checkpoint"])
def test_a_damaged_restore_fails(model):
    result = recover(model)
    assert (result.check("recovered_state").verdict, result.verdict) == ("fail", "fail")
    assert not result.meets_requirements


@pytest.mark.parametrize(
    ("model", "reason"),
    [("never_the_same", "two undisturbed runs"), ("no_deterministic_kernel", "no deterministic")],
)
def test_a_model_that_cannot_repeat_itself_is_skipped_and_does_not_pass(model, reason):
    result = recover(model)
    check = result.check("recovered_state")
    assert (check.verdict, result.verdict) == ("skipped", "inconclusive")
    assert reason in check.reason


def test_a_fault_that_was_not_staged_is_an_error_and_no_recovery():
    result = trainmark.run(
        "recovery", model=f"{MODELS}:dies_before_the_staged_fault", device="cpu", scenarios="2:0"
    )
    [error] = result.errors
    assert "exited with code 7" in error.message and "last words" in error.traceback
    assert {each.benchmark for each in result.metrics} == {"hosts"}
    assert result.check("recovery_time").verdict == "skipped"


def test_going_on_with_fewer_ranks_trains_as_the_whole_job_does():
    result = trainmark.run("recovery", on_failure="shrink", scenarios="3:1", **TINY)
    check = result.check("recovered_state")
    assert (check.verdict, check.reason) == ("pass", "within rounding of an undisturbed run")
    with pytest.raises(trainmark.UsageError, match="needs a survivor"):
        trainmark.run("recovery", on_failure="shrink", scenarios="2:0+1", **TINY)


@pytest.mark.parametrize(("model", "verdict"), [("forgetful", "fail"), ("plain", "skipped")])
def test_fewer_ranks_hide_no_lost_state_and_dropout_is_not_taken_for_it(model, verdict):
    assert recover(model, on_failure="shrink").check("recovered_state").verdict == verdict


@pytest.mark.parametrize("asks", [False, True])
def test_on_gpus_nvls_is_off_unless_it_was_asked_for_and_is_then_named(asks, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "gpu_stand_in"), prepend=os.pathsep)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    if asks:
        monkeypatch.setenv("NCCL_NVLS_ENABLE", "1")
    model = f"{MODELS}:{'never_the_same' if asks else 'notes_nvls'}"
    result = trainmark.run("recovery", device="cuda", model=model, scenarios="1:0", report=False)
    check = result.check("recovered_state")
    if asks:
        assert check.verdict == "skipped" and "unset NCCL_NVLS_ENABLE" in check.reason
    else:
        assert (check.verdict, Path("nvls").read_text()) == ("pass", "0")
