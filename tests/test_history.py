"""`trainmark history` and `trainmark.history` on saved runs."""

import gc
import json
import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from nights import FIRST, NIGHTS, judged, rates, saved, step
from reports import DATA, KINDS, stored, text_of
from saved_runs import STORED, figure

import trainmark
from trainmark.comparison.history import runs as reading
from trainmark.core.folder import to_json
from trainmark.core.result import Host, Metric
from trainmark.report.html.history import render


def planted(**options):
    values = rates(4, 2)
    values[2] *= step(17)
    return saved(values, **options)


def copies(result, edit=lambda metric, night: metric.value, nights=NIGHTS):
    for night in range(nights):
        metrics = [each.model_copy(update={"value": edit(each, night)}) for each in result.metrics]
        copy = result.model_copy(update={"metrics": metrics, "started": FIRST + timedelta(night)})
        Path(f"{night}.json").write_text(to_json(copy))
    return [f"{night}.json" for night in range(nights)]


def test_the_night_and_the_host_are_named(cli_here):
    paths = sorted(planted())  # which is not the order of the nights
    done = cli_here("history", *paths)
    assert done.code == 1 and done.out.startswith("REGRESSION  Worse on node2 since 2026-03-18\n")
    assert "began with run 18 (night-17, 2026-03-18 02:00 UTC)" in " ".join(done.out.split())
    page = text_of(Path("history.html").read_text())
    assert "probe rate on node2: a step of -" in page and "median of its peers" in page
    assert [host for host in ("node0", "node1", "node3") if host in done.out + page] == []

    done = cli_here("history", *paths, "--json", "--exit-zero", "--no-report")
    assert done.code == 0 and trainmark.History(**json.loads(done.out)) == trainmark.history(*paths)
    assert cli_here("history", *paths, "--threshold", "15%").code == 0


def test_without_a_change_nothing_is_named(cli_here):
    done = cli_here("history", *saved(rates(4, 2, noise=0.03)))
    assert done.code == 0 and done.out.startswith("NO REGRESSION\n") and "node" not in done.out


@pytest.mark.parametrize("kind", KINDS)
def test_copies_of_any_result_pass(kind):
    history = trainmark.history(*copies(stored(kind), nights=6), out="page.html")
    assert (history.verdict, history.changes) == ("pass", []) and "<polyline" in Path("page.html").read_text()


def test_a_metric_of_the_whole_job_is_followed():
    def edit(metric, night):
        return metric.value * (1.1 if night >= 5 and metric.name == "sync_time" else 1)

    changes = trainmark.history(*copies(STORED, edit, nights=10)).changes
    assert {(each.name, each.verdict, each.run, *each.hosts) for each in changes} == {
        ("sync_time", "regression", 5)
    }


def test_slow_links_name_the_host_that_they_share():
    result = trainmark.load(DATA / "links-1")

    def edit(metric, night):
        is_slow = night >= 5 and metric.name == "link_bandwidth" and 2 in metric.labels.values()
        return (1e9 if metric.name == "link_bandwidth" else metric.value) * (0.9 if is_slow else 1)

    [change] = trainmark.history(*copies(result, edit, nights=10)).changes
    assert (change.hosts, change.run, change.verdict) == (["node2"], 5, "not_judged")


def test_a_rail_is_named_by_its_labels():
    def fields(night):
        slow = ("b", 1) if night >= 5 else None
        places = [(host, rail) for host in "abc" for rail in range(2)]
        return {
            "metrics": [
                figure(
                    "probe", "rate", 9 if place == slow else 10, unit="bytes/s", host=place[0], rail=place[1]
                )
                for place in places
            ]
        }

    [change] = trainmark.history(*saved(rates()[..., :10], fields=fields)).changes
    assert (change.parts, change.run) == ({"b": [{"rail": 1}]}, 5)


