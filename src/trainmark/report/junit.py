"""A result as JUnit XML: a test case for each check, for each error, and for whether the run finished."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from trainmark.core.result import Check, Result
from trainmark.declarations import Declarations
from trainmark.report import wording

_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(result: Result) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=f"trainmark ({result.system.device})")
    if result.started:
        suite.set("timestamp", f"{result.started:%Y-%m-%dT%H:%M:%S}")
    suite.set("time", f"{result.elapsed_s or 0:.3f}")
    properties = SubElement(suite, "properties")
    facts = {"status": result.status, "verdict": result.verdict, "compute": wording.compute(result)}
    for name, value in (facts | result.system.versions).items():
        SubElement(properties, "property", name=name, value=value)

    finished = _case(suite, "run", "finished")
    if result.status != "complete":
        SubElement(finished, "error", type=result.status, message=f"the run's status is {result.status}")
    for error in result.errors:
        case = _case(suite, "run", error.benchmark or "saving")
        SubElement(case, "error", type="failed", message=error.message).text = error.traceback
    declarations = Declarations(result)
    for check in result.checks:
        _add_check(_case(suite, "checks", check.name), check, wording.show_check(declarations, check))
    SubElement(suite, "system-out").text = "\n".join(
        [wording.compute(result), *(each.message for each in result.findings), *result.warnings]
    )

    for element in (root, suite):
        element.set("tests", str(len(suite.findall("testcase"))))
        for name, tag in _COUNTS.items():
            element.set(name, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    text = wording.printable(ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'


def _case(suite: Element, group: str, name: str) -> Element:
    return SubElement(suite, "testcase", classname=f"trainmark.{group}", name=name)


def _add_check(case: Element, check: Check, found: str) -> None:
    """A target that could not be judged is an error, so the cases are green only if the exit code is 0."""
    if check.verdict == "pass":
        SubElement(case, "system-out").text = found
    elif not check.requested:
        SubElement(case, "skipped", message=found)
    else:
        tag = "failure" if check.verdict == "fail" else "error"
        outcome = SubElement(case, tag, type=check.verdict, message=f"{check.verdict}: {found}")
        outcome.text = "\n".join(filter(None, [check.cause, check.advice]))
