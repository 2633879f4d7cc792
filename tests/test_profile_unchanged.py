"""A job computes and prints under `trainmark profile` what it would without it."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from profiles import DDP, SCRIPTS, finding, printed, profiled

pytestmark = pytest.mark.ranks


def test_the_results_are_bit_identical_in_an_environment_without_trainmark(cli, start):
    venv.create("bare", symlinks=True)
    [packages] = Path("bare").glob("lib/*/site-packages")
    (packages / "torch.pth").write_text(
        str(Path(torch.__file__).parent.parent)
    )  # its .pth files are not read
    assert subprocess.run(["bare/bin/python", "-c", "import trainmark.api"], capture_output=True).returncode
    job = [
        "bare/bin/python",
        DDP,
        "--fork",
        "--steps",
        9,
        "--compute",
        0,
        "--accumulate",
        3,
        "--two-optimizers",
    ]
    job += ["--width", 2000, "--workers", 1]
    plain = start(*job, python=False).finish()
    done = profiled(cli, *job, options=["--json"])
    assert {rank: own["losses"] for rank, own in printed(done.err).items()} == {
        rank: own["losses"] for rank, own in printed(plain.out).items()
    }
    assert (
        len(printed(plain.out)) == 2
        and "USDT" not in done.err
        and json.loads(done.out)["status"] == "complete"
    )
    assert done.result.metric("steps").value == 9
    gradient_bytes = 4 * (2000 * 2000 + 4 * 2000 + 1)
    assert done.result.metric("message_bytes", op="all_reduce").value == 3 * gradient_bytes
    assert "reduced 3 times in a step" in finding(done.result, "loss_to_communication").message


def test_the_features_of_torch_work_and_print_as_without_it(cli, start):
    script = SCRIPTS / "torch_features.py"
    plain = start(script).finish()
    done = profiled(cli, sys.executable, script, code=1)
    assert done.out == plain.out and done.result.metric("steps").value == 15
    assert plain.err[plain.err.index("Traceback") :] in done.err


def test_the_job_goes_on_if_the_timers_fail(cli):
    sabotage = "sys.modules['_trainmark_attach.ledger'].Ledger.advance = None"
    job = (
        f"import runpy, sys, torch; {sabotage}; sys.argv[1:] = ['--steps', '3']; runpy.run_path({str(DDP)!r})"
    )
    done = profiled(cli, sys.executable, "-c", job)
    assert len(done.printed[0]["losses"]) == 3 and done.result.findings == []
    assert "TypeError" in " ".join(each.message for each in done.result.unknown)