def test_hosts_may_come_and_go():
    values = rates(6, 2)
    values[0] *= 0.7  # it was always slow
    values[0, :, :15] = values[1, :, 10:] = values[2, :, ::4] = values[3, :, 3:] = np.nan
    values[2] *= step(17)
    history = trainmark.history(*saved(values))
    assert [(each.hosts, each.run) for each in history.changes] == [(["node2"], 17)]
    assert history.left_out == [] and "fewer than 6 runs: 1 host." in history.notes[0]


@pytest.mark.parametrize(("odd", "left_out"), [({"memory_bytes": 1}, 0), ({"cpu": "slower"}, 7)])
def test_one_odd_host_leaves_runs_out_only_if_it_is_another_model(odd, left_out):
    def fields(night):
        hosts = [Host(name=name, ranks=1, cpu="usual") for name in "abc"]
        hosts[1] = hosts[1].model_copy(update=odd if night >= 7 else {})
        return {"system": STORED.system.model_copy(update={"hosts": hosts})}

    assert len(trainmark.history(*saved(rates(3, 1)[..., :8], fields=fields)).left_out) == left_out


def test_groups_of_hosts_are_not_taken_for_the_cluster():
    def fields(night):
        groups = ({}, {"first_host": "node0"}, {"first_host": "node4"})
        return {"metrics": [figure("probe", "rate", 10 - (night >= 5), **labels) for labels in groups]}

    [change] = trainmark.history(*saved(rates()[..., :10], fields=fields)).changes
    assert (change.hosts, change.run) == ([], 5)


def test_a_change_of_all_hosts_with_the_world_size_is_not_judged():
    values = rates(8, 1) * step(15, 0.8)
    values[4:, :, :15] = np.nan
    history = trainmark.history(*saved(values))
    assert (history.verdict, [each.verdict for each in history.changes]) == ("pass", ["not_judged"])


def test_unfinished_and_repeated_runs_are_left_out(cli_here):
    odd = {3: {"status": "failed"}, 4: {"status": "running"}, 5: {"started": None}}
    paths = planted(fields=lambda night: odd.get(night, {}))
    shutil.copytree("night-9", "twin")
    history = trainmark.history(*paths, "twin", "night-8/result.json")
    assert {each.path for each in history.left_out} == {
        "night-3",
        "night-4",
        "night-5",
        "twin",
        "night-8/result.json",
    }
    assert (len(history.runs), [each.path for each in history.changes]) == (27, ["night-17"])
    assert "night-3. It failed." in cli_here("history", *paths).out


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        ({"settings": STORED.settings | {"batch_size": 999}}, "batch_size is"),
        ({"system": STORED.system.model_copy(update={"device": "cpu"})}, "device is emulated instead of cpu"),
    ],
)
def test_other_settings_or_devices_are_no_regression(changed, reason):
    paths = saved(rates(1, 8) * step(15, 0.5), fields=lambda night: changed if night >= 15 else {})
    history = trainmark.history(*paths)
    assert (history.verdict, history.changes, len(history.left_out)) == ("pass", [], 15)
    assert reason in history.left_out[0].reason
    assert trainmark.history(*paths[:17]).verdict == "inconclusive"


def test_new_software_is_judged_and_named(cli_here):
    def fields(night):
        versions = {"torch": "2.12" if night < 5 else "2.13"}
        return {"system": STORED.system.model_copy(update={"versions": versions})}

    done = cli_here("history", *saved((rates(1, 8) * step(5))[..., :10], fields=fields))
    assert done.code == 1 and "torch changed from 2.12 to 2.13" in " ".join(done.out.split())


def test_an_injected_fault_is_judged():
    def fields(night):
        inject = STORED.settings["inject"] | {"slow_rank": 1 if night >= 17 else None}
        return {"settings": STORED.settings | {"inject": inject}}

    history = trainmark.history(*planted(fields=fields))
    assert [(each.hosts, each.run) for each in history.changes] == [(["node2"], 17)]
    assert [each.name for each in history.runs[17].differences] == ["inject.slow_rank"]


