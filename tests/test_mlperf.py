"""MLPerf Storage's rules, and the search for the most accelerators."""

import shutil
from dataclasses import replace

import pytest
from workloads import DLIO, OBSERVED, checkpoint_settings, generate, needs_dlio, run

import trainmark
from trainmark import Metric, UsageError
from trainmark.benchmarks.storage import mlperf
from trainmark.workload.reading import read_workload


def verdicts(rules):
    return {rule.name.removeprefix("mlperf_"): rule.verdict for rule in rules}


def judged(name, figures, facts=None, **given):
    workload = read_workload(name, {key.replace("__", "."): value for key, value in given.items()}).workload
    metrics = [
        Metric(name=key[0], unit="", labels={"phase": key[1]}, value=value) for key, value in figures.items()
    ]
    size = workload.dataset.record_length_bytes
    published = read_workload(name, {"mlperf.edition": workload.mlperf.edition}).workload
    submission = mlperf.Submission(name, published, workload, metrics, 128 << 30, size)
    return list(mlperf.rules(replace(submission, **facts or {})))


def broken(name, figures, **given):
    return {key for key, verdict in verdicts(judged(name, figures, **given)).items() if verdict == "broken"}


@needs_dlio
@pytest.mark.parametrize("model", ["unet3d", "resnet50", "cosmoflow"])
def test_the_least_data_set_is_mlpstorages(model):
    least, name = OBSERVED["mlpstorage_datasize"]["num_files_train"][model], f"{model}_h100"
    plan = trainmark.io(name, plan=True, ranks=8, hosts=2, host_memory="64GiB")
    assert plan.metric("mlperf_min_files").value == least
    figures = {("accelerator_utilization", "train"): 0.95, ("checkpoints", "save"): 1}
    assert broken(name, figures, ranks=8, dataset__num_files_train=least) == set()
    assert broken(name, figures, ranks=8, dataset__num_files_train=least - 1) == {"dataset_size"}


@pytest.mark.parametrize(
    ("name", "given", "said"),
    [
        ("unet3d_h100", {"reader__odirect": True, "reader__read_threads": 9, "train__seed": 4}, "The closed"),
        ("resnet50_h100", {"reader__odirect": True}, "No division allows changing reader.odirect"),
        ("unet3d_h100", {"reader__queue_depth": 8}, "No division allows changing reader.queue_depth"),
        ("llama3_8b", {"checkpoint__odirect": True}, "No division allows changing checkpoint.odirect"),
        ("llama3_8b", {"storage__storage_type": "direct_fs"}, "The closed"),
        ("unet3d_b200", {"reader__odirect": True, "workflow__checkpoint": True}, "The closed"),
        ("retinanet_b200", {"storage__storage_options__prefetch_window": 8}, "The closed"),
        (
            "retinanet_b200",
            {"storage__storage_type": "direct_fs", "dataset__skip_listing": True},
            "The closed",
        ),
        ("retinanet_b200", {"reader__odirect": True}, "No division allows changing reader.odirect"),
        ("retinanet_b200", {"reader__decode": True}, "No division allows changing reader.decode"),
        ("retinanet_b200", {"dataset__train_files": "*.jpg"}, "dataset.train_files"),
        ("retinanet_mi355", {"reader__data_loader": "native_dali"}, "Only the open"),
        ("resnet50_h100", {"reader__data_loader": "native"}, "Only the open"),
        (
            "cosmoflow_a100",
            {"train__computation_time": 1, "reader__decode": False},
            "reader.decode, train.computation_time",
        ),
    ],
)
def test_overrides_are_sorted_into_divisions(name, given, said):
    assert said in judged(name, {}, **given)[0].message


def test_the_threshold_is_mlperfs_own():
    figures = {("accelerator_utilization", "train"): 0.8}
    assert "threshold" not in broken("cosmoflow_h100", figures)
    assert {"threshold", "overrides", "checkpoint"} <= broken("unet3d_h100", figures, metric__au=0.5)


def test_the_rules_of_checkpointing():
    written, subset = (
        {("checkpoints", "save"): 10},
        {"checkpoint__mode": "subset", "model__parallelism__data": 8},
    )
    assert broken("llama3_8b", written, ranks=8) == broken("llama3_70b", written, ranks=8, **subset) == set()
    assert broken("llama3_70b", written, ranks=4, **subset) == {"ranks"}
    assert broken("llama3_8b", written, ranks=8, checkpoint__fsync=False) == {"fsync", "overrides"}
    read = {("checkpoints", "load"): 10, ("cached_fraction", "load"): 0.5}
    assert broken("llama3_8b", written | read, ranks=8) == {"checkpoint_count", "caches_cleared"}


