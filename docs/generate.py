"""Write the parts of the docs that come from the source: the reference tables and the result's schema.

`make docs` runs this, and tests/test_docs.py fails if it would change a file. In a page, it replaces the
lines between `<!-- generated: NAME -->` and `<!-- end generated -->`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic.fields import FieldInfo

from trainmark import all_settings, registry
from trainmark.analysis.targets import Target
from trainmark.benchmarks.base import Benchmark
from trainmark.benchmarks.plan import settings as plan_settings
from trainmark.benchmarks.profile.settings import Options as ProfileOptions
from trainmark.benchmarks.scorecard import ScorecardOptions
from trainmark.core import keys
from trainmark.core.fields import show_default
from trainmark.core.keys import TIME_KEYS
from trainmark.core.result import MetricDef, Result
from trainmark.core.settings import ALWAYS_READ
from trainmark.core.units import format_value, name_all
from trainmark.parallel import accelerators
from trainmark.workload.schema import Workload

DOCS = Path(__file__).parent
_REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end generated -->)", re.DOTALL)
_KEY_HEADINGS = ("Key", "Default", "Meaning")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|").replace("\n", " ") for cell in cells) + " |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    text = show_default(field)
    return f"`{text.replace(',', ', ') if len(text) > 30 else text}`"  # spaces let a long list wrap


def key_row(key: str, field: FieldInfo) -> list[str]:
    return [f"`{key}`", default_of(field), field.description or ""]


def own_settings(name: str, benchmark: Benchmark) -> dict[str, FieldInfo]:
    """Return a benchmark's options, and the settings for the limits of its targets."""
    prefix = "" if benchmark.top_level_keys else f"{name}."
    options = keys.fields(benchmark.options, prefix) if benchmark.options else ()
    limits = all_settings.limits_model(benchmark.targets, filter(None, [benchmark.floors]))
    return dict([*options, *keys.fields(limits, all_settings.TARGETS)])


def settings() -> Iterator[str]:
    benchmarks = {name: registry.built_in(name) for name in registry.WITH_SETTINGS}
    owned = {"validate": dict(keys.fields(ScorecardOptions))}
    owned |= {name: own_settings(name, each) for name, each in benchmarks.items()}
    general, model, shared = [], [], []
    for key, field in all_settings.fields().items():
        if key in ALWAYS_READ:
            general.append(key_row(key, field))
        elif all_settings.is_model_key(key):
            model.append(key_row(key, field))
        elif not any(key in fields for fields in owned.values()):
            readers = [f"`{name}`" for name, each in benchmarks.items() if all_settings.is_read(key, each)]
            shared.append([*key_row(key, field), ", ".join(readers)])
    yield "## Every benchmark"
    yield table(_KEY_HEADINGS, general)
    yield "## Benchmarks that train a model"
    yield table(_KEY_HEADINGS, model)
    yield "## Some benchmarks"
    yield table([*_KEY_HEADINGS, "Used by"], shared)
    for name, fields in owned.items():
        if fields:
            yield f"## {name}"
            yield table(_KEY_HEADINGS, (key_row(key, field) for key, field in fields.items()))
    common = all_settings.fields()
    same = [key for key, field in plan_settings.fields().items() if field is common.get(key)]
    yield "## plan"
    names = dict.fromkeys(f"`{key.partition('.')[0]}{'.*' if '.' in key else ''}`" for key in same)
    yield f"[`plan`](../guides/planning.md) takes {name_all([*names])} as above, and these keys."
    own = ((key, field) for key, field in plan_settings.fields().items() if key not in same)
    yield table(_KEY_HEADINGS, (key_row(key, field) for key, field in own))
    yield "## profile"
    yield "[`profile`](../guides/profiling.md) takes only these keys. Each has an option too."
    yield table(_KEY_HEADINGS, (key_row(key, field) for key, field in keys.fields(ProfileOptions)))


