"""What the HTML report says and draws, and when it is written."""

import base64
import io
import re
import shutil
from pathlib import Path

import pytest
import reports
import workloads
from PIL import Image
from reports import stored, text_of

import trainmark
from trainmark.core.units import short_names
from trainmark.report.html import axes
from trainmark.report.html.page import render
from trainmark.runner.recorder import Recorder


def figure(page, title):
    return re.search(f"<h3>{title}</h3>.*?</figure>", page)[0]


def scale(picture):
    """From a pixel to the value that a reader would take off the vertical axis."""
    ticks = re.findall(r'<text x="-7" y="([\d.]+)"[^>]*>([-\d.,]+)<', picture)
    (y0, low), (y1, high) = ((float(y), float(text.replace(",", ""))) for y, text in (ticks[0], ticks[-1]))
    return lambda y: low + (high - low) * (float(y) - y0) / (y1 - y0)


def bars(picture):
    """The left edge and the width as fractions, the top in pixels, and the pattern."""
    found = re.findall(r'<rect x="(.*?)%" y="(.*?)" width="(.*?)%" height="[^"]*" fill="url\(#p(\d)', picture)
    return [(float(x) / 100, float(width) / 100, float(y), int(kind)) for x, y, width, kind in found]


def with_metrics(result, change):
    return result.model_copy(
        update={"metrics": [each.model_copy(update=change(each)) for each in result.metrics]}
    )


@pytest.mark.parametrize(
    ("kind", "sections"),
    [
        ("validate", ["What is in the way", "Scaling and load", "Ranks", "Recovery", "Scorecard"]),
        ("network", ["Collectives", "Links", "Collectives in full"]),
        ("io", ["Ranks", "Storage", "Disks"]),
        ("find-max", ["What was found", "Storage"]),
        ("rehearsal", ["What was found", "Rehearsal", "Scorecard"]),
        ("tune", ["Tuning"]),
    ],
)
def test_each_kind_of_run_has_its_sections_in_order_and_is_labelled(kind, sections):
    page = render(stored(kind))
    titles = [each for each in re.findall("<h2>([^<]*)", page) if each not in ("Notes", "Hosts' counters")]
    assert titles == [*sections, "Settings", "System", "Repeat this run"]
    assert ("Between CPUs." if kind == "network" else "Emulated compute.") in page.partition("</header>")[0]


