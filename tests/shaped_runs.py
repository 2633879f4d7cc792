"""Joins the ranks once, and does a run for each line that rank 0 reads, so that a test can change the network
between runs."""

import json
import sys
from pathlib import Path

from trainmark.cli.launched import run_on_first_process
from trainmark.runner.execute import execute
from trainmark.runner.plan import plan_benchmarks
from trainmark.runner.recorder import Recorder


def serve(cluster):
    with Path(sys.argv[1]).open() as orders:
        for names, settings, out in map(json.loads, orders):
            execute(plan_benchmarks(names, settings, None, quick=False), cluster, Recorder(Path(out)))
            Path(out, "done").touch()
    return 0


sys.exit(run_on_first_process(serve, lambda command: command()))
