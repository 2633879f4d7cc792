import json
import re
from pathlib import Path

import pytest
from support import MODELS, TINY_WORDS

import trainmark
from trainmark.benchmarks.scorecard import SCORECARD

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize(
    "words", [["--help"], ["validate", "--help"], ["list"], ["run", "scaling", "stepz=1"]]
)
def test_help_and_refusals_do_not_import_torch(start, words):
    done = start("-X", "importtime", "-m", "trainmark", *words).finish()
    imported = re.findall(r"\| +(\S+)$", done.err, re.MULTILINE)
    assert "trainmark.cli.helptext" in imported and "torch" not in imported


def test_list(cli):
    assert {*SCORECARD, "transformer", "hf:NAME"} <= set(cli("list").out.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run"], "name a benchmark"),
        (["run", "gradient_sync"], "did you mean gradient-sync"),
        (["validate", "scaling"], "not KEY=VALUE"),
        (["validate", "[bold]x=1"], "'[bold]x'"),
        (["validate", "-n", "two"], "ranks=two"),
        (["validate", "--config", "absent.yaml"], "cannot read absent.yaml"),
    ],
)
def test_bad_input_exits_2_with_one_line(cli, words, message):
    require_refusal(cli(*words), message)


def test_a_gpu_that_is_missing_is_bad_input(cli_here, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    require_refusal(cli_here("validate", "--device", "cuda"), "needs a GPU")


def require_refusal(done, message):
    assert (done.code, done.out) == (2, "")
    assert message in done.err.splitlines()[-1] and "Traceback" not in done.err
    assert not Path("runs").exists()


@pytest.mark.alone
def test_the_scorecard(cli):
    done = cli("validate", *TINY_WORDS, "duration=300ms", "inject.ballast_rank=1", "inject.ballast=64MiB")
    assert done.code == 1, done.err
    stages = [line for line in done.err.splitlines() if ":" not in line]  # a slow stage logs its progress too
    assert stages == ["preparing", *(f"[{n}/5] {name}" for n, name in enumerate(SCORECARD, 1))]
    card = done.out.partition("\n\n")[0].splitlines()
    [verdict] = [index for index, line in enumerate(card) if line.startswith("FAIL")]
    assert verdict < 24 and max(map(len, card)) <= 80
    assert card[0].startswith("EMULATED") and re.search("1 rank +2 ranks +4 ranks +8 ranks", card[1])
    assert re.search(r"Memory imbalance .* < 10% +FAIL", done.out)
    assert re.search(r"Cause: Rank 1 holds 6\d(\.\d)? MiB more.*\n +Try: ", done.out)
    [folder] = Path("runs").iterdir()
    assert f"Score {trainmark.load(folder).score:.1f} of 100" in card[verdict]
    assert f"Saved {folder}/result.json\nSaved {folder}/report.html" in done.out


@pytest.mark.parametrize(
    ("words", "code", "verdict"),
    [
        (["-n", "2", "targets.memory_imbalance=0.9"], 0, "pass"),
        (["-n", "1"], 4, "inconclusive"),
        (["-n", "1", "--exit-zero"], 0, "inconclusive"),
        (["-n", "2", "inject.ballast_rank=0", "inject.ballast=64MB", "--exit-zero"], 0, "fail"),
    ],
)
def test_exit_codes_and_json(cli_here, words, code, verdict):
    skip = "skip=[scaling,gradient-sync,recovery,sustained]"
    done = cli_here("validate", skip, *TINY_WORDS, *words, "--json", "--no-report", "-o", "r")
    assert (done.code, json.loads(done.out)["verdict"]) == (code, verdict)
    assert done.out == Path("r/result.json").read_text() and not Path("r/report.html").exists()


def test_the_second_benchmark_runs_cleanly_after_the_first_fails(cli_here, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "very-secret-words")
    words = [
        "memory",
        "sustained",
        f"model={MODELS}:fails_once",
        "--device",
        "cpu",
        "-n",
        "2",
        "duration=200ms",
    ]
    done = cli_here("run", *words, "--json", "--exit-zero", "-o", "r")
    result = json.loads(done.out)
    assert (done.code, result["status"]) == (3, "failed")
    assert [(error["benchmark"], error["rank"]) for error in result["errors"]] == [("memory", 1)]
    assert {metric["benchmark"] for metric in result["metrics"]} == {"sustained", "hosts"}
    assert (
        "rank 1 failed" in done.err and "own_models.py" in done.err and "chatter from the model" in done.err
    )
    assert "a [red]planted[/red] error, with [redacted]" in done.err
    assert "very-secret-words" not in done.out + done.err


def test_a_refusal_keeps_secrets(cli_here, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "very-secret-words")
    done = cli_here("run", "memory", "-n", "1", f"model={MODELS}:tells_a_secret")
    assert done.code == 2 and "bad token [redacted]" in done.err


def test_a_reader_that_goes_away_does_not_change_the_exit_code(start):
    program = "import os, sys; os.dup2(os.pipe()[1], 1)\n"  # the reading end closes at exec
    program += "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    words = ["-m", "trainmark", "run", "sustained", "-n", "1", "duration=0.1", *TINY_WORDS]
    done = start("-c", program, *words).finish()
    assert (done.code, done.err) == (0, "preparing\n[1/1] sustained\n")
