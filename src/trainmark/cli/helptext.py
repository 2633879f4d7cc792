"""The list of settings under a command's help."""

import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from trainmark.core import keys

_WIDTH = 78
_INDENT = 36
_BEFORE_SETTINGS = (
    "Settings and their defaults. Times take units (20ms, 2min; bare means seconds), and so do sizes "
    "(4MB is decimal; 4MiB and 4M are binary).\n\n\b"  # \b stops the formatter from wrapping the list again
)
_AFTER_SETTINGS = (
    "\nExit codes: 0 every target met; 1 a target missed; 2 bad input; 3 the run failed; "
    "4 a target inconclusive or not measured; 130 or 143 interrupted."
)


def command_with_settings(describe: Callable[[], list[str]]) -> type[TyperCommand]:
    """Return a command class whose help ends with the settings, which are imported only for the help."""

    class Command(TyperCommand):
        def format_help(self, *args: Any) -> None:
            self.epilog = "\n".join([_BEFORE_SETTINGS, *describe(), _AFTER_SETTINGS])
            super().format_help(*args)

    return Command


def describe_settings(fields: Iterable[tuple[str, FieldInfo]]) -> list[str]:
    """List each key with its default, as it would be typed, and what it means."""
    lines = []
    for key, field in fields:
        default = field.get_default(call_default_factory=True)
        entry = key if field.is_required() else f"{key}={keys.show(default)}"
        lines += _describe(entry, field.description or "")
    return lines


def describe_training(command: str) -> list[str]:
    """A key of the form NAME.KEY is accepted, and so listed, only by a command that can run NAME."""
    from trainmark import all_settings, registry
    from trainmark.benchmarks.scorecard import SCORECARD

    fields = all_settings.fields()
    for name in {"run": registry.RUNNABLE, "validate": SCORECARD}.get(command, [command]):
        if (benchmark := registry.built_in(name)).options and not benchmark.top_level_keys:
            fields |= keys.fields(benchmark.options, f"{name}.")
    return describe_settings(fields.items())


def describe_workload() -> list[str]:
    from trainmark.workload.schema import Workload

    lines = []
    for key, field in keys.fields(Workload):
        whole, _, part = key.rpartition(".")
        if whole not in keys.TIME_KEYS and field.description:
            lines += _describe(f"{key}={keys.show(field.default)}", field.description)
        elif whole in keys.TIME_KEYS and part == "type":
            section, name = whole.split(".")
            meaning = Workload.model_fields[section].annotation.model_fields[name].description  # type: ignore[union-attr]
            text = f"{meaning}: a time, or a distribution such as {{mean: 1, stdev: 0.1}}"
            lines += _describe(f"{whole}=0", text)
    return lines


def _describe(entry: str, text: str) -> list[str]:
    meaning = textwrap.wrap(text, _WIDTH - _INDENT) or [""]
    if len(entry) >= _INDENT:
        meaning.insert(0, "")
    return [(entry.ljust(_INDENT) + meaning[0]).rstrip(), *(" " * _INDENT + line for line in meaning[1:])]
