"""The terminal, the page, Markdown and JUnit give the same verdict, and lead with the same fault."""

import re
from xml.etree import ElementTree

import pytest
import reports
from reports import stored, terminal_text, text_of

from trainmark.core.result import Check, Failure, Finding, Rule, Unknown
from trainmark.report import junit, markdown
from trainmark.report.html import page

FORMATS = {
    "terminal": terminal_text,
    "html": lambda result: text_of(page.render(result)),
    "markdown": lambda result: markdown.render(result).replace("\\", ""),
    "junit": lambda result: "\n".join(ElementTree.fromstring(junit.render(result)).itertext()),
}
SUSPENDED = Check(name="not_suspended", verdict="inconclusive", headline="The job was suspended")


@pytest.fixture(params=FORMATS)
def shown(request):
    return lambda result: " ".join(FORMATS[request.param](result).split())


def changed(kind, **fields):
    return stored(kind).model_copy(update=fields)


def with_slow_hosts(kind="validate", **fields):
    """node3 and node1 are slower than the tolerance allows, and node2 is within it."""
    findings = [
        Finding(kind="slow_host", hosts=[host], slower_by=by, message=f"Host {host} takes {by:.0%} longer.")
        for host, by in (("node2", 0.06), ("node1", 0.5), ("node3", 3.0))
    ]
    peers = Check(
        name="peers",
        verdict="fail",
        target=0.1,
        unit="fraction",
        headline="Host node3 is slow",
        cause=findings[-1].message,
        advice="Replace its cable.",
    )
    checks = [*stored(kind).checks, peers]
    return changed(kind, **{"verdict": "fail", "checks": checks, "findings": findings} | fields)


def first_lines(result):
    """The verdict's first line in each format."""
    html = page.render(result)
    return [
        next(each for each in terminal_text(result, 200).splitlines() if re.match("[A-Z ]+(  |$)", each)),
        text_of("<body>" + re.search("<h1>.*?</h1>", html)[0]),
        markdown.render(result).splitlines()[0].removeprefix("# trainmark: "),
        ElementTree.fromstring(junit.render(result)).find("testsuite/system-out").text.splitlines()[0],
    ]


@pytest.mark.parametrize(
    ("status", "word"), [("complete", "FAIL"), ("failed", "RUN FAILED"), ("interrupted", "RUN INTERRUPTED")]
)
@pytest.mark.parametrize("kind", reports.KINDS)
def test_a_fault_follows_the_verdicts_word_and_leads_the_output(kind, status, word):
    result = with_slow_hosts(kind, status=status)
    assert terminal_text(result).startswith(f"{word}  Host node3 is slow")
    assert all(re.match(f"{word} +Host node3 is slow", each) for each in first_lines(result))
    assert f"<title>{word} Host node3 is slow" in page.render(result)


def test_the_slow_hosts_are_given_once_together_and_before_other_misses(shown):
    text = shown(with_slow_hosts())
    order = ["node3 takes", "node1 takes", "Replace its cable", "Communication takes 14.6%", "node2 takes"]
    assert [text.count(each) for each in order] == [1] * len(order)
    assert sorted(order, key=text.index) == order


def test_junit_fails_first_with_the_hosts_name():
    root = ElementTree.fromstring(junit.render(with_slow_hosts()))
    assert root.find(".//failure").get("message").startswith("fail: Host node3 is slow")


@pytest.mark.parametrize("kind", reports.KINDS)
@pytest.mark.parametrize(
    "fields", [{"verdict": "inconclusive"}, {"status": "interrupted"}, {"status": "running"}]
)
def test_an_undecided_run_has_no_figure_in_its_headline(kind, fields):
    result = changed(kind, checks=[*stored(kind).checks, SUSPENDED], **fields)
    for line in first_lines(result):
        assert re.match("(INCONCLUSIVE|RUN [A-Z]+) +The job was suspended", line)
        assert not re.search(r"\d", line)
    assert not any("Score " in each(result) for each in FORMATS.values())


def test_a_pass_says_what_passed(shown):
    assert "PASS Resumed in place" in shown(stored("rehearsal"))
    tuned = changed("tune", verdict="pass", checks=[Check(name="peers", verdict="pass")])
    assert "PASS Hosts, links and ranks; No certain gain over the default (no target)" in shown(tuned)
    checks = [each.model_copy(update={"verdict": "pass"}) for each in stored("validate").checks]
    text = shown(changed("validate", verdict="pass", checks=checks))
    assert "PASS Score 67.0 of 100" in text and "Passed: Scaling efficiency; Communication overhead;" in text


def test_the_scope_is_the_results_own_unless_it_stored_none(shown):
    text = shown(changed("network", scope=["It proves this.", "It leaves out that."]))
    assert "It proves this. It leaves out that." in text and "covers only" not in text
    old = changed("network", findings=with_slow_hosts().findings)
    assert "covers only the checks of collectives and links" in shown(old)
    assert "were not judged" in shown(old) and "were not judged" not in shown(stored("network"))


def test_what_is_unknown_is_said_with_its_reason(shown):
    unknown = Unknown(benchmark="io", name="cached_fraction", message="FUSE keeps its own cache.")
    rule = Rule(name="cache", verdict="unknown", message="The cache may have served the data.")
    text = shown(changed("io", unknown=[unknown], rules=[rule]))
    assert re.search("nknown[: -]+FUSE keeps its own cache", text)
    assert re.search("nknown[: ]+The cache may have served", text)


def test_ranks_that_shared_a_gpu_are_labelled_and_their_transport_is_given(shown):
    system = stored("validate").system
    hosts = [each.model_copy(update={"nccl_transports": ["NET/Socket"]}) for each in system.hosts]
    system = system.model_copy(update={"device": "cuda", "backend": "nccl", "hosts": hosts})
    apart = changed("validate", system=system)
    sharing = changed("validate", system=system.model_copy(update={"shared_gpus": True}))
    assert re.search("Shared GPU.{0,60}no claim about links", shown(sharing))
    assert "no claim" not in shown(apart) and "NCCL over NET/Socket" in shown(apart)


def test_a_run_without_a_model_is_never_called_emulated(shown):
    assert stored("network").system.device == "emulated"
    assert "emulated" not in shown(stored("network")).lower() + junit.render(stored("network")).lower()


def test_the_scorecards_columns_have_one_order():
    columns = "1 rank 2 ranks 4 ranks 8 ranks Target Verdict"
    assert all(
        columns in " ".join(FORMATS[each](stored("validate")).split()) for each in ("terminal", "html")
    )


def test_junit_names_an_error_outside_the_benchmarks_by_its_phase():
    result = changed(
        "network", status="failed", errors=[Failure(message="node3 is missing", phase="joining")]
    )
    case = ElementTree.fromstring(junit.render(result)).find(".//testcase[@name='joining']")
    assert case.find("error").get("message") == "node3 is missing"
