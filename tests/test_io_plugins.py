"""Formats, stores and loaders from another package, and the storage effects that they let us plant."""

from pathlib import Path

import pytest
from workloads import STORED, attempt, files_in, generate, ids_read, run, value

from trainmark import UsageError
from trainmark.data import catalog

SLOW = {"storage__storage_type": "slow"}

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("plug_ins")]


@pytest.mark.parametrize("loader", ["in_turn", "pytorch", "tensorflow", "dali", "native"])
def test_plug_ins_compose_and_the_store_sees_each_file_opened_once(loader):
    generate(format="hex", **SLOW)
    result = run(
        format="hex", loader=loader, ranks=2, threads=2, verify=True, dataset__keep_files=False, **SLOW
    )
    for rank, ids in enumerate(ids_read(result)):
        assert sorted(ids) == list(range(4 * rank, 4 * rank + 4))
        assert sorted(Path(f"opened-{rank}").read_text().split()) == [
            f"train/img_{i}_of_8.hex" for i in sorted(ids)
        ]
    assert value(result, "bytes_read") == 8 * 2049 and not result.select("cached_fraction")
    assert files_in() == {}


@pytest.mark.parametrize("name", STORED)
def test_every_format_works_on_another_store(name):
    assert ids_read(run(generate=True, format=name, verify=True, **SLOW)) == [list(range(8))]


@pytest.mark.alone
def test_slow_reads_are_measured_and_a_queue_is_advised(monkeypatch):
    monkeypatch.setenv("SLOW_S", "0.1")
    result = run(generate=True, format="npy", files=24, ranks=2, compute="25ms", **SLOW)
    assert [finding.kind for finding in result.findings] == ["client_queue"]
    assert 0.19 < value(result, "accelerator_utilization") < 0.28
    assert 0.1 <= result.metric("read_latency", epoch=1).stats.median < 0.13
    assert 15 < value(result, "read_bandwidth") / 1152 <= 20
    assert result.check("accelerator_utilization").advice.startswith("Set reader.queue_depth=")


@pytest.mark.alone
def test_a_rank_with_a_slow_way_to_the_storage_is_named(monkeypatch):
    monkeypatch.setenv("SLOW_S", "0.1")
    monkeypatch.setenv("SLOW_RANK", "2")
    result = run(generate=True, files=24, ranks=3, compute="25ms", **SLOW)
    assert [(finding.kind, finding.ranks) for finding in result.findings] == [("slow_rank", [2])]


@pytest.mark.parametrize("method", ["prepare", "batches", "close"])
def test_a_dali_worker_that_dies_with_a_lock_fails_its_rank_without_the_timeout(method, monkeypatch):
    monkeypatch.setenv("DIES_IN", method)
    (error,) = attempt(generate=True, loader="dying_dali", threads=2, timeout=30).errors
    assert "a worker of DALI has ended" in error.message


@pytest.mark.idle
def test_a_read_that_hangs_ends_the_run(monkeypatch):
    generate(**SLOW)
    monkeypatch.setenv("SLOW_S", "3600")
    monkeypatch.setenv("SLOW_RANK", "1")
    (error,) = attempt(ranks=2, timeout=3, **SLOW).errors
    assert (error.rank, error.phase) == (1, "training in epoch 1")


def test_a_loader_that_drops_batches_fails_the_run():
    assert "no whole batch for step 5" in attempt(generate=True, loader="lazy", threads=2).errors[0].message


@pytest.mark.parametrize(
    ("name", "message"),
    [("unfinished", "lacks write"), ("misfit", "not a subclass"), ("broken", "cannot be loaded")],
)
def test_a_faulty_plug_in_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        attempt(format=name)


@pytest.mark.parametrize(
    ("given", "extra"), [({"format": "parquet"}, "parquet"), ({"loader": "dali"}, "dali")]
)
def test_a_missing_extra_gives_its_install_command(monkeypatch, given, extra):
    monkeypatch.setattr(catalog, "is_installed", lambda _: False)
    with pytest.raises(UsageError, match=rf"pip install 'trainmark\[{extra}\]'"):
        attempt(generate=True, **given)
