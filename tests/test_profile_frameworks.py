"""`trainmark profile` under the frameworks that run a training loop for their users."""

import pytest
from profiles import SCRIPTS, kinds, profiled, spent
from support import program

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize(
    ("framework", "ranks", "launcher"),
    [
        ("trainer", 1, ["python"]),
        ("accelerate", 1, ["accelerate", "launch", "--cpu"]),
        ("lightning", 2, ["python"]),
    ],
)
def test_a_slow_loader_is_found_under_a_framework(cli, framework, ranks, launcher):
    done = profiled(cli, program(launcher[0]), *launcher[1:], SCRIPTS / "frameworks.py", framework, ranks)
    assert kinds(done.result)[0] == "loss_to_data" and done.result.metric("steps").value == 6
    for rank in range(ranks):
        parts = spent(done.result, rank)
        assert parts["data"] == pytest.approx(done.printed[rank]["data"], rel=0.1)
        assert parts["evaluation"] >= 0.1 and parts["checkpoint"] > 0
