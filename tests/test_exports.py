import csv
import io
import itertools
import json
import statistics
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from saved_runs import STORED, figure, save
from support import ROOT, TINY

import trainmark
from trainmark.benchmarks.common import timeline
from trainmark.benchmarks.common.timeline import StepSeries
from trainmark.core.result import Check, Failure, Samples

HOSTILE = "=a|b *c* _d_ `e` [f](http://g) <img src=x> &amp; ~~h~~ \\ www.i.com"


def slices(text):
    """By the names of their process and thread."""
    events = json.loads(text)["traceEvents"]
    names = {(each["pid"], each.get("tid")): each["args"]["name"] for each in events if each["ph"] == "M"}
    found = {}
    for each in events:
        if each["ph"] == "X":
            place = names[each["pid"], None], names[each["pid"], each["tid"]]
            found.setdefault(place, []).append((each["name"], each["ts"], each["dur"]))
    return found


def steps_of(stretches):
    return [each.model_copy(update={"benchmark": "sustained"}) for each in timeline.samples(stretches)]


def test_the_csv_holds_every_stored_figure_unrounded(cli_here):
    done = cli_here("report", ROOT / "tests" / "data" / "result-1.json", "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(done.out)))
    assert [(row["name"], float(row["value"]), row["label_ranks"], row["device"]) for row in rows] == [
        (each.name, each.value, str(each.labels.get("ranks", "")), "emulated") for each in STORED.metrics
    ]


def test_the_csv_has_no_formula(cli_here):
    metric = figure("@b", HOSTILE, -1.5, 0.5, "+u", **{"=k": " -2+3", "value_": "\t=1", "min": -4})
    [row] = csv.DictReader(
        io.StringIO(cli_here("report", save("r", metrics=[metric]), "--format", "csv").out)
    )
    assert {key: value for key, value in row.items() if value} == {
        "benchmark": "'@b",
        "name": "'" + HOSTILE,
        "unit": "'+u",
        "device": "emulated",
        "status": "complete",
        "value": "-1.5",
        "ci95_low": "-2.0",
        "ci95_high": "-1.0",
        "label_=k": "' -2+3",
        "label_value_": "'\t=1",
        "label_min": "-4",
    }


def test_markdown_gives_the_figures_and_keeps_names_as_text(cli_here):
    metrics = [*STORED.metrics, figure(HOSTILE, HOSTILE, 1)]
    notes = ["# a", "- b", "1. c", "---", "d\n\n> e"]
    run = save("r", metrics=metrics, warnings=notes, status="failed", errors=[Failure(message=HOSTILE)])
    tokens = (
        MarkdownIt()
        .enable(["table", "strikethrough"])
        .parse(cli_here("report", run, "--format", "markdown").out)
    )
    pieces = [child for each in tokens for child in each.children or []]
    texts = [each.content for each in pieces]
    assert {each.type for each in pieces} == {"text"}
    assert texts[0] == "trainmark: RUN FAILED" and texts[1].startswith("EMULATED")
    assert texts.count(HOSTILE) == 3 and {*notes[:-1], "d > e"} <= {*texts}
    assert f"{STORED.metric('scaling_efficiency', ranks=8).value:.1%}" in texts


def test_markdown_keeps_the_largest_job_and_messages_of_each_collective(cli_here):
    metrics = [
        figure("collectives", "bus_bandwidth", 2e9, unit="bytes/s", op=op, ranks=ranks, size_bytes=2**power)
        for ranks in (2, 4)
        for op in ("all_reduce", "gather")
        for power in range(30)
    ]
    text = cli_here("report", save("r", metrics=metrics), "--format", "markdown").out
    rows = [line for line in text.splitlines() if "| 2 GB/s |" in line]
    assert len(rows) == 32 and all("ranks=4" in row for row in rows)
    assert sum(f"size_bytes={2**29}" in row for row in rows) == 2
    assert "scenarios=4:1,8:2+5,4:0" in text


def test_junit_is_red_for_all_that_did_not_pass(cli_here):
    checks = [
        Check(name=each, verdict=each, reason="<\x00\uffff&")
        for each in ("pass", "fail", "inconclusive", "skipped")
    ]
    checks.append(Check(name="off", verdict="skipped", requested=False))
    errors = [Failure(benchmark="memory", message="died", traceback="\x1b]]>")]
    run = save("r", checks=checks, errors=errors, status="interrupted")
    root = ElementTree.fromstring(cli_here("report", run, "--format", "junit").out)
    assert {case.get("name"): case[0].tag for case in root.iter("testcase")} == {
        **dict.fromkeys(["finished", "memory", "inconclusive", "skipped"], "error"),
        "pass": "system-out",
        "fail": "failure",
        "off": "skipped",
    }
    assert root.attrib == {"tests": "7", "failures": "1", "errors": "4", "skipped": "1"}
    assert root.find(".//failure").get("message") == "fail: <\ufffd\ufffd&"


def test_the_trace_draws_steps_where_they_were_and_leaves_the_gaps(cli_here):
    samples = steps_of(
        {(2, 0): [StepSeries([1, 2], 103), StepSeries([1], 106)], (2, 1): [StepSeries([2.5], 103)]}
    )
    labels = {"phase": "train", "epoch": 1, "rank": 0}
    for name, values in (("step_time", [1, 2]), ("batch_wait", [0.5, 0.25]), ("read_latency", [9])):
        samples.append(Samples(benchmark="io", name=name, unit="seconds", labels=labels, values=values))
    found = slices(
        cli_here("report", save("r", samples, benchmarks=["sustained", "io"]), "--format", "trace").out
    )
    assert [[(start / 1e6, length / 1e6) for _, start, length in own] for own in found.values()] == [
        [(0, 1), (1, 2), (5, 1)],
        [(0.5, 2.5)],
        [(0, 1), (0, 0.5), (1, 2), (1, 0.25)],
    ]
    assert next(iter(found)) == ("sustained, 2 ranks, EMULATED", "rank 0")


def test_the_steps_of_4096_ranks_are_bounded_and_the_trace_says_so(cli_here):
    samples = steps_of({(4096, rank): [StepSeries([0.2] * 300, 99)] for rank in range(4096)})
    assert (len(samples), {len(each.values) for each in samples}) == (2 * 4096, {48})
    [(_, thread)] = slices(cli_here("report", save("r", samples[-2:]), "--format", "trace").out)
    assert thread == "rank 4095 (first 48 of 300 steps)"


@pytest.mark.ranks
def test_a_real_run_traces_every_ranks_measured_steps(cli_here):
    result = trainmark.run(
        "scaling", "sustained", ranks=2, out="r", steps=4, warmup=1, duration="100ms", **TINY
    )
    found = slices(cli_here("report", "r", "--format", "trace").out)
    counts = {"scaling, each rank alone": 4, "scaling, 2 ranks": 4}
    counts["sustained, 2 ranks"] = result.metric("step_time", benchmark="sustained").stats.count
    assert {place: len(own) for place, own in found.items()} == {
        (f"{job}, EMULATED", f"rank {rank}"): count for job, count in counts.items() for rank in (0, 1)
    }
    alone = [found["scaling, each rank alone, EMULATED", f"rank {rank}"] for rank in (0, 1)]
    assert [statistics.fmean(length for *_, length in own) / 1e6 for own in alone] == pytest.approx(
        [each.value for each in result.select("solo_step_time")], abs=2e-6
    )
    # The ranks of one host take turns at training alone, which shows only on a common clock.
    in_order = sorted((start, rank) for rank, own in enumerate(alone) for _, start, _ in own)
    assert [rank for rank, _ in itertools.groupby(rank for _, rank in in_order)] == [0, 1, 0]


def test_a_trace_needs_whole_samples_unless_the_run_was_cut_off(cli_here):
    def traced(status):
        save("r", steps_of({(1, 0): [StepSeries([1], 1)]}), status=status)
        with Path("r/samples.jsonl").open("a") as file:
            file.write('{"benchm')
        return cli_here("report", "r", "--format", "trace")

    done = traced("complete")
    assert (done.code, done.out) == (2, "") and "samples.jsonl is damaged at line 3" in done.err
    done = traced("running")
    assert done.code == 0 and len(slices(done.out)) == 1 and "cut short" in done.err
    done = cli_here("report", save("r", status="failed"), "--format", "trace")
    assert (done.code, slices(done.out)) == (0, {}) and "the trace is empty" in done.err
    Path("r/samples.jsonl").unlink()
    done = cli_here("report", "r", "--format", "trace")
    assert done.code == 2 and "cannot read r/samples.jsonl" in done.err


@pytest.mark.parametrize(
    ("out", "message"),
    [
        *((each, "a run's own file") for each in ("r/result.json", "r/samples.jsonl", "link", "r/old.json")),
        ("r", "is a folder"),
        ("absent/x.csv", "cannot write absent/x.csv"),
    ],
)
def test_an_export_never_replaces_a_runs_files(cli_here, out, message):
    save("r")
    Path("r/old.json").write_text(Path("r/result.json").read_text())
    Path("link").symlink_to("r/result.json")
    before = {each: each.read_bytes() for each in Path("r").iterdir()}
    done = cli_here("report", "r/old.json", "--format", "csv", "-o", out)
    assert done.code == 2 and message in done.err
    assert {each: each.read_bytes() for each in Path("r").iterdir()} == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"schema": 2}', "upgrade trainmark"),
        ('{"schema": 1, "sta', "is damaged"),
        ('{"schema": 1}', "status"),
    ],
)
def test_both_commands_refuse_a_newer_or_damaged_result(cli_here, text, message):
    Path("bad.json").write_text(text)
    for words in (["report", "bad.json"], ["compare", save("r"), "bad.json"], ["compare", "bad.json", "r"]):
        done = cli_here(*words)
        assert done.code == 2 and "bad.json" in done.err and message in done.err


def test_a_result_that_has_lost_its_labels_is_refused_as_damaged(cli_here):
    done = cli_here(
        "report", save("r", metrics=[each.model_copy(update={"labels": {}}) for each in STORED.metrics])
    )
    assert done.code == 2 and "r is damaged" in done.err and not Path("r/report.html").exists()


def test_neither_command_imports_torch(start):
    program = """
import sys
from trainmark.cli.main import app
for kind in ("markdown", "csv", "junit", "trace"):
    app(["report", "r", "--format", kind, "-o", kind], standalone_mode=False)
app(["compare", "r", "r"], standalone_mode=False)
sys.exit("torch" in sys.modules)
"""
    save("r")
    done = start("-c", program).finish()
    assert done.code == 0 and "NO REGRESSION" in done.out
    assert Path("csv").read_text().startswith("benchmark,name,")
