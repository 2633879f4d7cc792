"""Recovery and its checkpoints, in a language model's layouts."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import saved_states
import torch
from layouts import on_ranks, settings_of

import trainmark
from trainmark import UsageError
from trainmark.benchmarks.common.checkpoint_folders import CheckpointFolders
from trainmark.benchmarks.recovery import measure
from trainmark.cluster.base import Cluster
from trainmark.parallel import shape
from trainmark.runner.fit import fit_sizes
from trainmark.runner.plan import plan_benchmarks

LLM = {
    "model": "llm",
    "llm": {"layers": 2, "hidden": 16, "heads": 2, "ffn": 32, "vocab": 64},
    "sequence_length": 8,
    "batch_size": 1,
    "accumulate": 2,
    "heartbeat_timeout": 60,
    "report": False,
}


@pytest.fixture
def before_restart(monkeypatch):
    """Has a function called with the checkpoint's folder, between the fault and the restart."""

    def call(function):
        def recover(context, scenario, fault, deterministic):
            function(fault.folders.of(0))
            return real(context, scenario, fault, deterministic)

        real = measure._recover
        monkeypatch.setattr(measure, "_recover", recover)

    return call


@pytest.mark.ranks
def test_ranks_killed_in_two_stages_of_tp_x_pp_x_fsdp_are_replaced_bit_for_bit():
    layout = {"parallel": {"tp": 2, "pp": 2}, "strategy": "fsdp"}
    result = trainmark.run("recovery", device="cpu", scenarios="8:2+5", accelerator="h100", **LLM, **layout)
    check = result.check("recovered_state")
    assert (result.errors, check.verdict, check.reason) == ([], "pass", "bit-identical to an undisturbed run")
    assert result.metric("lost_steps").value == 1
    assert result.metric("tokens_per_second", ranks=8).value > 0 < result.metric("mfu", ranks=8).value
    assert not list(result.folder.glob("checkpoint-*"))


@pytest.mark.ranks
def test_one_wrong_value_of_adams_state_in_one_shard_fails(before_restart):
    def damage(folder):
        state = torch.load(file := folder / "trainmark-checkpoint-1.pt")
        state["parts"][1]["state"][1]["exp_avg_sq"].view(-1)[0] *= 1.01
        torch.save(state, file)

    before_restart(damage)
    result = trainmark.run("recovery", device="cpu", scenarios="2:0", parallel={"pp": 2}, **LLM)
    check = result.check("recovered_state")
    assert (result.verdict, check.verdict) == ("fail", "fail")
    # Whether the error reaches the first stage through its gradients depends on how the CPU rounds.
    assert check.cause.endswith((" rank 1.", " ranks 0 and 1."))


@pytest.mark.ranks
def test_an_emulated_job_saves_the_true_bytes_and_says_that_its_state_is_a_stand_in(before_restart):
    sizes = []
    before_restart(lambda folder: sizes.extend(each.stat().st_size for each in folder.glob("filler-*")))
    layout = {"parallel": {"pp": 2, "interleave": 2}, "llm": LLM["llm"] | {"layers": 4}, "step_time": "5ms"}
    result = trainmark.run("recovery", device="emulated", scenarios="4:0+3", **LLM | layout)
    check = result.check("recovered_state")
    assert (result.errors, check.verdict) == ([], "pass") and "stand-in" in check.reason
    assert sum(sizes) == 12 * shape.parameters(settings_of("").llm.model_validate(layout["llm"]))


