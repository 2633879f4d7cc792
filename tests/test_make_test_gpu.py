"""`make test-gpu` never passes without having run."""

import pytest
from support import ROOT

pytestmark = pytest.mark.slow
SCRIPT = ROOT / "tests" / "run_gpu_tests.py"


def test_without_a_gpu_it_fails(start):
    done = start(SCRIPT, env={"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}).finish()
    assert done.code == 1 and "finds no GPU" in done.err


def test_it_names_the_missing_packages(start):
    done = start("-S", SCRIPT).finish()
    assert done.code == 1 and "pydantic" in done.err and "Traceback" not in done.err
