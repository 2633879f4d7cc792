"""`trainmark plan`: its search, its days and money, its refusals, and how it is shown."""

import itertools
import json
import math
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from forecasts import LAYOUT, LLAMA_70B, forecast, inputs, plan, values
from hypothesis import given, settings
from hypothesis import strategies as st
from reports import text_of

import trainmark
from trainmark import UsageError, all_settings
from trainmark.core import keys
from trainmark.core.units import format_seconds
from trainmark.parallel import accelerators
from trainmark.parallel.refusals import Room, why_not

pytestmark = pytest.mark.slow

WORDS = ["model=llama3-70b", "accelerator=h100", "-n", "512", "global_batch=512", "tokens=2T", "price=2"]
LLAMA_8B = {"model": "llama3-8b", "accelerator": "h100", "ranks": 16, "global_batch": 32}
H100_BYTES = accelerators.catalogue()["h100"].memory_bytes


def as_run(result):
    """The settings of the command that verifies a forecast."""
    command, size, _, *words = result.forecast.recipes[0].words
    assert command == "trainmark run breakdown"
    return all_settings.build(keys.parse_assignments(shlex.split(" ".join(words)), ranks=size.split()[1]))


def test_the_search_finds_the_best_of_all_layouts_that_fit():
    grid = itertools.product((1, 2, 4, 8), (1, 2), (1, 2), (1, 2), ("ddp", "zero1", "fsdp"), ("none", "full"))
    names = ("parallel.tp", "parallel.pp", "parallel.cp", "batch_size", "strategy", "recompute")
    rows = [dict(zip(names, each, strict=True)) for each in grid if math.prod(each[:3]) <= 16]
    every = forecast(*rows, **LLAMA_8B, parallel={"sequence": True})
    fitting = [
        s
        for s, size in zip(values(every), values(every, "peak_memory"), strict=True)
        if size <= 0.9 * H100_BYTES
    ]
    assert 0 < len(fitting) < len(rows)
    best = plan(**LLAMA_8B)
    assert values(best)[0] <= 1.002 * min(fitting)
    assert values(best) == sorted(values(best))
    assert len(values(best)) == 5
    assert max(values(best, "peak_memory")) <= 0.9 * H100_BYTES
    assert values(forecast(*best.forecast.rows)) == pytest.approx(values(best))


def test_layout_keys_that_are_given_are_held():
    held = {"parallel.pp": 2, "recompute": "full", "parallel.shard_size": 4, "batch_size": 2}
    rows = plan(**LLAMA_8B, **held).forecast.rows
    assert all(held.items() <= row.items() and row["strategy"] != "ddp" for row in rows)
    assert len({row["parallel.tp"] for row in rows}) > 1


@settings(max_examples=12)
@given(
    ranks=st.sampled_from([1, 3, 6, 8, 12, 20, 48]),
    layers=st.integers(1, 13),
    kv_heads=st.sampled_from([1, 2, 3, 12]),
    experts=st.sampled_from([0, 2, 6]),
    length=st.sampled_from([7, 100, 2048, 4096]),
    tied=st.booleans(),
)
def test_run_accepts_every_layout_that_a_search_gives(ranks, layers, kv_heads, experts, length, tied):
    llm = {
        "layers": layers,
        "hidden": 768,
        "heads": 12,
        "kv_heads": kv_heads,
        "experts": experts,
        "tied": tied,
    }
    result = plan(llm=llm, sequence_length=length, ranks=ranks, global_batch=240, accelerator="a100-40gb")
    for row in result.forecast.rows:
        assert why_not(all_settings.build(row), ranks) is None
    assert (
        keys.dotted(as_run(result).model_dump()).items()
        >= (result.forecast.rows[0] | {"ranks": (ranks,)}).items()
    )


def test_where_the_engine_cannot_run_the_choice_a_near_job_verifies_it():
    result = plan(model="llama3-405b", accelerator="h100", ranks=2048, global_batch=2048, precision="fp8")
    job, row = as_run(result), result.forecast.rows[0]
    assert why_not(job, 2048, Room(H100_BYTES)) is None
    assert (job.parallel.tp, job.parallel.pp, job.precision) == (
        row["parallel.tp"],
        row["parallel.pp"],
        "bf16",
    )
    assert re.search(
        "has no fp8, so this has .*precision=bf16. Its forecast is", result.forecast.recipes[0].remarks[0]
    )
    assert "--fp8-format hybrid" in result.forecast.recipes[1].words


@pytest.mark.parametrize("job", [{"model": "llama3-405b"}, {"model": "llama3-70b", "global_batch": 96}])
def test_if_nothing_fits_it_says_how_many_gpus_would(job):
    with pytest.raises(UsageError, match=r"no layout .* fits on 8 GPUs.*the smallest needs") as refusal:
        plan(ranks=8, accelerator="h100", **job)
    enough = int(re.search(r"give -n (\d+)", str(refusal.value))[1])
    assert values(plan(ranks=enough, accelerator="h100", **job))
    with pytest.raises(UsageError, match="no layout"):
        plan(ranks=enough - 8, accelerator="h100", **job)


