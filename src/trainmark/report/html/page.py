"""A result as one page of HTML, which holds all that it shows and runs no script."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from trainmark.core.blocks import Chart, Table, Text
from trainmark.core.errors import UsageError
from trainmark.core.folder import REPORT_START, SAMPLES
from trainmark.core.result import Result, Samples
from trainmark.core.samples import SampleIndex
from trainmark.core.stalls import Deadline
from trainmark.report import wording
from trainmark.report.html import blocks, charts, record, verdict
from trainmark.report.html.markup import Content, Html, note, section, table, tag
from trainmark.report.summary import Summary
from trainmark.report.views import PageSection, Views

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render(result: Result) -> str:
    """Some charts need the `samples.jsonl` in `result.folder`, and are left out without it."""
    samples = _SavedSamples(result.folder)
    views = Views(result, samples.select, strict=True)
    summary = Summary(views)
    is_emulated, is_shared = views.declarations.is_emulated, result.system.shared_gpus
    mark = " (emulated)" if is_emulated else " (shared GPU)" if is_shared else ""
    verdict_words = f"{summary.word} {'; '.join(summary.faults)}".rstrip()
    title = f"{verdict_words}{mark}: trainmark {', '.join(result.benchmarks)}"
    return REPORT_START + document(title, _body(views, summary, samples.lack))


def document(title: str, content: Content) -> str:
    """The page around this content, without its first lines."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        tag("link", rel="icon", href="data:,"),  # or the browser asks the server for one
        tag("style", Html(Path(__file__).with_name("style.css").read_text(encoding="utf-8"))),
    )
    body = tag("body", charts.patterns(), tag("main", content))
    return f"{tag('html', head, body, lang='en').source}\n"


class _SavedSamples:
    """Gives the views no samples at all if the file is missing or damaged, and remembers why."""

    def __init__(self, folder: Path | None) -> None:
        is_there = folder and Deadline("it").run(os.path.isfile, folder / SAMPLES)
        self._index = SampleIndex(folder) if folder and is_there else None
        self.lack = ""

    def select(self, benchmark: str, name: str) -> Iterable[Samples]:
        try:
            if self._index:
                return self._index.select(benchmark, name)
        except UsageError:
            self._index, self.lack = None, "damaged"
        self.lack = self.lack or "missing"
        return ()


def _body(views: Views, summary: Summary, lack: str) -> Iterator[Content]:
    result, declarations = views.result, views.declarations
    # The sections are drawn first, since the notes above them tell of those that failed.
    leading: list[Html | None] = []
    early: list[Html | None] = []
    late: list[Html | None] = []
    for part in views.sections.values():
        listings = [each for each in part.blocks if isinstance(each, Table) and each.title]
        rest = [each for each in part.blocks if not (isinstance(each, Table) and each.title)]
        is_background = declarations.benchmarks[part.benchmark].background
        place = late if is_background else leading if part.heading.leads else early
        place.append(_section(views, part, part.heading.title, rest))
        late.append(_section(views, part, f"{part.heading.title} in full", listings))
    yield verdict.banner(views, summary)
    yield from leading
    yield verdict.tiles(views)
    yield from verdict.obstacles(views, summary)
    if lack:
        yield note(f"{SAMPLES} is {lack}, so the charts that need it are left out.")
    yield from early
    yield section(wording.RULES_TITLE, verdict.rules(result))
    yield section("Scorecard", verdict.scorecard(views), flag=_flag(views, "compute"))
    for name, metrics in views.listed.items():
        rows = map(wording.metric_row, metrics)
        title = f"Metrics of {name}" if name in views.sections else name
        yield section(title, table([wording.METRIC_HEADINGS, *rows]))
    yield from late
    yield section("Settings", record.settings(declarations))
    yield None if declarations.is_forecast else section("System", record.system(declarations))
    yield section("Repeat this run", record.command(declarations))


def _section(
    views: Views, part: PageSection, title: str, shown: Sequence[Text | Table | Chart]
) -> Html | None:
    with views.forgiving(part.benchmark):
        content = blocks.render(shown, views.result.system.hosts)
        return section(title, content, flag=_flag(views, part.heading.measures))
    return None


def _flag(views: Views, measures: str | None) -> Html | None:
    """Each section that a caveat applies to repeats it, since people pass on single charts."""
    if measures and views.declarations.is_forecast:
        return tag("span.flag", "forecast")
    if measures and views.result.system.shared_gpus:
        return tag("span.flag", "shared GPU")
    if measures == "compute" and views.declarations.is_emulated:
        return tag("span.flag", "emulated compute")
    if measures == "network" and views.result.system.device != "cuda":
        return tag("span.flag", "between CPUs")
    return None
