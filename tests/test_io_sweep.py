"""`io --sweep`, and two runs side by side."""

import json
import shlex
from pathlib import Path

import pytest
import storage_plugins
from support import wait_for
from workloads import attempt, checkpoint, files_in, generate, run, settings, words

import trainmark
from trainmark.benchmarks.storage.grid import make_grid, parse_sweeps
from trainmark.benchmarks.storage.levelling import Limit, Measured, cache_limit, conclude
from trainmark.core.errors import UsageError
from trainmark.core.folder import load
from trainmark.declarations import Declarations
from trainmark.report import repeat

READERS, SIZE = "reader.read_threads", "dataset.record_length_bytes"
FED, CACHED = Limit("accelerators_fed", "They were fed."), cache_limit(0.9)


def grid_of(*sweeps, **given):
    return make_grid("default", [settings(**given)], parse_sweeps(sweeps))


def test_labels_have_the_current_names_and_the_parsed_values():
    for key, typed, labels in (
        ("train.computation_time", "0,20ms", [0, 0.02]),
        ("reader.odirect", "false,true", ["false", "true"]),
        ("reader.transformed_record_dims", "[2,3],[4,4]", ["[2,3]", "[4,4]"]),
        ("reader.transfer_size", "null,1MiB", ["null", 2**20]),
    ):
        assert grid_of(f"{key}={typed}").values == {key: labels}
    grid = grid_of("++workload.dataset.record_length=4KiB,65536", "ranks=2,4", generate=True)
    assert grid.values == {SIZE: [4096, 65536], "ranks": [2, 4]}
    assert (len(grid.points), grid.request.workload.ranks) == (4, 4)
    assert grid.request.workload.dataset.data_folder == "data"
    assert {each.request.workload.dataset.data_folder for each in grid.points} == {
        f"data/sweep/record_length_bytes-{size}" for size in (4096, 65536)
    }


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        (["ranks"], "is not KEY=A,B,C"),
        (["ranks=1,,2"], "is not KEY=A,B,C"),
        (["ranks=1,0"], "ranks=0: must be"),
        (["reader.read_thread=1,2"], "did you mean reader.read_threads"),
        (["reader.transfer_size=1KiB,1024"], "reader.transfer_size=1024 twice"),
        (["ranks=1", "ranks=2"], "swept twice"),
        (["workflow.train=true,false"], "cannot be swept"),
        ([f"{key}=1,2,3,4,5,6,7" for key in ("ranks", READERS, "train.epochs")], "at most 256 points"),
        (["ranks=1,1000"], "with ranks=1000: a step of train needs"),
        (["reader.batch_size=1,1000"], "with reader.batch_size=1000: "),
    ],
)
def test_a_bad_sweep_is_refused_before_any_point_runs(sweeps, message, cli_here):
    done = cli_here(*words(generate=True), *(f"--sweep={each}" for each in sweeps))
    assert done.code == 2
    assert message in " ".join(done.err.split())
    assert not files_in(".")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sweep": {"ranks": "12"}}, "needs a list"),
        ({"sweep": {"ranks": []}}, "has no values"),
        ({"sweep": ["ranks"]}, "must map keys"),
        ({"sweep": {"ranks": [1]}, "plan": True}, "exclude each other"),
        ({"sweep": {"ranks": [1]}, "find_max": True}, "exclude each other"),
        ({"sweep": {SIZE: [1024, 4096]}}, "data set of its own, which workflow.generate_data=true writes"),
    ],
)
def test_the_function_refuses_a_bad_sweep(given, message):
    with pytest.raises(UsageError, match=message):
        attempt(**given)


@pytest.mark.parametrize(
    ("key", "points", "kind", "text"),
    [
        (READERS, {1: 100, 2: 200, 4: 390, 8: 400}, "storage_limit", f"near 400 B/s from {READERS}=4."),
        (READERS, {1: 100, 2: 200, 4: 400}, "no_limit_found", f"still rises at {READERS}=4"),
        (READERS, {8: 100, 9: 104, 10: 108}, "no_limit_found", "not been shown to level off"),
        (READERS, {1: 100, 2: 400, 4: 200}, "storage_limit", "falls to 200 B/s at 4"),
        ("reader.batch_size", {1: 100, 2: 100, 4: 100}, "no_limit_found", "a deeper queue may get more"),
        (READERS, {1: 100, 2: 200, 4: (200, FED)}, "accelerators_fed", "levels off"),
        ("ranks", {1: (100, FED), 2: (200, FED), 4: 205}, "storage_limit", "from ranks=2"),
        (READERS, {1: 100, 2: (200, CACHED), 4: 200}, "cache_limit", "90% of the bytes came from memory"),
        ("reader.queue_depth", {1: (9, None, 1.0), 8: (9, None, 1.1)}, "client_limit", "from 1.0 to 1.1"),
    ],
)
def test_only_a_level_rate_under_a_growing_load_is_the_storage_s_limit(key, points, kind, text):
    line = [(x, str(x), Measured(*(y if isinstance(y, tuple) else [y]))) for x, y in points.items()]
    found = conclude("Reading", key, line)
    assert (found.kind, text in found.message) == (kind, True), found.message


