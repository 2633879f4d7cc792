"""`tune`: on real ranks, and its search against a cluster whose times are known."""

import random
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from rich.console import Console
from support import TINY, TINY_WORDS
from typer.testing import CliRunner

import trainmark
from trainmark.analysis.formulas import PairedSteps
from trainmark.benchmarks.base import Context
from trainmark.benchmarks.tune import choices, measure
from trainmark.benchmarks.tune.view import advice
from trainmark.cli.main import app
from trainmark.report import terminal

pytestmark = pytest.mark.ranks

MIB = 2**20


def shown(result):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(terminal.render(result, 200))
    return capture.get()


@pytest.mark.alone
def test_a_planted_delay_is_spread_over_more_batches():
    words = ["step_time=20ms", "inject.sync_delay=30ms", "targets.communication_overhead=0.55", "budget=9s"]
    fixed = ["--device", "emulated", "-n", "2", "tensor_dims=[32,32]", "compression=none", "bucket_size=1MiB"]
    done = CliRunner().invoke(app, ["tune", "-o", "out", *words, *fixed])
    result = trainmark.load("out")
    assert (done.exit_code, result.errors) == (0, [])
    gain = result.metric("throughput_gain", accumulate=2, compression="none", bucket_size=MIB)
    assert gain.value == pytest.approx(50 / 35 - 1, abs=0.15)
    assert result.metric("communication_overhead", choice="default").value == pytest.approx(0.6, abs=0.1)
    assert "Changed training" in done.output


@pytest.fixture
def known(monkeypatch):
    """Runs `tune` where a step takes 200 ms for each batch, and `wait_s(settings, run)` for its gradients."""
    clock, runs, noise = SimpleNamespace(now=0.0), [], random.Random(0)

    def run_tune(wait_s, **given):
        def run(_context, _function, spec, paired, phase, ranks):
            settings = spec.settings
            runs.append((phase.partition(",")[0], choices.Choice.of(settings)))
            local_s = [0.2 * settings.accumulate] * settings.steps
            step_s = [each + wait_s(settings, phase) + noise.uniform(0, 0.001) for each in local_s]
            clock.now += 1 + 2 * step_s[0] + sum(step_s) + (sum(local_s) + local_s[0]) * paired
            return [PairedSteps(step_s, local_s * paired, [0.0] * settings.steps)] * ranks

        monkeypatch.setattr(Context, "run", run)
        monkeypatch.setattr(measure, "time", SimpleNamespace(monotonic=lambda: clock.now))
        model = {"device": "emulated", "ranks": 2, "tensor_count": 8, "tensor_dims": [512, 512]}
        return trainmark.run("tune", **model | given), runs, clock.now

    return run_tune


def best_at_2_mib(settings, _phase):
    return (0.04 if settings.bucket_size == 2 * MIB else 0.08) / (1 if settings.compression == "none" else 2)


def test_the_best_of_each_setting_is_found_confirmed_and_marked(known):
    result, runs, took_s = known(best_at_2_mib, budget=200)
    assert result.metric("throughput_gain", choice="exact", bucket_size=2 * MIB).value == pytest.approx(
        280 / 240 - 1, abs=0.005
    )
    changed = result.metric("throughput_gain", bucket_size=2 * MIB, compression="fp16", accumulate=2)
    assert changed.value == pytest.approx(280 / 210 - 1, abs=0.005)
    confirming = [choice for phase, choice in runs if phase == "confirming"]
    assert len(set(confirming[:3])) == 3 and confirming[3:6] == confirming[2::-1]
    assert 140 < took_s <= 200
    text = shown(result)
    assert "CHANGES THE NUMERICS" in text and "CHANGES THE EFFECTIVE BATCH: it is 2 times" in text

    def paste(code):
        names = {"DDP": torch.nn.parallel.DistributedDataParallel, "model": torch.nn.Linear(2, 1, bias=False)}
        exec(code, names)  # noqa: S102
        names["model"](torch.full((1, 2), 1 / 3)).sum().backward()
        dist.barrier()
        return names["model"].bucket_bytes_cap, float(names["model"].module.weight.grad[0, 0])

    *_, (_, code) = advice(result)
    pasted = trainmark.launch(paste, "\n".join(code), ranks=1, device="cpu")
    assert pasted == [(2 * MIB, float(torch.tensor(1 / 3).half()))]


@pytest.mark.parametrize("given", [{"bucket_size": MIB}, {"compression": "none"}, {"accumulate": 1}])
def test_a_given_setting_is_held(known, given):
    _, runs, _ = known(best_at_2_mib, budget=400, **given)
    tried = {key: {getattr(choice, key) for _, choice in runs} for key in vars(runs[0][1])}
    assert {key: values for key, values in tried.items() if len(values) == 1} == {
        key: {value} for key, value in given.items()
    }


def test_a_winner_that_was_only_lucky_is_no_gain(known):
    def lucky(settings, phase):
        return 0.001 if settings.bucket_size == MIB and phase == "searching" else 0.008

    result, _, _ = known(lucky)
    assert result.metric("throughput_gain", bucket_size=MIB).value == pytest.approx(0, abs=0.002)
    assert "No gain." in shown(result) and "DDP(" not in shown(result) and result.meets_requirements


def test_a_gain_that_noise_hides_is_not_recommended(known):
    def erratic(settings, phase):
        return 0.04 if settings.bucket_size != MIB else 0.1 if "round 2 " in phase else 0.02

    result, _, _ = known(erratic, accumulate=1, compression="none")
    assert result.metric("throughput_gain").value > 0.02
    assert "raise budget" in shown(result) and "DDP(" not in shown(result)


def test_a_choice_that_fails_is_left_out_and_named(known):
    def failing(settings, phase):
        if settings.compression == "fp16":
            raise trainmark.RankError(1, "warming up", "planted")
        return best_at_2_mib(settings, phase)

    result, _, _ = known(failing, accumulate=1)
    assert "compression=fp16 accumulate=1 is left out, as rank 1 failed" in " ".join(result.warnings)
    assert result.metric("throughput_gain").labels["choice"] == "exact"


@pytest.mark.parametrize("budget", [45, 60, 90])
def test_a_tight_budget_is_kept(known, budget):
    result, _, took_s = known(best_at_2_mib, budget=budget)
    assert took_s <= budget and result.metric("confirming_rounds").value >= 3


def test_a_budget_that_is_too_short_says_what_is_needed(known):
    result, runs, _ = known(best_at_2_mib, budget=10)
    assert len(runs) == 1 and result.select("throughput") == []
    needed = re.search(r"budget=10s is too short .* about ([\d.]+) s", result.errors[0].message)[1]
    assert known(best_at_2_mib, budget=needed)[0].errors == []


def test_bucket_sizes_that_would_cut_the_gradients_alike_are_tried_once():
    found = choices.bucket_choices(choices.Choice(None, "none", 1), [4 * MIB] * 2)
    assert [choice.bucket_size for choice in found] == [MIB, 8 * MIB]


def test_one_rank_is_refused():
    with pytest.raises(trainmark.UsageError, match="nothing to tune"):
        trainmark.run("tune", ranks=1, **TINY)
    assert "not KEY=VALUE" in str(CliRunner().invoke(app, ["tune", "scaling", *TINY_WORDS]).exception)
