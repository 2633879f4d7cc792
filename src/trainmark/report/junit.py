"""A result as JUnit XML: a test case for each check, for each error, and for whether the run finished."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from trainmark.core.result import Result
from trainmark.report import wording
from trainmark.report.summary import Miss, Summary
from trainmark.report.views import Views

_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(result: Result) -> str:
    views = Views(result)
    declarations, summary = views.declarations, Summary(views)
    root = Element("testsuites")
    device: str = "shared GPU" if result.system.shared_gpus else declarations.device
    device = "forecast" if declarations.is_forecast else device
    suite = SubElement(root, "testsuite", name=f"trainmark ({device})")
    if result.started:
        suite.set("timestamp", f"{result.started:%Y-%m-%dT%H:%M:%S}")
    suite.set("time", f"{result.elapsed_s or 0:.3f}")
    properties = SubElement(suite, "properties")
    facts = {"status": result.status, "verdict": result.verdict, "compute": wording.compute(declarations)}
    for name, value in (facts | result.system.versions).items():
        SubElement(properties, "property", name=name, value=value)

    finished = _case(suite, "run", "finished")
    if result.status != "complete":
        SubElement(finished, "error", type=result.status, message=f"the run's status is {result.status}")
    elif declarations.is_forecast:  # a green case would read as a pass
        SubElement(finished, "skipped", message="a forecast measures nothing")
    for error in result.errors:
        case = _case(suite, "run", error.benchmark or error.phase or "other")
        SubElement(case, "error", type="failed", message=error.message).text = error.traceback
    for miss in summary.misses:
        _add_miss(_case(suite, "checks", miss.check.name), miss, wording.show_check(declarations, miss.check))
    for check in result.checks:
        found = wording.show_check(declarations, check)
        if check.verdict == "pass":
            SubElement(_case(suite, "checks", check.name), "system-out").text = found
        elif not check.requested:
            SubElement(_case(suite, "checks", check.name), "skipped", message=found)
    lines = [summary.first_line, facts["compute"], *summary.scope, wording.transports(result.system.hosts)]
    lines += summary.found
    lines += [f"Unknown: {each}" for each in summary.unknown]
    lines += [f"Rule {each.verdict}: {each.message}" for each in result.rules]
    SubElement(suite, "system-out").text = "\n".join(filter(None, [*lines, *result.warnings]))

    for element in (root, suite):
        element.set("tests", str(len(suite.findall("testcase"))))
        for name, tag in _COUNTS.items():
            element.set(name, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    text = wording.printable(ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'


def _case(suite: Element, group: str, name: str) -> Element:
    return SubElement(suite, "testcase", classname=f"trainmark.{group}", name=name)


def _add_miss(case: Element, miss: Miss, found: str) -> None:
    """A target that could not be judged is an error, so the cases are green only if the exit code is 0."""
    check = miss.check
    message = f"{check.verdict}: {'; '.join(filter(None, [check.headline, found]))}"
    tag = "failure" if check.verdict == "fail" else "error"
    SubElement(case, tag, type=check.verdict, message=message).text = "\n".join(
        text for _, text in miss.lines
    )
