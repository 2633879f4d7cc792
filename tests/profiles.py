"""What the tests of `trainmark profile` share."""

import json
import sys
from pathlib import Path

import trainmark

SCRIPTS = Path(__file__).parent / "profiled"
DDP = SCRIPTS / "ddp.py"
TWO_RANKS = [sys.executable, DDP, "--fork"]


def profiled(cli, *command, options=(), code=0, **more):
    """Return the finished command, with the saved `result`, and what each rank `printed` of itself."""
    done = cli("profile", "-o", "run", "--overwrite", *options, "--", *command, **more)
    assert done.code == code, done.err
    done.result, done.printed = trainmark.load("run"), printed(done.out)
    return done


def printed(output):
    lines = (json.loads(line) for line in output.splitlines() if line.startswith('{"rank"'))
    return {each["rank"]: each for each in lines}


def spent(result, rank):
    return {each.labels["part"]: each.value for each in result.select("time_spent", rank=rank)}


def kinds(result):
    return [each.kind for each in result.findings]


def finding(result, kind):
    [found] = [each for each in result.findings if each.kind == kind]
    return found
