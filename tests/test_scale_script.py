"""`benchmarks/scale.py` calls internal functions, so a change to them must not leave it broken."""

import pytest
from support import ROOT


@pytest.mark.slow
def test_the_planted_rank_and_host_are_named_among_64_ranks(start):
    done = start(ROOT / "benchmarks" / "scale.py", 64).finish()
    assert "Rank 36 on node4 takes" in done.out and "Host node1 is slow" in done.out
    assert "Traceback" not in done.out + done.err