@pytest.mark.ranks
def test_a_planted_bandwidth_limit_is_found_and_a_starved_point_is_no_failure(
    tmp_path, monkeypatch, cli_here
):
    storage_plugins.install(tmp_path, monkeypatch)
    given = {"format": "npy", "files": 64, "size": 4096, "compute": "1ms", "reader__prefetch_size": 64}
    given |= {"storage__storage_type": "limited", "generate": True}
    done = cli_here(*words(**given), "--sweep", f"{READERS}=1,4,8", "--out", "a")
    result = load("a")
    assert (done.code, result.verdict, result.checks) == (0, "skipped", [])
    rates = {each.labels[READERS]: each.value for each in result.select("read_bandwidth", phase="train")}
    assert rates[1] <= 4224 / storage_plugins.LATENCY_S < min(rates[4], rates[8])
    [found] = result.findings
    assert (found.kind, found.subject) == ("storage_limit", READERS), found.message
    assert 0.7 < found.bandwidth / storage_plugins.LIMIT_BYTES_PER_S < 1.03
    assert "That is the limit of the storage" in " ".join(done.out.split())
    assert "Read bandwidth by read_threads" in Path("a/report.html").read_text()
    line = shlex.split(repeat.command(Declarations(result))[0])
    assert [each for each in line if READERS in each] == [f"{READERS}=1,4,8"]
    assert f"label_{READERS}" in cli_here("report", "a", "--format", "csv").out
    assert 'reader_read_threads="4"' in cli_here("report", "a", "--format", "prometheus").out
    assert f"{READERS}=8" in cli_here("report", "a", "--format", "trace").out

    # The same sweep on another store, at half the speed.
    tree = json.loads(Path("a/result.json").read_text())
    for each in tree["metrics"]:
        each["value"] /= 2 if each["unit"].endswith("/s") else 1
    tree["system"]["storage"][0] |= {"kind": "nfs4", "source": "filer:/x", "options": ["nconnect=16"]}
    Path("b").mkdir()
    Path("b/result.json").write_text(json.dumps(tree))
    Path("b/samples.jsonl").write_text(Path("a/samples.jsonl").read_text())
    judged = cli_here("compare", "a", "b")
    assert judged.code == 1
    assert "the data's storage was limited, and is nfs4 from filer:/x" in judged.out
    assert "--side-by-side" in judged.out
    beside = cli_here("compare", "a", "b", "--side-by-side", "--json")
    pair = json.loads(beside.out)
    assert (beside.code, "verdict" in pair) == (0, False)
    assert "nconnect=16" in beside.err
    assert not {"REGRESSION", "UNFAIR:", "WORSE"} & set(beside.err.split())
    ratios = {
        each["labels"][READERS]: each["ratio"] for each in pair["figures"] if each["name"] == "read_bandwidth"
    }
    assert ratios == {1: 0.5, 4: 0.5, 8: 0.5}
    followed = trainmark.history("a", "b")
    assert not followed.left_out
    assert {each.labels[READERS] for each in followed.trends if each.name == "throughput"} == {1, 4, 8}


@pytest.mark.ranks
def test_a_sweep_of_sizes_leaves_the_data_set_that_was_there():
    generate(format="npy")
    before = files_in()
    result = run(format="npy", generate=True, dataset__keep_files=False, sweep={SIZE: ["4KiB", 16384]})
    read = {each.labels[SIZE]: each.value for each in result.select("bytes_read")}
    assert read == {size: 8 * (size + 128) for size in (4096, 16384)}
    assert files_in() == before


@pytest.mark.ranks
def test_checkpoints_are_swept_and_unsynced_saves_are_not_called_the_storage_s():
    key = "model.model_size_bytes"
    result = checkpoint(blob=1, checkpoint__fsync=False, sweep={key: ["1MiB", "2MiB"]})
    assert {(each.labels["phase"], each.labels[key]) for each in result.select("checkpoint_bandwidth")} == {
        (phase, size) for phase in ("save", "load") for size in (2**20, 2**21)
    }
    assert result.findings[0].kind == "cache_limit"
    assert not any("earlier checkpoint" in each for each in result.warnings)


@pytest.mark.ranks
def test_an_interrupted_sweep_keeps_its_finished_points(start):
    key = "train.computation_time"
    command = start(
        "-m", "trainmark", *words(format="npy", generate=True), "--sweep", f"{key}=0,20", "--out", "a"
    )
    wait_for(lambda: Path("a/result.json").exists() and load("a").select("throughput"))
    command.process.terminate()
    assert command.finish().code != 0
    result = load("a")
    assert (result.status, result.findings) == ("interrupted", [])
    assert [each.labels[key] for each in result.select("throughput")] == [0]
    assert "Reading, at 1 point" in Path("a/report.html").read_text()


def test_any_two_runs_go_side_by_side(cli_here):
    runs = sorted(str(each.parent) for each in (Path(__file__).parent / "data").glob("*/*/result.json"))
    assert len(runs) > 1
    for other in runs:
        done = cli_here("compare", runs[0], other, "--side-by-side")
        assert (done.code, done.err) == (0, "")
        assert ("This is no verdict" if other == runs[0] else " B") in done.out
