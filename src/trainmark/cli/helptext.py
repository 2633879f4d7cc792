"""The list of settings under a command's help: the usual ones, or with --help-all every one that it reads."""

import contextlib
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from trainmark.core import keys
from trainmark.core.plug_ins import BUILT_IN_PREFIX

if TYPE_CHECKING:
    from trainmark.benchmarks.base import Benchmark

_HELP_ALL = "--help-all"
_WIDTH = 78
_INDENT = 36
_UNITS = (
    "Times take units (20ms, 2min; bare means seconds), and so do sizes (4MB is decimal; 4MiB and 4M are "
    "binary).\n\n\b"  # \b stops the formatter from wrapping the list again
)
_AFTER_SETTINGS = (
    "\nExit codes: 0 every target met; 1 a target missed; 2 bad input; 3 the run failed; "
    "4 a target inconclusive or not measured; 130 or 143 interrupted."
)
AFTER_PLAN = (
    "\nA layout key that is given is held, and the others are searched. For example:\n\n\b\n"
    "trainmark plan model=llama3-70b accelerator=h100 -n 512 tokens=2T price=2\n"
    "\nExit codes: 0 a forecast was made; 2 bad input, or no layout fits."
)


def command_with_settings(
    describe: Callable[[Sequence[str], bool], list[str]], ending: str = _AFTER_SETTINGS
) -> type[TyperCommand]:
    """Return a command class whose help ends with the settings, which are imported only for the help.

    `describe` is given the command's arguments, and whether to list every setting.
    """

    class Command(TyperCommand):
        typed: Sequence[str] = ()

        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            self.typed = args
            return super().parse_args(ctx, ["--help" if each == _HELP_ALL else each for each in args])

        def format_help(self, *args: Any) -> None:
            every = _HELP_ALL in self.typed
            title = (
                "Settings and their defaults."
                if every
                else f"The usual settings and their defaults; {_HELP_ALL} lists the others too."
            )
            self.epilog = "\n".join([f"{title} {_UNITS}", *describe(self.typed, every), ending])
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


def describe_training(command: str, typed: Sequence[str], every: bool) -> list[str]:
    """List what the command's benchmarks read. Without a name, `run` lists its benchmarks instead."""
    from trainmark import all_settings, registry
    from trainmark.benchmarks.scorecard import SCORECARD

    fields = all_settings.fields()
    names = {"validate": SCORECARD, "run": typed}.get(command, [BUILT_IN_PREFIX + command])
    plug_ins = [name for name in names if command == "run" and name in registry.plug_ins()]
    built_ins = [name.removeprefix(BUILT_IN_PREFIX) for name in names if name not in plug_ins]
    built_ins = [name for name in built_ins if name in (command, *registry.RUNNABLE)]
    is_unnamed = not (built_ins or plug_ins)
    if is_unnamed and not every:
        lines = describe_settings((key, fields[key]) for key in all_settings.USUAL_MODEL_KEYS)
        lines += ["", "\b", "trainmark run BENCHMARK --help lists the settings of one of these:"]
        summaries = {name: registry.built_in(name).summary for name in registry.RUNNABLE}
        summaries |= dict.fromkeys(registry.plug_ins(), "A plug-in")
        return lines + [line for name, text in summaries.items() for line in _describe(name, text, 16)]

    chosen = {name: registry.built_in(name) for name in (registry.RUNNABLE if is_unnamed else built_ins)}
    with contextlib.redirect_stdout(sys.stderr):  # a plug-in may print as it is imported
        loaded = {name: registry.load_plug_in(name) for name in plug_ins}
    matters = all_settings.is_read if every else all_settings.is_usual
    shown = {
        key: field
        for key, field in fields.items()
        if is_unnamed
        or any(matters(key, each) for each in (*chosen.values(), *loaded.values()))
        or (key == "skip" and command == "validate")
    }
    for name, benchmark in chosen.items():
        if benchmark.options and not benchmark.top_level_keys:
            shown |= keys.fields(benchmark.options, f"{name}.")
        elif benchmark.options and not is_unnamed:  # it may share a key, and have another default for it
            shown |= ((key, field) for key, field in keys.fields(benchmark.options) if key in shown)
    own = (line for name, benchmark in loaded.items() for line in describe_plug_in(name, benchmark))
    return [*describe_settings(shown.items()), *own]


def describe_plug_in(name: str, benchmark: "Benchmark") -> list[str]:
    from trainmark import all_settings

    options = keys.fields(benchmark.options, f"{name}.") if benchmark.options else ()
    limits = keys.fields(all_settings.limits_model(benchmark.targets), all_settings.TARGETS)
    return describe_settings([*options, *limits])


def describe_plan(_: Sequence[str], every: bool) -> list[str]:
    from trainmark.benchmarks.plan import settings

    fields = settings.fields()
    return describe_settings((key, fields[key]) for key in (fields if every else settings.USUAL_KEYS))


def describe_workload(_: Sequence[str], every: bool) -> list[str]:
    from trainmark.all_settings import USUAL_WORKLOAD_KEYS
    from trainmark.workload.schema import Workload

    lines = []
    for key, field in keys.fields(Workload):
        whole, _, part = key.rpartition(".")
        if not (every or key in USUAL_WORKLOAD_KEYS or whole in USUAL_WORKLOAD_KEYS):
            continue
        if whole not in keys.TIME_KEYS and field.description:
            lines += _describe(f"{key}={keys.show(field.default)}", field.description)
        elif whole in keys.TIME_KEYS and part == "type":
            section, name = whole.split(".")
            meaning = Workload.model_fields[section].annotation.model_fields[name].description  # type: ignore[union-attr]
            text = f"{meaning}: a time, or a distribution such as {{mean: 1, stdev: 0.1}}"
            lines += _describe(f"{whole}=0", text)
    return lines


def _describe(entry: str, text: str, indent: int = _INDENT) -> list[str]:
    meaning = textwrap.wrap(text, _WIDTH - indent) or [""]
    if len(entry) >= indent:
        meaning.insert(0, "")
    return [(entry.ljust(indent) + meaning[0]).rstrip(), *(" " * indent + line for line in meaning[1:])]
