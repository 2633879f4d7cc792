"""What real DLIO runs wrote and counted."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from workloads import DLIO, OBSERVED, STORED, copy_writable, files_in, needs_dlio

import trainmark
from trainmark.core import keys

pytestmark = [pytest.mark.ranks, needs_dlio]

LOOSE = (".png", ".jpeg", ".csv", ".hdf5")


def replay(case, **more):
    """Times are cut to nothing, unless they are what the case is about."""
    given = keys.parse_assignments(word for word in case["overrides"] if "_time=" not in word)
    quick = {"evaluation.eval_time": 0} | ({} if "_time." in str(given) else {"train.computation_time": 0})
    result = trainmark.io("default", ranks=case["ranks"], **quick | given | more)
    assert result.status == "complete", result.errors
    return result


@pytest.mark.parametrize("name", OBSERVED.get("generation", ()))
def test_generation_matches(name):
    case = OBSERVED["generation"][name]
    replay(case, **{"workflow.train": False})
    ours = {f"data/{path}": size for path, size in files_in().items() if "manifest" not in path}
    assert ours.keys() == case["data_files"].keys()
    for path, size in case["data_files"].items():
        assert ours[path] == (
            pytest.approx(size, rel=0.1, abs=1024 * path.endswith(".hdf5")) if path.endswith(LOOSE) else size
        ), path
    if shapes := case.get("array_shapes_train_then_valid"):
        assert [list(np.load(path).shape) for path in sorted(ours)] == shapes
    if datasets := case.get("datasets"):
        with h5py.File(min(ours)) as file:
            assert {key: list(file[key].shape) for key in file} == datasets


@pytest.mark.parametrize("name", OBSERVED.get("steps", ()))
def test_steps_match(name):
    case = OBSERVED["steps"][name]
    if "first_run" in case:
        replay(case["first_run"])
    ours = {}
    for metric in replay(case).select("steps"):
        if "epoch" in metric.labels:
            phase = {"train": "block1"}.get(metric.labels["phase"], "eval")
            ours.setdefault(str(metric.labels["epoch"]), {})[phase] = metric.value
    assert dict.fromkeys(map(str, range(case["ranks"])), ours) == case["steps_by_rank_epoch_phase"]


@pytest.mark.parametrize("name", [*(name for name in STORED if name != "parquet"), "synthetic"])
def test_dlios_own_data_trains_and_is_left_as_it_is(name):
    copy_writable(DLIO / "datasets" / name / "data", "data")
    before = {path: path.read_bytes() for path in Path("data").rglob("*") if path.is_file()}
    case = {"ranks": 1, "overrides": (DLIO / "datasets" / name / "overrides.txt").read_text().split()}
    result = replay(case, **{"dataset.keep_files": False})
    assert result.metric("samples", phase="train", epoch=2).value == (4 if name in ("png", "jpeg") else 8)
    stored = sum(len(data) for path, data in before.items() if path.parent == Path("data/train"))
    read = result.metric("bytes_read", phase="train", epoch=2).value
    assert read == 0 if name == "synthetic" else 0.5 * stored < read < 1.3 * stored
    assert not any("workload says" in warning for warning in result.warnings)
    assert {path: path.read_bytes() for path in Path("data").rglob("*") if path.is_file()} == before
