"""The wording that the terminal, the page and the exports share."""

import re

from trainmark.core.result import Check, Failure, Interval, Labels, Metric, Result
from trainmark.core.units import format_value
from trainmark.declarations import Declarations

METRIC_HEADINGS = ("Metric", "Labels", "Value", "95% interval")
RULES_TITLE = "MLPerf Storage's rules, as far as one run shows them"
# These are the characters that XML forbids, and those that could steer a terminal.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


def verdict(result: Result) -> str:
    if result.status != "complete":
        return f"RUN {result.status.upper()}"
    return "DONE" if result.verdict == "skipped" else result.verdict.upper()


def score(result: Result) -> tuple[str, str] | None:
    """Return the score and a remark on what it lacks, if the run was asked for all its parts."""
    parts = result.score_parts
    checks = {check.name for check in result.checks if check.benchmark not in result.plug_ins}
    if not (parts and {part.name for part in parts} <= checks):
        return None
    unmeasured = sum(part.weight for part in parts if not part.measured)
    return f"Score {result.score:.1f} of 100", f" ({unmeasured:g} not measured)" if unmeasured else ""


def compute(result: Result) -> str:
    if result.system.device == "emulated":
        return "EMULATED compute: no claim about GPUs or their links"
    gpus = sorted({gpu.name for host in result.system.hosts for gpu in host.gpus})
    return "Compute on " + (", ".join(gpus) or result.system.device.upper())


def device(declarations: Declarations) -> str:
    """The first words of the line that says what ran."""
    system = declarations.result.system
    if declarations.measured_nothing:
        return "PLAN"
    if system.device == "cuda":
        return next((gpu.name for host in system.hosts for gpu in host.gpus), "CUDA")
    return "EMULATED compute" if declarations.is_emulated else "CPU"


def training_facts(declarations: Declarations) -> list[str]:
    """The words that follow the device in that line."""
    if declarations.standalone:
        return []
    settings, facts = declarations.built_in_settings, [declarations.result.system.backend]
    if declarations.has_model:
        facts += [str(settings[key]) for key in ("model", "strategy", "precision") if key in settings]
        if settings.get("mode") == "strong":
            facts.append("strong scaling")
    return facts


def metric_row(metric: Metric) -> list[str]:
    """Return the cells that stand under `METRIC_HEADINGS`."""
    interval = show_interval(metric.ci95, metric.unit)
    return [metric.name, show_labels(metric.labels), format_value(metric.value, metric.unit), interval]


def show_labels(labels: Labels) -> str:
    return " ".join(f"{key}={value}" for key, value in labels.items())


def show_interval(ci95: Interval | None, unit: str) -> str:
    return " to ".join(format_value(each, unit) for each in ci95 or ())


def check_title(declarations: Declarations, check: Check) -> str:
    definition = declarations.check(check)
    return definition.title if definition else check.name


def check_value(check: Check) -> str:
    return "" if check.value is None else format_value(check.value, check.unit or "count")


def check_limit(check: Check) -> str:
    if check.target is None:
        return ""
    is_fraction = check.unit == "fraction"
    return f"{check.target * 100:g}%" if is_fraction else format_value(check.target, check.unit or "count")


def check_target(declarations: Declarations, check: Check) -> str:
    """The limit, after the comparison that the check's declaration gives."""
    definition, limit = declarations.check(check), check_limit(check)
    return f"{definition.comparison} {limit}".lstrip() if definition and limit else limit


def show_check(declarations: Declarations, check: Check) -> str:
    interval = f"(95% interval {show_interval(check.ci95, check.unit or 'count')})" if check.ci95 else ""
    found = " ".join(filter(None, [check_value(check), interval, check.reason]))
    target = check_target(declarations, check)
    return "; ".join(filter(None, [found, target and f"target {target}"]))


def show_failure(error: Failure) -> str:
    return f"{error.benchmark}: {error.message}" if error.benchmark else error.message
