"""Joins the ranks once, and does a run for each line that rank 0 reads, so that a test can change the network
between runs."""

import json
import sys
from pathlib import Path

from trainmark.suite.execution import Execution
from trainmark.suite.plan import read_request

from trainmark.cli.launched import lead_or_follow


def serve(cluster):
    with Path(sys.argv[1]).open() as orders:
        for names, settings, out in map(json.loads, orders):
            Execution(
                read_request(names, settings, None, quick=False), Path(out), False, cluster=cluster
            ).run()
            Path(out, "done").touch()
    return 0


sys.exit(lead_or_follow(serve, lambda command: command()))
