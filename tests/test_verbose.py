"""`--verbose`: the debug log of a whole command."""

import logging
import re
from pathlib import Path

import pytest
import workloads
from support import TINY, TINY_WORDS

import trainmark

pytestmark = pytest.mark.ranks

LINE = re.compile(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+ DEBUG trainmark.*$", re.M)


def test_the_log_tells_what_the_supervisor_and_each_rank_did(cli_here):
    done = cli_here("run", "memory", "-n", "2", *TINY_WORDS, "--verbose", "--json", "--exit-zero", "-o", "r")
    assert (done.code, done.out) == (0, Path("r/result.json").read_text())
    log = Path("r/trainmark.log").read_text()
    assert LINE.findall(log) == LINE.findall(done.err)
    for words in (
        "Starting memory",
        "rank 0.*building the model",
        "rank 1.*building the model",
        "as complete",
    ):
        assert re.search(words, log), words


def test_secrets_stay_out_of_it(cli):
    secrets = {"AWS_SECRET_ACCESS_KEY": "from-the-environment", "HF_TOKEN": "hf_in-a-path"}
    words = workloads.words(generate=True, folder="data-hf_in-a-path")
    key = "storage.storage_options.secret_access_key=typed-by-the-user"
    done = cli(*words, key, "--verbose", "--exit-zero", "-o", "r", env=secrets)
    log = Path("r/trainmark.log").read_text()
    assert done.code == 0 and "data-[redacted]" in log
    for secret in (*secrets.values(), "typed-by-the-user"):
        assert secret not in log + done.err


def test_a_later_run_without_it_is_quiet_and_leaves_no_stale_log(capfd):
    trainmark.run("memory", ranks=1, out="r", verbose=True, **TINY)
    assert LINE.search(capfd.readouterr().err) and Path("r/trainmark.log").exists()
    trainmark.run("memory", ranks=1, out="r", overwrite=True, **TINY)
    assert not LINE.search(capfd.readouterr().err) and not Path("r/trainmark.log").exists()
    assert logging.getLogger("trainmark").handlers == []