def test_the_rules_of_training_in_v3():
    figures, enough = {("accelerator_utilization", "train"): 0.86}, {"dataset__num_files_train": 3_000_000}
    facts = {"layout": (4, 4), "results_are_apart": True}
    met = dict.fromkeys(("overrides", "dataset_size", "threshold", "hosts", "results_folder"), "met")
    assert verdicts(judged("retinanet_b200", figures, facts, ranks=8, **enough)) == met
    assert verdicts(judged("unet3d_b200", figures, facts, ranks=8, **enough)) == met | {"threshold": "broken"}
    facts = {"layout": (5, 3), "results_are_apart": False, "has_right_images": False}
    assert broken("retinanet_b200", figures, facts=facts, ranks=8) == {
        *("dataset_size", "images", "hosts", "results_folder")
    }
    unknown = {"threshold": "unknown", "results_folder": "unknown"}
    assert verdicts(judged("retinanet_b200", {}, **enough)) == met | unknown


def test_the_rules_of_checkpointing_in_v3():
    def not_met(name, saves, loads, cached=0.0, facts=(), **given):
        figures = {("checkpoints", "save"): saves, ("checkpoints", "load"): loads}
        figures |= {("cached_fraction", "load"): cached} if loads and cached is not None else {}
        rules = judged(name, figures, {"results_are_apart": True, **dict(facts)}, mlperf__edition=3, **given)
        return {key: verdict for key, verdict in verdicts(rules).items() if verdict != "met"}

    assert not_met("llama3_8b", 10, 10, ranks=8) == not_met("llama3_70b", 10, 0, ranks=72) == {}
    assert not_met("llama3_8b", 0, 10, ranks=8) == {"checkpoint_gap": "unknown"}
    assert not_met("llama3_8b", 10, 3, ranks=8) == {"checkpoint_count": "broken"}
    assert not_met("llama3_8b", 10, 0, facts={"layout": (6, 2)}, ranks=8) == {"ranks": "broken"}
    assert not_met("llama3_70b", 10, 0, ranks=32) == {"ranks": "broken"}
    subset = {"ranks": 8, "checkpoint__mode": "subset"}
    assert not_met("llama3_8b", 10, 0, model__parallelism__data=8, **subset) == {}
    assert not_met("llama3_70b", 10, 0, model__parallelism__data=8, **subset) == {"ranks": "broken"}
    assert not_met("llama3_1t", 10, 0, model__parallelism__data=2, **subset)["accelerator_memory"] == "broken"
    assert not_met("llama3_70b", 10, 0, ranks=4)["accelerator_memory"] == "unknown"
    # Ten checkpoints have about 1 TiB: more than 3 x 128 GiB, and less than 3 x 512 GiB.
    assert not_met("llama3_8b", 10, 10, 0.5, ranks=8) == {}
    large = {"memory_bytes": 512 << 30}
    assert not_met("llama3_8b", 10, 10, 0.5, large, ranks=8) == {"caches_cleared": "broken"}
    assert not_met("llama3_8b", 10, 10, None, large, ranks=8) == {"caches_cleared": "unknown"}


@pytest.mark.ranks
@needs_dlio
def test_a_run_lists_the_rules_and_a_broken_one_does_not_fail_it(cli):
    shutil.copy(DLIO / "mlperf/workload/llama3_8b.yaml", ".")
    command = cli(
        "io",
        "llama3_8b.yaml",
        *(f"{key}={value}" for key, value in checkpoint_settings().items()),
        "-o",
        "out",
    )
    assert command.code == 0 and "Broken: No division allows" in command.out
    assert verdicts(trainmark.load("out").rules)["fsync"] == "met"
    assert run(generate=True).rules == []


@pytest.mark.ranks
def test_the_search_says_when_the_client_is_the_limit():
    generate()
    result = run(find_max=True, compute="10ms", reader__preprocess_time="40ms")
    assert (result.metric("max_accelerators").value, result.verdict) == (0, "fail")
    assert result.findings[0].kind == "client_limit" and "Preprocessing" in result.findings[0].message
    # Such a miss is tried twice, and only the second trial is kept.
    assert [each.labels["during"] for each in result.select("host_memory_used")] == ["trial of 1"]


@pytest.mark.alone
def test_the_search_says_when_it_ran_out_of_data_or_of_ranks(cli):
    given = {"find_max": True, "compute": 0.1, "metric__au": 0.5, "files": 12}
    result = run(generate=True, **given)
    assert (result.metric("max_accelerators").value, result.verdict) == (3, "inconclusive")
    assert result.findings[0].kind == "dataset_limit"
    assert [metric.value for metric in result.select("steps")] == [12, 6, 4]
    assert run(ranks=1, **given).verdict == "pass"
    with pytest.raises(UsageError, match="computation_time above 0"):
        run(find_max=True)


@pytest.mark.alone
def test_the_search_does_not_blame_the_storage_for_waits_at_the_barrier():
    uneven = {"type": "exponential", "scale": "40ms"}
    result = run(generate=True, find_max=True, files=40, compute=uneven, decode=False, metric__au=0.85)
    assert result.metric("max_accelerators").value == 1 and "Uneven compute" in result.findings[0].message