def test_a_layout_that_does_not_fit_is_forecast_as_it_stands(cli_here):
    Path("rows.csv").write_text("ranks,parallel.tp,parallel.pp,recompute\n512,1,1,\n512,8,8,full\n")
    done = cli_here("plan", *WORDS, "--layouts", "rows.csv", "-o", "out")
    assert done.code == 0, done.err
    assert values(trainmark.load("out"), "peak_memory")[0] > 10 * H100_BYTES
    assert "Row 0 does not fit" in done.out


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": None}, "name a model"),
        ({"model": "cnn"}, "no language model"),
        ({"accelerator": None}, "name the GPU"),
        ({"accelerator": "h10"}, "did you mean h100"),
        ({"accelerator": "a100-80gb", "precision": "fp8"}, "no fp8 peak for a100-80gb"),
        ({"ranks": None}, "number of GPUs is not given"),
        ({"ranks": [8, 16]}, "one number of GPUs"),
        ({"network": "400Gb"}, "bits or bytes"),
        ({"network": "400"}, "needs a unit"),
        ({"tokens": "15TiB"}, "number of tokens"),
        ({"price": -1}, "at least 0"),
        ({"parallel.tp": 3}, "parallel.tp=3 does not divide llm.heads"),
        ({"parallel.dp": 8}, "set it with -n"),
        ({"tokns": 1}, "did you mean tokens"),
        ({"ranks": 509}, "It fits on .*512 GPUs"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(changes, cause):
    with pytest.raises(UsageError, match=cause):
        plan(**{key: value for key, value in (LLAMA_70B | changes).items() if value is not None})
    assert not list(Path().iterdir())


@pytest.mark.parametrize("tokens", ["1.5T", "1500B", "1.5e12", "1.5 trillion", 1_500_000_000_000])
def test_tokens_are_decimal_and_a_network_may_be_in_bits(tokens):
    stored = forecast(LLAMA_70B | LAYOUT, tokens=tokens, network="3200Gb/s").settings
    assert (stored["tokens"], stored["network"]) == (1.5e12, 400e9)


def test_goodput_is_the_rehearsals_formula():
    costs = {"checkpoint_time": 60, "restart_time": 900, "host_mtbf": 64 * 7200}
    job = LLAMA_70B | LAYOUT
    chosen, best = forecast(job, projection=costs, checkpoint_every=3000), forecast(job, projection=costs)
    assert values(chosen, "goodput") == [pytest.approx(3000 / ((7200 + 900) * math.expm1(3060 / 7200)))]
    assert best.metric("checkpoint_interval").value == pytest.approx(math.sqrt(2 * 60 * 7200), rel=0.1)
    assert values(best, "goodput") > values(chosen, "goodput")
    assert {
        inputs(best)[name].origin for name in ("Checkpoint time", "Restart time", "Time between failures")
    } == {"given"}
    assert values(forecast(job, mtbf="none"), "goodput") == [1.0]


def test_the_storage_that_it_asks_for_keeps_the_loss_near_five_percent():
    job = LLAMA_70B | LAYOUT | {"mtbf": "6h", "projection.restart_time": 0}
    needed = forecast(job).metric("storage_bandwidth", use="checkpoint").value
    assert values(forecast(job, checkpoint_bandwidth=needed), "goodput") == [pytest.approx(0.95, abs=0.005)]


def test_a_job_that_never_reaches_a_checkpoint_gets_no_time():
    result = plan(**LLAMA_8B, tokens="1T", price=1, mtbf=1, checkpoint_bandwidth="1MB")
    assert not result.select("training_time") + result.select("cost") + result.select("time_saved")
    assert "would never end" in result.unknown[0].message


@pytest.mark.parametrize(
    ("planted", "change"),
    [
        ({"network": "25Gb/s"}, "network"),
        (
            {
                "accelerator": "a100-40gb",
                "sequence_length": 32768,
                "parallel.tp": 1,
                "parallel.cp": 1,
                "ranks": 64,
                "global_batch": 64,
                "llm.vocab": 8,
                "llm.layers": 12,
                "parallel.pp": 1,
            },
            "memory",
        ),
        ({"checkpoint_every": 60, "checkpoint_bandwidth": "1GB"}, "checkpoints"),
        ({"mtbf": "1h", "projection.restart_time": "1h"}, "failures"),
    ],
)
def test_what_would_help_most_is_what_was_planted(planted, change):
    saved = plan(**LLAMA_8B | planted).select("time_saved")
    most = max(saved, key=lambda each: each.value)
    assert (most.labels["change"], most.value > 0.1) == (change, True)


def test_more_gpus_take_less_time_and_cost_more():
    result = plan(**LLAMA_70B, tokens="2T", price=2)
    times_s, costs = values(result, "best_training_time"), values(result, "best_cost")
    assert [each.labels["ranks"] for each in result.select("best_cost")] == [64, 128, 256, 512, 1024, 2048]
    assert times_s == sorted(times_s, reverse=True)
    assert costs[3:] == sorted(costs[3:])
    assert costs[3] == result.metric("cost", row=0).value


def test_a_size_that_divides_badly_is_set_against_a_round_one():
    result = plan(**LLAMA_70B | {"ranks": 520}, mtbf="10h")
    rates = {each.labels["ranks"]: each.value for each in result.select("kept_tokens_per_second")}
    assert list(rates) == [64, 128, 256, 512, 520, 1024, 2048]
    assert (
        f"Using only 512 of the 520 GPUs would save {1 - rates[520] / rates[512]:.0%}" in result.warnings[0]
    )
    twice = plan(**LLAMA_70B | {"ranks": 1024}, mtbf=36000 * 520 / 1024)
    assert rates[1024] == pytest.approx(twice.metric("kept_tokens_per_second", ranks=1024).value)


def test_a_refusal_names_a_key_that_is_held_without_being_given():
    with pytest.raises(UsageError, match=r"with batch_size=64, .*global_batch=16"):
        plan(model="llm", device="emulated", ranks=4, global_batch=16)


def test_every_format_says_forecast_and_none_passes(cli_here):
    done = cli_here("plan", *WORDS, "-o", "out")
    assert done.code == 0, done.err
    result, page = trainmark.load("out"), text_of(Path("out/report.html").read_text())
    assert (result.verdict, result.checks) == ("skipped", [])
    assert done.out.startswith("FORECAST")
    assert " ".join(result.forecast.recipes[0].words) in done.out
    for words in ("Training time by GPUs", "Cost by GPUs", "would help most", "Megatron-LM", "torchtitan"):
        assert words in page
    exports = {
        kind: cli_here("report", "out", "--format", kind).out
        for kind in ("markdown", "csv", "junit", "prometheus")
    }
    for text in (done.out, page, *exports.values()):
        assert "forecast" in text.lower()
        assert "PASS" not in text
    assert all(
        case.find("skipped") is not None for case in ElementTree.fromstring(exports["junit"]).iter("testcase")
    )
    for words in (["compare", "out", "out"], ["history", "out", "--no-report"]):
        judged = cli_here(*words)
        assert judged.code in (2, 4)
        assert "forecast" in judged.out + judged.err


def test_the_reports_command_repeats_the_forecast(cli_here):
    Path("my runs.csv").write_text("ranks,global_batch,strategy,measured_step_time\n64,64,fsdp,9.5\n")
    assert cli_here("plan", *WORDS, "--measured", "my runs.csv", "-o", "first").code == 0
    line = text_of(Path("first/report.html").read_text()).partition("Repeat this run ")[2]
    again = json.loads(cli_here(*shlex.split(line)[1:], "--json").out)
    assert again["metrics"] == json.loads(Path("first/result.json").read_text())["metrics"]


def test_it_needs_no_torch_and_takes_no_notice_of_a_launcher(start):
    code = "import sys; sys.modules['torch'] = None; from trainmark.__main__ import main; main()"
    launcher = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    done = start("-c", code, "plan", *WORDS, env=launcher).finish()
    assert (done.code, "FORECAST" in done.out) == (0, True), done.err


def test_a_hugging_face_config_gives_the_shape():
    shape = {"num_hidden_layers": 6, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    Path("config.json").write_text(json.dumps({"model_type": "llama", "intermediate_size": 1408} | shape))
    result = plan(model="hf:.", accelerator="h100", ranks=8, sequence_length=1024, llm={"layers": 4})
    llm = as_run(result).llm
    assert (llm.layers, llm.hidden, llm.kv_heads, llm.ffn, llm.vocab) == (4, 512, 2, 1408, 32000)


@pytest.mark.ranks
def test_the_command_that_verifies_a_plan_runs_and_calibrates_the_next(cli_here):
    job = {
        "model": "llm",
        "device": "emulated",
        "ranks": 2,
        "step_time": "20ms",
        "batch_size": 1,
        "accumulate": 2,
    }
    job |= {"llm.hidden": 16, "llm.ffn": 16, "llm.vocab": 16, "sequence_length": 16}
    first = plan(**job)
    done = cli_here(*shlex.split(" ".join(first.forecast.recipes[0].words))[1:], "-o", "verified")
    assert done.code == 0, done.err
    step_s = trainmark.load("verified").metric("step_time").value
    again = forecast(first.forecast.rows[0], **job, from_runs="verified")
    assert inputs(again)["Calibrating steps"].value == 1
    assert again.forecast.recipes[0].title == "This layout was verified by verified"
    elsewhere = forecast(first.forecast.rows[0] | {"accelerator": "h100"}, **job, from_runs="verified")
    assert elsewhere.forecast.recipes[0].title == "Verify it"
    verified = inputs(again)["Step time on 2 ranks"]
    assert verified.value == pytest.approx(step_s, rel=0.05)
    assert verified.source == f"verified, forecast at {format_seconds(values(first)[0])}"
    assert abs(math.log(values(again)[0] / step_s)) <= max(0.02, abs(math.log(values(first)[0] / step_s)) / 2)