def workload() -> Iterator[str]:
    sections: dict[str, list[list[str]]] = defaultdict(list)
    for key, field in keys.fields(Workload):
        parent, _, last = key.rpartition(".")
        section = key.partition(".")[0] if parent else "Top level"
        if parent not in TIME_KEYS and field.description:
            sections[section].append(key_row(key, field))
        elif parent in TIME_KEYS and last == "type":  # one row stands for all the keys of a distribution
            time_field = Workload.model_fields[section].annotation.model_fields[parent.partition(".")[2]]
            meaning = f"{time_field.description}. It is [a time or a distribution](#writing-a-workload)"
            sections[section].append([f"`{parent}`", "`0`", meaning])
    for section, rows in sections.items():
        yield f"### {section}"
        yield table(_KEY_HEADINGS, rows)


def metric_row(metric: MetricDef) -> list[str]:
    direction = f"{metric.better} is better" if metric.better and metric.noise else ""
    return [f"`{metric.name}`", metric.unit, metric.definition, direction]


def target_row(target: Target) -> list[str]:
    name = target.metric.name
    limit = default_of(all_settings.limits_model([target]).model_fields[name])
    bound = "above" if target.is_floor else "below"
    which = "At the largest world size, the value" if target.largest_only else "Every value"
    return [
        f"`{name}`",
        f"{which} is {bound} the target `{all_settings.TARGETS}{name}`, which is {limit} by default",
    ]


def metrics() -> Iterator[str]:
    for name in registry.BUILT_IN:
        benchmark = registry.built_in(name)
        yield f"## {name}"
        yield f"{benchmark.summary}."
        yield table(["Metric", "Unit", "Definition", "Compare"], map(metric_row, benchmark.metrics))
        checks = [target_row(each) for each in benchmark.targets]
        checks += [[f"`{each.name}`", each.definition] for each in benchmark.checks]
        if checks:
            yield table(["Check", "It passes if"], checks)


def catalogue() -> Iterator[str]:
    def figure(value: float | None, unit: float = 1) -> str:
        return f"{value / unit:,.4g}" if value else ""

    precisions = ("fp32", "bf16", "fp8")
    rows = (
        [
            f"`{each.name}`",
            *(figure(each.flops.get(precision), 1e12) for precision in precisions),
            f"{each.memory_bytes / 2**30:.1f}",
            figure(each.memory_bytes_per_s, 1e9),
            figure(each.link_bytes_per_s, 1e9),
            figure(each.watts),
            ", ".join(each.devices),
        ]
        for each in accelerators.catalogue().values()
    )
    peaks = [f"{each} TFLOP/s" for each in precisions]
    yield table(["Name", *peaks, "Memory GiB", "Memory GB/s", "Links GB/s", "Watts", "Reported as"], rows)


def floors() -> Iterator[str]:
    rows = (
        [
            f"`{each.name}`",
            f"`{key}`",
            format_value(floor.value, "FLOP/s" if key == "gemm" else "bytes/s"),
            f"{each.port_bytes_per_s * 8 / 1e9:g} Gb/s" if key in accelerators.FLOORS_OF_PORTS else "",
            floor.source,
        ]
        for each in accelerators.catalogue().values()
        for key, floor in each.floors.items()
    )
    yield table(["Name", "Floor", "Value", "Port rate", "Source"], rows)


def generated() -> dict[Path, str]:
    """Return the text that each generated file should have."""
    regions = {each.__name__: each for each in (settings, workload, metrics, catalogue, floors)}

    def fill(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        return "\n\n".join([start.rstrip(), *regions[name](), end])

    files = {DOCS / "result.schema.json": json.dumps(Result.model_json_schema(), indent=1) + "\n"}
    for page in sorted((DOCS / "reference").glob("*.md")):
        text, count = _REGION.subn(fill, page.read_text(encoding="utf-8"))
        if count:
            files[page] = text
    return files


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
