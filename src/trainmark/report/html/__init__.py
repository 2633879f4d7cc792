"""A result as one page of HTML, which holds all that it shows and runs no script."""

from collections.abc import Iterator
from pathlib import Path

from trainmark.core.folder import REPORT_START, replacing
from trainmark.core.result import Result
from trainmark.report import loading, wording
from trainmark.report.html import charts, network, record, series, storage, training, verdict
from trainmark.report.html.markup import Content, Html, note, section, tag

__all__ = ["write"]

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def write(result: Result, path: Path) -> None:
    """Some pictures need the `samples.jsonl` in `result.folder`, and are left out without it."""
    page = render(result)
    with replacing(path) as file:
        file.write(page)


def render(result: Result) -> str:
    emulated = result.system.device == "emulated" and wording.has_model(result)
    title = f"{verdict.word(result)}{' (emulated)' * emulated}: trainmark {', '.join(result.benchmarks)}"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        tag("link", rel="icon", href="data:,"),  # or the browser asks the server for one
        tag("style", Html(Path(__file__).with_name("style.css").read_text(encoding="utf-8"))),
    )
    body = tag("body", charts.patterns(), tag("main", _parts(result, emulated)))
    return f"{REPORT_START}{tag('html', head, body, lang='en').source}\n"


def _parts(result: Result, emulated: bool) -> Iterator[Content]:
    samples = series.read(result)
    # On every section that it bears on, since people pass on a single page or picture.
    flag = tag("span.flag", "emulated compute") if emulated else None
    on_cpus = tag("span.flag", "between CPUs") if result.system.device != "cuda" else None
    yield verdict.banner(result)
    yield verdict.tiles(result)
    yield from verdict.obstacles(result)
    if samples.lack:
        yield note(f"samples.jsonl is {samples.lack}, so the pictures that need it are left out.")
    yield section("Scaling and load", training.scaling(result), flag=flag)
    yield section("Collectives", network.sweeps(result), flag=on_cpus)
    yield section("Links", network.heat_maps(result, samples), flag=on_cpus)
    yield section("Ranks", training.ranks(result, samples), flag=flag)
    yield section("Recovery", training.recovery(result), flag=flag)
    if loading.is_workload(result):
        yield section("Storage", storage.workload(result), flag=flag)
        yield section("Disks", storage.disks(result, samples))
        yield section("MLPerf Storage's rules, as far as one run shows them", verdict.rules(result))
    yield section("Rehearsal", training.rehearsed(result, samples), flag=flag)
    yield section("Tuning", training.tuned(result), flag=flag)
    yield section("Scorecard", verdict.card(result), flag=flag)
    yield from record.plug_ins(result)
    yield section("Hosts' counters", record.counters(result))
    yield section("Settings", record.settings(result))
    yield section("System", record.system(result))
    yield section("Repeat this run", record.command(result))
