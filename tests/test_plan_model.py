"""The model of a step, against the formulas, the traffic of `breakdown` and the published runs."""

import csv
from pathlib import Path

import pytest
from forecasts import LAYOUT, LLAMA_70B, forecast, values
from support import ROOT

from trainmark.core.llm_settings import PRESETS, Llm
from trainmark.parallel import shape, traffic
from trainmark.parallel.job import LlmJob
from trainmark.parallel.layout import Layout

SMALL = {"llm.layers": 8, "llm.hidden": 512, "llm.vocab": 8, "sequence_length": 256, "batch_size": 4}
EMULATED = SMALL | {"device": "emulated", "ranks": 4, "gpus_per_host": 1, "step_time": 0.4}


def parts(result, row=0):
    return {each.labels["part"]: each.value for each in result.select("time_spent", row=row)}


def test_the_metrics_of_a_row_agree_with_each_other():
    result = forecast(LLAMA_70B | LAYOUT, tokens="2T", price=2.5)
    step_s, rate, mfu, goodput, time_s, cost = (
        result.metric(name, row=0).value
        for name in ("step_time", "tokens_per_second", "mfu", "goodput", "training_time", "cost")
    )
    flops = shape.flops_per_token(Llm(**PRESETS["llama3-70b"]["llm"]), 8192)
    assert rate == pytest.approx(512 * 8192 / step_s)
    assert mfu == pytest.approx(rate * flops / (512 * 989e12))
    assert 0.3 < mfu < 0.55
    assert time_s == pytest.approx(2e12 / rate / goodput)
    assert cost == pytest.approx(time_s / 3600 * 512 * 2.5)
    assert sum(parts(result).values()) == pytest.approx(step_s)
    for each in result.metrics:
        assert each.caveat == "forecast"
        assert each.ci95 is None or each.ci95[0] < each.value < each.ci95[1]


@pytest.mark.parametrize(("interleave", "batches"), [(1, 4), (1, 16), (2, 8)])
def test_the_bubble_is_the_schedules(interleave, batches):
    layout = {"parallel.pp": 4, "parallel.interleave": interleave, "accumulate": batches}
    spent_s = parts(forecast(layout, **EMULATED, network="10TB"))
    assert spent_s["compute"] == pytest.approx(0.4 * batches / 4)
    assert spent_s["bubble"] / spent_s["compute"] == pytest.approx(3 / (interleave * batches), rel=0.03)


@pytest.mark.parametrize(
    "layout",
    [
        Layout(dp=4),
        Layout(dp=4, strategy="fsdp"),
        Layout(dp=4, strategy="zero1"),
        Layout(dp=4, strategy="fsdp", shard_size=2),
        Layout(tp=4),
        Layout(tp=2, dp=2, sequence=True),
        Layout(cp=4),
        Layout(dp=4, ep=4),
    ],
    ids=str,
)
def test_on_a_slow_network_a_step_lasts_as_long_as_the_messages_of_breakdown(layout):
    llm = Llm(layers=8, hidden=512, vocab=8, experts=4 * (layout.ep > 1))
    sent_bytes = 0
    for message in traffic.program(LlmJob(llm, layout, 4, 256, 2), 0).messages():
        ranks, rounds = layout.size(message.group), 2 if "reduce" in message.op else 1
        sent_bytes += rounds * message.size_bytes * (ranks - 1) / ranks
    row = {f"parallel.{key}": getattr(layout, key) for key in ("tp", "cp", "ep", "sequence", "shard_size")}
    row |= {"strategy": layout.strategy, "llm.experts": llm.experts, "accumulate": 2}
    result = forecast(row, **EMULATED, network="100kB")
    assert values(result) == [pytest.approx(sent_bytes / 90e3, rel=0.01)]


def test_compute_hides_the_gradients_that_it_outlasts():
    brief, long = (
        parts(forecast({"ranks": 4}, **EMULATED | {"step_time": s}, network="1GB")) for s in (1e-3, 10)
    )
    assert long["dp"] < 0.2 * brief["dp"]


def test_each_choice_moves_time_and_memory_in_its_direction():
    changes = {
        "base": {},
        "fp8": {"precision": "fp8"},
        "compiled": {"compile": True},
        "interleaved": {"parallel.interleave": 5},
        "recomputed": {"recompute": "full"},
        "plain": {"attention": "plain"},
        "slow network": {"network": "100Gb/s"},
        "tp over hosts": {"gpus_per_host": 4},
        "a100": {"accelerator": "a100-80gb"},
        "ddp": {"strategy": "ddp"},
    }
    result = forecast(*(LLAMA_70B | LAYOUT | each for each in changes.values()))
    step_s, peak = (
        dict(zip(changes, values(result, name), strict=True)) for name in ("step_time", "peak_memory")
    )
    assert {name for name in changes if step_s[name] < step_s["base"]} == {"fp8", "compiled", "interleaved"}
    assert 1.2 < step_s["recomputed"] / step_s["base"] < 4 / 3 + 0.02
    assert step_s["slow network"] > step_s["tp over hosts"] > 1.1 * step_s["base"]
    assert peak["recomputed"] < peak["base"] < min(peak["plain"], peak["interleaved"], peak["ddp"])


def test_an_experts_step_follows_the_experts_that_a_token_visits():
    job = {"model": "mixtral-8x7b", "accelerator": "h100", "ranks": 64, "sequence_length": 4096}
    job |= {"global_batch": 512, "parallel.ep": 8, "strategy": "zero1"}
    result = forecast(job, job | {"llm.top_k": 4}, job | {"gpus_per_host": 4})
    two, four, spread = (parts(result, row) for row in range(3))
    assert 1.5 < four["compute"] / two["compute"] < 2
    assert 0 < 2 * two["ep"] < spread["ep"]


def test_a_rack_of_linked_gpus_needs_no_network_for_tp():
    job = {"model": "gpt3-175b", "ranks": 64, "parallel.tp": 16, "gpus_per_host": 4, "global_batch": 64}
    result = forecast(job | {"accelerator": "gb200"}, job | {"accelerator": "b200"})
    assert 1.4 * parts(result, 0)["tp"] < parts(result, 1)["tp"]


def test_a_lower_power_limit_slows_compute():
    Path("capped.yaml").write_text("h100: {watts: 450}")
    result = forecast(LLAMA_70B | LAYOUT, LLAMA_70B | LAYOUT | {"catalogue": "capped.yaml"})
    assert parts(result, 1)["compute"] > 1.15 * parts(result, 0)["compute"]


def test_memory_and_steps_are_those_that_simumax_measured():
    if not (path := ROOT.parent / "shared" / "published" / "simumax_b200.csv").exists():
        pytest.skip(f"needs {path}")
    runs = [run for run in csv.DictReader(path.read_text().splitlines()) if not run["experts"]]
    rows = [
        {f"llm.{key}": run[key] for key in ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab")}
        | {f"parallel.{key}": run[key] for key in ("tp", "pp", "cp")}
        | {"sequence_length": run["seq_len"], "global_batch": run["global_batch"]}
        for run in runs
    ]
    result = forecast(*rows, accelerator="b200", ranks=8, strategy="zero1", parallel={"sequence": True})
    assert values(result, "peak_memory") == pytest.approx(
        [float(run["memory_gib"]) * 2**30 for run in runs], rel=0.03
    )
    assert values(result) == pytest.approx([float(run["step_time_s"]) for run in runs], rel=0.3)
