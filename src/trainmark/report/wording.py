"""The wording that the terminal, the page and the exports share."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainmark.core.result import UNKNOWN_HOST, Check, Failure, Host, Interval, Labels, Metric
from trainmark.core.units import format_parameters, format_value, name_all
from trainmark.declarations import Declarations
from trainmark.parallel import shape
from trainmark.parallel.layout import Layout

METRIC_HEADINGS = ("Metric", "Labels", "Value", "95% interval")
RULES_TITLE = "MLPerf Storage's rules, as far as one run shows them"
# These are the characters that XML forbids, and those that could steer a terminal.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


class Caveat(NamedTuple):
    """Why a run makes no claim about a real cluster. Every format gives it beside the verdict."""

    label: str
    no_claim: str
    title: str
    """The page has room for this longer label, and for the explanation."""
    explanation: str = ""


def caveat(declarations: Declarations) -> Caveat | None:
    system, gpus = declarations.result.system, "GPUs or their links"
    if declarations.is_forecast:
        return Caveat("Forecast", "a real run", "Forecast", "Nothing here was measured.")
    if system.shared_gpus:
        return Caveat("Shared GPU", "links", "Shared GPU", "Ranks shared a GPU, and met over sockets.")
    if declarations.is_emulated:
        return Caveat("Emulated", gpus, "Emulated compute", "Ranks slept in place of computing.")
    if system.device != "cuda" and not declarations.has_model:
        return Caveat("Between CPUs", gpus, "Between CPUs")
    return None


def device(declarations: Declarations) -> str:
    """The first words of the line that says what ran."""
    system = declarations.result.system
    if declarations.measured_nothing:
        return "FORECAST" if declarations.is_forecast else "PLAN"
    if system.device == "cuda":
        names = ", ".join(sorted({gpu.name for host in system.hosts for gpu in host.gpus})) or "CUDA"
        return f"SHARED {names}" if system.shared_gpus else names
    return "EMULATED compute" if declarations.is_emulated else "CPU"


def compute(declarations: Declarations) -> str:
    if found := caveat(declarations):
        label = "EMULATED compute" if declarations.is_emulated else found.label
        return f"{label}: no claim about {found.no_claim}"
    return f"Compute on {device(declarations)}"


def count_hosts(hosts: Sequence[Host]) -> int:
    """A profile lists a host for each run of its ranks, and an unknown one for the ranks that it lacks."""
    if all(each.memory_bytes for each in hosts):  # containers of one machine may share a name
        return len(hosts)
    return len({each.name for each in hosts} - {UNKNOWN_HOST})


def transports(hosts: Iterable[Host]) -> str:
    """Say what NCCL chose on these hosts, if that is known."""
    chosen = sorted({each for host in hosts for each in host.nccl_transports})
    return f"NCCL over {name_all(chosen)}" if chosen else ""


def training_facts(declarations: Declarations) -> list[str]:
    """The words that follow the device in that line."""
    if declarations.standalone:
        return []
    settings, facts = declarations.built_in_settings, [declarations.result.system.backend]
    if not declarations.has_model:
        return facts
    if own := declarations.llm_settings:
        count = format_parameters(shape.parameters(own.llm))
        facts += [f"{own.model} ({count} parameters)", str(Layout.of(own, own.ranks[-1])), own.precision]
    else:
        facts += [str(settings[key]) for key in ("model", "strategy", "precision") if key in settings]
    if settings.get("mode") == "strong":
        facts.append("strong scaling")
    if (assumed := declarations.result.system.accelerator) and declarations.is_emulated:
        facts.append(f"assuming {assumed.name}")
    return facts


def metric_row(metric: Metric) -> list[str]:
    """Return the cells that stand under `METRIC_HEADINGS`."""
    interval = show_interval(metric.ci95, metric.unit)
    value = format_value(metric.value, metric.unit) + (f" ({metric.caveat})" if metric.caveat else "")
    return [metric.name, show_labels(metric.labels), value, interval]


def show_labels(labels: Labels) -> str:
    """A link between two hosts is given by their names alone."""
    source, target = labels.get("source_host"), labels.get("target_host")
    if source and target and source != target:
        rest = {key: value for key, value in labels.items() if not key.startswith(("source", "target"))}
        return f"{source} -> {target} {show_labels(rest)}".rstrip()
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