def test_collectives_that_the_first_release_timed_are_left_out():
    old = stored("network")
    old = old.model_copy(update={"system": old.system.model_copy(update={"device": "cuda"})})
    blocking = [each.model_copy(update={"name": "blocking_latency"}) for each in old.select("latency")]
    Path("old.json").write_text(to_json(old.model_copy(update={"started": FIRST - timedelta(1)})))
    paths = copies(old.model_copy(update={"metrics": [*old.metrics, *blocking]}), nights=2)
    [left_out] = trainmark.history("old.json", *paths).left_out
    assert left_out.path == "old.json" and "timed it in another way" in left_out.reason


def test_too_few_runs_are_inconclusive(cli_here):
    paths = saved(rates()[..., :5], fields=lambda night: {} if night else {"status": "failed"})
    for given in (paths, paths[:1], paths[1:2] * 30):
        done = cli_here("history", *given)
        assert done.code == 4 and done.out.startswith("INCONCLUSIVE\nA history needs at least 6 runs")


def test_bad_input_is_refused(cli_here):
    paths = saved(rates()[..., :6])
    assert "threshold 2 must be" in cli_here("history", *paths, "--threshold", "2").err
    with pytest.raises(trainmark.UsageError, match="its own argument"):
        trainmark.history(paths)
    Path("night-2/result.json").write_text('{"schema": 1, "sta')
    done = cli_here("history", *paths)
    assert done.code == 2 and "night-2/result.json is damaged" in done.err


def test_only_our_own_page_is_replaced(cli_here):
    paths = saved(rates()[..., :6])
    assert [cli_here("history", *paths, "-o", "page.html").code for _ in range(2)] == [0, 0]
    Path("history.html").write_text("mine")
    done = cli_here("history", *paths)
    assert done.code == 0 and "no page was written" in done.err
    for out in ("history.html", "night-0/result.json", "night-0", ".", "missing/page.html"):
        assert cli_here("history", *paths, "-o", out).code == 2
    assert Path("history.html").read_text() == "mine" and trainmark.load("night-0").metrics


def test_a_name_stays_text(cli_here):
    done = cli_here("history", *planted(name="<script>[red]\x1b{}"))
    page = Path("history.html").read_text()
    assert "<script>[red]?2" in done.out and "<script>[red]?2" in text_of(page) and "<script" not in page


def test_the_page_stays_short_with_many_changes():
    values = rates(300, 1, noise=0.002)
    for host in range(120):
        values[host] *= step(4 + host % 22, 0.8 if host < 66 else 1.2)
    values[260:] *= step(4, 0.8)
    page = render(judged(values))
    assert page.count("<figure>") == 9 and "All 43 hosts" in page and "of which there are 24." in page


def test_one_result_is_in_memory_at_a_time(monkeypatch):
    paths, alive = saved(rates()[..., :3]), []

    def load(path):
        gc.collect()
        alive.append(sum(type(each) is Metric and each.benchmark == "probe" for each in gc.get_objects()))
        return trainmark.load(path)

    monkeypatch.setattr(reading, "load", load)
    assert len(trainmark.history(*paths).runs) == 3 and len(set(alive)) == 1


@pytest.mark.parametrize("nights", ["gbggbbb", "gbggbb", "bgggbb"])
def test_an_earlier_bad_night_does_not_let_a_step_pass(nights):
    def slowed(metric, night):
        is_slow = nights[night] == "b" and (metric.name, metric.labels.get("ranks")) == ("step_time", 2)
        return metric.value * (1 + night / 1000) * (1.3 if is_slow else 1)

    assert trainmark.history(*copies(stored("validate"), slowed, len(nights))).verdict != "pass"
    nights = nights[:-2] + "gg"
    assert trainmark.history(*copies(stored("validate"), slowed, len(nights))).verdict == "pass"
