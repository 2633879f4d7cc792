import json
import statistics
from pathlib import Path

import pytest
import torch
from support import BRIEF, ROOT, TINY

import trainmark
from trainmark import Result, UsageError
from trainmark.core import owned, secrets
from trainmark.core.folder import SAMPLES

SCHEMA = ROOT / "docs" / "result.schema.json"
STORED = sorted((ROOT / "tests" / "data").glob("result-*.json"))


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return trainmark.validate(ranks=2, out=tmp_path_factory.mktemp("run"), **BRIEF, **TINY)


@pytest.mark.ranks
def test_a_result_reads_back_whole(result):
    assert trainmark.load(result.folder) == trainmark.load(result.folder / "result.json") == result


@pytest.mark.ranks
def test_a_result_follows_the_published_schema(result):
    jsonschema = pytest.importorskip("jsonschema")
    assert json.loads(SCHEMA.read_text()) == Result.model_json_schema(), "run `make docs`"
    for file in (result.folder / "result.json", *STORED):
        jsonschema.validate(
            json.loads(file.read_text(), parse_constant=pytest.fail), json.loads(SCHEMA.read_text())
        )


@pytest.mark.ranks
def test_a_result_has_the_published_names(result):
    assert {(metric.benchmark, metric.name, *metric.labels) for metric in result.metrics} >= {
        *(("scaling", name, "ranks") for name in ("throughput", "step_time", "scaling_efficiency")),
        *(("gradient-sync", name, "ranks") for name in ("gradient_bytes", "sync_time", "exposed_sync_time")),
        ("gradient-sync", "communication_overhead", "ranks"),
        ("memory", "peak_memory", "ranks", "rank"),
        ("memory", "memory_imbalance", "ranks"),
        *(("recovery", name, "ranks", "failed", "fault") for name in ("recovery_time", "lost_steps")),
        ("recovery", "recovery_phase_time", "ranks", "failed", "fault", "phase"),
        *(("sustained", name, "ranks") for name in ("throughput", "throughput_drift", "memory_growth")),
    }


@pytest.mark.ranks
def test_a_result_records_what_ran_where(result):
    assert (result.system.device, result.system.backend, result.system.hosts[0].ranks) == (
        "emulated",
        "gloo",
        2,
    )
    assert result.system.versions["torch"].startswith(torch.__version__.partition("+")[0])
    assert (result.settings["step_time"], result.settings["targets"]["recovery_time"]) == (0.005, 30)


@pytest.mark.ranks
def test_every_timing_can_be_worked_out_again_from_its_samples(result):
    lines = [json.loads(line) for line in (result.folder / "samples.jsonl").read_text().splitlines()]
    samples = {(line["benchmark"], line["name"], str(line["labels"])): line["values"] for line in lines}
    timings = [metric for metric in result.metrics if metric.stats]
    assert len(timings) >= 5
    for metric in timings:
        values = samples[metric.benchmark, metric.name, str(metric.labels)]
        assert (metric.stats.count, metric.value) == (len(values), pytest.approx(statistics.fmean(values)))


def test_stored_results_of_every_format_open_whole():
    def contains(now, then):
        if isinstance(then, dict):
            return all(key in now and contains(now[key], value) for key, value in then.items())
        if isinstance(then, list):
            return len(now) == len(then) and all(map(contains, now, then))
        return now == then

    assert STORED
    for file in STORED:
        assert contains(trainmark.load(file).model_dump(mode="json"), json.loads(file.read_text()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"schema": 1, "sta', "damaged"),
        ("[]", "not a trainmark result"),
        ('{"schema": 99}', "upgrade"),
        ('{"schema": 1}', "status"),
    ],
)
def test_what_is_not_a_result_is_refused(text, message):
    Path("result.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        trainmark.load(".")


@pytest.mark.ranks
def test_a_result_is_replaced_only_when_asked_and_nothing_else_is_touched():
    first = trainmark.run("memory", ranks=1, out="r", **TINY)
    Path("r/notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="--overwrite"):
        trainmark.run("memory", ranks=1, out="r", **TINY)
    with pytest.raises(UsageError, match="no file"):
        trainmark.run("memory", ranks=1, out="r", overwrite=True, model="absent.py:f", **TINY)
    assert trainmark.load("r") == first
    assert trainmark.run("memory", ranks=1, out="r", overwrite=True, seed=5, **TINY).settings["seed"] == 5
    assert Path("r/notes.txt").read_text() == "mine"
    with pytest.raises(UsageError, match="is a file"):
        trainmark.run("memory", ranks=1, out="r/notes.txt", **TINY)


def test_secrets_are_redacted():
    tree = {"api_key": "k", "text": "see https://me:pw@host/ and long-token-value", "tokens": "kept", "n": 1}
    assert secrets.redact(
        tree, secrets.secret_values({"HF_TOKEN": "long-token-value", "PATH": "see https"})
    ) == {
        "api_key": "[redacted]",
        "text": "see https://me:[redacted]@host/ and [redacted]",
        "tokens": "kept",
        "n": 1,
    }


@pytest.mark.ranks
def test_what_was_measured_is_returned_when_the_disk_is_full(monkeypatch):
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    reopen, full = owned.reopen, Path("/dev/full")
    monkeypatch.setattr(
        owned, "reopen", lambda path: full.open("wb") if path.name == SAMPLES else reopen(path)
    )
    result = trainmark.run("memory", "sustained", ranks=1, out="r", **BRIEF, **TINY)
    assert result.status == "failed" and "No space left" in result.errors[0].message
    assert result.metric("peak_memory").value > 0


@pytest.mark.ranks
def test_what_was_measured_is_returned_when_the_folder_goes_away():
    Path("remover.py").write_text(
        "import shutil, torch\n"
        "def build(batch_size):\n"
        "    shutil.rmtree('r', ignore_errors=True)\n"
        "    return torch.nn.Linear(2, 2), torch.ones(batch_size, 2)\n"
    )
    result = trainmark.run("memory", ranks=1, out="r", model="remover.py:build", device="cpu")
    assert (result.status, result.folder) == ("failed", None) and "cannot save" in result.errors[0].message
    assert result.metric("peak_memory").value > 0