@pytest.mark.ranks
def test_each_layout_comes_back_from_hosts_that_share_a_folder_or_do_not():
    wide = "llm.hidden=128 llm.ffn=256"  # so that the files' headers do not count
    cnn = "model=cnn cnn.blocks=[1] cnn.width=4 cnn.image_size=32 cnn.classes=5 optimizer=adamw"
    cases = []
    for words, hosts in (
        (f"{wide} tp=2", "aa"),
        (f"{wide} ep=2 llm.experts=2", "aa"),
        (f"{wide} tp=2 strategy=zero1 llm.tied=true", "ab"),
        (f"{wide} cp=2 strategy=fsdp shard_size=2", "ab"),
        (f"{cnn} strategy=fsdp shard_size=2", "aa"),  # each replica has batch statistics of its own
    ):
        for device in ("cpu",) if "cnn" in words else ("cpu", "emulated"):
            by_host = tuple(Path(f"{len(cases)}{host}").absolute() for host in hosts)
            cases.append((settings_of(words, device), CheckpointFolders(by_host, (0, 2), 4)))
    by_case = zip(*on_ranks(saved_states.round_trips, cases, ranks=4), strict=True)
    for (settings, folders), by_rank in zip(cases, by_case, strict=True):
        for own in by_rank:
            assert own.restored == own.saved and own.saved not in own.damaged
            assert not any(own.saved.is_near(each, 0.03) for each in own.damaged)
        for folder, needed in folders.needed_bytes(settings).items() if settings.is_llm else ():
            found = sum(each.stat().st_size for each in folder.iterdir())
            assert found == pytest.approx(needed, rel=0.03)
            assert found == sum(own.written for at, own in enumerate(by_rank) if folders.of(at) == folder)


@pytest.mark.parametrize("words", ["", "tp=2 pp=3 strategy=fsdp", "cp=2 ep=2 llm.experts=4 strategy=zero1"])
def test_a_shared_folder_holds_each_weight_once(words):
    settings = settings_of(f"llm.vocab=64 {words}")
    [needed] = CheckpointFolders((Path(),) * 3, (0, 4, 8), 12).needed_bytes(settings).values()
    padding = 1.13 if "zero1" in words else 1.0  # FSDP pads 32 rows to 36 for 12 ranks
    assert 1 <= needed / (12 * shape.parameters(settings.llm)) <= padding


@pytest.mark.parametrize(
    ("degrees", "ranks", "scenarios"),
    [
        ({"tp": 2, "pp": 2}, [4, 8], "4:1 8:2+5 4:0"),
        ({"tp": 2, "pp": 2, "cp": 4}, [16, 32], "16:4 16:4+10 16:0"),
        ({"pp": 2, "cp": 3}, [6], "6:1 6:2+5 6:0"),
    ],
)
def test_the_default_scenarios_are_multiples_of_the_layout(degrees, ranks, scenarios):
    given = {"model": "llm", "sequence_length": 48, "ranks": ranks}
    given |= {f"parallel.{key}": size for key, size in degrees.items()}
    plan = plan_benchmarks(["recovery"], given, None, quick=False)
    assert " ".join(map(str, fit_sizes(plan, Cluster(), 0).settings.scenarios)) == scenarios


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"scenarios": "3:1", "parallel": {"tp": 2}}, "scenario 3:1 cannot run: .* a multiple of 2 ranks"),
        ({"on_failure": "shrink"}, "shrink is not for model=llm"),
        ({"model": "mlp", "on_failure": "shrink", "strategy": "zero1"}, "needs strategy=ddp"),
    ],
)
def test_a_scenario_that_cannot_work_is_refused(given, said):
    with pytest.raises(UsageError, match=said):
        trainmark.run("recovery", device="emulated", **LLM | given)


@pytest.mark.ranks
@pytest.mark.parametrize(("name", "way_out"), [("recovery", "--out"), ("rehearsal", "checkpoint_folder")])
def test_a_checkpoint_without_room_is_refused_before_anything_is_written(name, way_out, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_blocks=99, f_bavail=10, f_frsize=4096))
    with pytest.raises(UsageError, match=f"even when emulated, and runs has 40.* free; .*{way_out}"):
        trainmark.run(name, device="emulated", ranks=2, **LLM)
    assert list(Path().iterdir()) == []