@pytest.mark.parametrize("kind", reports.KINDS)
def test_a_run_that_was_cut_short_is_drawn_and_is_no_pass(kind):
    result = stored(kind)
    for count in range(0, len(result.metrics), 1 + len(result.metrics) // 12):
        cut = result.model_copy(update={"status": "interrupted", "metrics": result.metrics[:count]})
        assert re.search('<header class="fail">.*?<h1><span class="word">RUN INTERRUPTED', render(cut))


def test_a_run_on_gpus_is_not_called_emulated():
    result = stored("validate")
    real = {"system": result.system.model_copy(update={"device": "cuda"}), "settings": {}}
    assert "emulated" not in text_of(render(result.model_copy(update=real))).lower()


def test_a_miss_comes_with_its_cause_and_a_pass_without_targets_says_so():
    check, text = stored("validate").check("communication_overhead"), text_of(render(stored("validate")))
    assert f"Communication overhead: {check.value:.1%} {check.reason} Cause: {check.cause}" in text
    assert "covers only" not in text
    assert "No metric had a target." in text_of(render(stored("rehearsal")))


def test_the_scaling_curve_can_be_read_off_its_axis():
    rates = stored("validate").select("throughput", benchmark="scaling")
    picture = figure(render(stored("validate")), "Throughput")
    value = scale(picture)
    markers = re.findall(r'<svg x="([\d.]+)%" y="([\d.]+)">', picture)
    assert [float(x) for x, _ in markers] == [12.5, 25, 50, 100]
    assert [value(y) for _, y in markers] == pytest.approx([each.value for each in rates], abs=2)
    whiskers = re.findall(r"M-6 ([\d.]+)h12m-6 0V([\d.]+)", picture)
    assert [value(y) for y in whiskers[-1]] == pytest.approx(rates[-1].ci95, abs=2)
    ideal = re.search(r'points="0.0,170.0 1000.0,([\d.]+)" class="guide', picture)[1]
    assert value(ideal) == pytest.approx(8 * rates[0].value, abs=2)


def test_the_phases_of_a_recovery_follow_each_other_and_add_up():
    result = stored("validate")
    picture = figure(render(result), "Timeline")
    assert "(ms)" in picture and ">1,000<" in picture
    pieces, total = bars(picture)[:4], result.select("recovery_time")[0]
    phases = result.select("recovery_phase_time", **total.labels)
    assert [each[1] for each in pieces] == pytest.approx([each.value for each in phases], abs=1e-3)
    assert pieces[-1][0] + pieces[-1][1] == pytest.approx(total.value, abs=1e-3)


def test_the_hosts_counters_give_a_range_only_where_the_hosts_differ():
    result = stored("tune")
    busy, used = result.metric("host_cpu_busy"), result.metric("host_memory_used")
    metrics = [busy.model_copy(update={"value": value}) for value in (0.9, 0.1, 0.2)]
    metrics += [used.model_copy(update={"value": 1 << 30})] * 3
    page = render(result.model_copy(update={"metrics": metrics}))
    assert '<td>20.0%<div class="note">10.0% to 90.0%</div></td><td>1 GiB</td>' in page


def test_cold_epochs_look_different_from_cached_ones():
    shares = {1: 0.0, 2: 0.3, 3: 1.0, None: 0.4}
    result = with_metrics(
        stored("io"),
        lambda m: {"value": shares[m.labels.get("epoch")]} if m.name == "cached_fraction" else {},
    )
    picture = figure(render(result), "Throughput by epoch")
    drawn = sorted(bars(picture))
    expected = [result.metric("throughput", phase="train", epoch=each).value for each in (1, 2, 3)]
    assert [scale(picture)(each[2]) for each in drawn] == pytest.approx(expected, abs=0.1)
    legend = dict(re.findall(r'#p(\d)\)" class="bar"></rect></svg>(\w+)', picture))
    assert [legend[str(each[3])] for each in drawn] == ["cold", "partly", "cached"]


def test_one_slow_rank_and_one_slow_link_show_among_4096():
    page = render(reports.large())
    assert len(page) < 150_000 and "4,076 more are in result.json" in page
    picture = figure(page, "Step time by rank")
    [(left, width, top, _)] = [each for each in bars(picture) if scale(picture)(each[2]) > 201]
    assert left < reports.SLOW_RANK / reports.RANKS < left + width and round(scale(picture)(top)) == 300
    assert f"300 ms, on rank {reports.SLOW_RANK}" in picture
    image = Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', figure(page, "Bandwidth"))[1])))
    left, top, right, bottom = image.convert("L").point(lambda grey: grey < 128).getbbox()
    source, target = reports.SLOW_LINK
    assert image.width == reports.HOSTS and right - left == bottom - top == 8
    assert left <= target < right and top <= source < bottom


def test_a_small_heat_map_is_the_same_from_the_samples_and_from_the_metrics():
    result = stored("network")
    pages = render(result), render(result.model_copy(update={"folder": None}))
    assert figure(pages[0], "Latency") == figure(pages[1], "Latency")
    assert ["samples.jsonl is missing" in page for page in pages] == [False, True]


def test_damaged_samples_cost_only_their_pictures():
    shutil.copytree(stored("io").folder, "r")
    Path("r/samples.jsonl").write_bytes(Path("r/samples.jsonl").read_bytes()[:-9])
    page = render(trainmark.load("r"))
    assert "samples.jsonl is damaged" in page and "by rank" not in page and "Throughput by epoch" in page


@pytest.mark.parametrize("values", [[0.0], [-0.02, 0.3], [-5.0], [1e-9], [1.0], [0.999, 3e13]])
@pytest.mark.parametrize("unit", ["seconds", "fraction", "bytes/s", "samples/s"])
def test_an_axis_holds_zero_and_every_value(values, unit):
    axis = axes.linear(values, unit)
    assert all(-1e-6 < axis.share(each) < 1 + 1e-6 for each in (0, *values))
    assert 2 <= len({text for _, text in axis.ticks}) == len(axis.ticks) <= 8


def test_characters_that_cannot_be_saved_or_that_reorder_text_are_replaced():
    assert "a???b" in render(stored("validate").model_copy(update={"warnings": ["a\udc80\u202e\0b"]}))


@pytest.mark.ranks
def test_no_report_is_left_that_is_not_this_runs():
    Path("r").mkdir()
    Path("r/report.html").write_text("mine")
    with pytest.raises(trainmark.UsageError, match="already holds report"):
        workloads.generate(out="r")
    workloads.generate(out="r", overwrite=True)
    assert Path("r/report.html").read_text() == "mine"
    Path("r/report.html").unlink()
    workloads.generate(out="r", overwrite=True)
    assert "Repeat this run" in Path("r/report.html").read_text(encoding="utf-8")
    workloads.generate(out="r", overwrite=True, report=False)
    assert not Path("r/report.html").exists()


@pytest.mark.ranks
def test_an_interrupted_function_leaves_a_report(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Recorder, "record", interrupt)
    with pytest.raises(KeyboardInterrupt):
        workloads.generate(out="r")
    assert "RUN INTERRUPTED" in Path("r/report.html").read_text(encoding="utf-8")


@pytest.mark.ranks
@pytest.mark.breaks_report
def test_a_report_that_cannot_be_drawn_changes_no_exit_code(cli_here, monkeypatch):
    monkeypatch.setattr("trainmark.report.html.page.render", lambda _: 1 / 0)
    done = cli_here(*workloads.words(generate=True, workflow__train=False), "--json", "-o", "r")
    assert (done.code, done.out) == (0, Path("r/result.json").read_text())
    assert "could not be drawn: ZeroDivisionError" in done.err and not Path("r/report.html").exists()


@pytest.mark.ranks
def test_a_report_that_cannot_be_written_costs_no_result(caplog):
    Path("r/report.html").mkdir(parents=True)
    assert workloads.generate(out="r", overwrite=True) == trainmark.load("r")
    assert "is a folder that trainmark did not make" in caplog.text
    assert {each.name for each in Path("r").iterdir()} == {"report.html", "result.json", "samples.jsonl"}


def labels(picture):
    return re.findall("<text[^>]*>([^<]*)</text>", picture)


@pytest.mark.parametrize("title", ["Step time by rank", "Peak memory by rank"])
def test_bars_by_rank_have_their_hosts_names(title):
    result = with_metrics(
        reports.on_hosts(stored("validate"), ["d", "c", "b", "a"]),
        lambda m: {"value": 2 * m.value} if m.labels.get("rank") == 5 else {},
    )
    picture = figure(render(result), title)
    assert labels(picture)[-5:-1] == ["d", "c", "b", "a"] and "Rank 5 is on b." in picture


def test_among_512_hosts_the_slow_ones_are_named():
    page = render(reports.large())
    assert f"node{reports.SLOW_RANK // 8}" in labels(figure(page, "Step time by rank"))
    assert re.search(r"slowest has 1 GB/s, from node300\S+ to node17\.", figure(page, "Bandwidth"))


def test_one_slow_host_of_four_does_not_set_what_is_usual():
    picture = figure(render(reports.slow_host(rate=1e9, slow_rate=0.75e9)), "Bandwidth")
    assert "usual link has 1 GB/s" in picture and "..node03" in labels(picture)


@pytest.mark.parametrize(
    ("names", "short"),
    [
        (["a.example", "b.example"], ["a.example", "b.example"]),
        (["node1.rack.example", "node2.rack.example"], ["node1", "node2"]),
        (["192.168.100.201", "192.168.100.202"], ["..201", "..202"]),
        (["training-worker-9", "training-worker-10"], ["..9", "..10"]),
        (["rack1-gpu-node-01", "rack2-gpu-node-01"], ["rack1…ode-01", "rack2…ode-01"]),
    ],
)
def test_long_names_keep_the_part_in_which_they_differ(names, short):
    assert short_names(names, 12) == short


@pytest.mark.parametrize(
    ("result", "headline"),
    [
        (lambda: stored("tune"), "No certain gain over the default"),
        (reports.tuned, "Throughput +12.0% with the same training, +35.0% with changed training"),
        (lambda: reports.tuned(over_exact=(-0.1, 0.5)), "Throughput +12.0% with the same training"),
    ],
)
def test_the_banner_of_tune_gives_the_gain_that_it_recommends(result, headline):
    assert text_of("<body>" + re.search("<h1>.*</h1>", render(result()))[0]) == f"DONE {headline}"
