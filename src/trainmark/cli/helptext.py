"""The look of every help page: the usage, examples, options, settings and exit codes."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from trainmark.core.fields import show_default

_HELP_ALL = "--help-all"
_WIDTH, _LONGEST_TERM = 78, 30
_UNITS = "Times take units (20ms, 2min), and so do sizes (4MB is decimal; 4MiB and 4M are binary)."

Entries = dict[str, tuple[str, str]]
"""For each key, how it is typed with its default, and what it means."""


class Listing(NamedTuple):
    title: str
    rows: Iterable[tuple[str, str]]


@dataclass(frozen=True, kw_only=True)
class Page:
    """What a command's help has beside its options."""

    usage: str = "[OPTIONS]"
    summary: str = ""
    """It replaces the command's own."""
    examples: Sequence[str]
    """Each is what follows `trainmark`."""
    settings: Entries = field(default_factory=dict)
    """Every setting that the command reads."""
    usual: Sequence[str] = ()
    listing: Listing | None = None
    ending: str = ""


def command_with(make_page: Callable[[Sequence[str]], Page]) -> type["Command"]:
    """`make_page` is given the command's arguments. It is called only for the help, so it may import much."""
    return type("Command", (Command,), {"make_page": staticmethod(make_page)})


class Command(TyperCommand):
    make_page: Callable[[Sequence[str]], Page]
    typed: Sequence[str] = ()

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self.typed = list(args)
        return super().parse_args(ctx, ["--help" if each == _HELP_ALL else each for each in args])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [self.make_page(self.typed).usage]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        page = self.make_page(self.typed)
        formatter.write(f"Usage: {ctx.command_path} {page.usage}\n")
        sections = [_wrapped(page.summary or self.help or "", "  "), examples(page.examples)]
        for kind in ("argument", "option"):
            own = (each for each in self.get_params(ctx) if each.param_type_name == kind)
            if rows := [row for each in own if (row := _row(each, ctx))]:
                sections.append([f"{kind.capitalize()}s:", *table(rows)])
        usual = [page.settings[key] for key in page.usual]
        others = [entry for key, entry in page.settings.items() if key not in page.usual]
        if usual:
            sections.append(["The usual settings, as KEY=VALUE with their defaults:", *table(usual)])
        if others and _HELP_ALL in self.typed:
            sections.append(["The other settings:", *table(others)])
        elif others:
            sections.append(_wrapped(f"{_HELP_ALL} lists the other settings too. {_UNITS}"))
        if page.listing:
            sections.append([page.listing.title, *table(page.listing.rows)])
        sections.append(_wrapped(page.ending))
        formatter.write("".join("\n" + "\n".join(lines) + "\n" for lines in sections if lines))


def entries(fields: Iterable[tuple[str, FieldInfo]]) -> Entries:
    return {
        key: (key if each.is_required() else f"{key}={show_default(each)}", each.description or "")
        for key, each in fields
    }


def examples(commands: Sequence[str]) -> list[str]:
    """A long command is continued with a backslash, so that it can be pasted."""
    wrapper = textwrap.TextWrapper(_WIDTH, "  ", "      ", break_long_words=False, break_on_hyphens=False)
    lines = (" \\\n".join(wrapper.wrap(f"trainmark {each}")) for each in commands)
    return ["Examples:" if len(commands) > 1 else "Example:", *lines]


def table(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Set each term beside its meaning. A long term gets lines of its own."""
    rows, lines = list(rows), []
    indent = " " * (4 + max((len(term) for term, _ in rows if len(term) <= _LONGEST_TERM), default=0))
    for term, meaning in rows:
        first, *rest = _wrapped(meaning, indent) or [""]
        if len(term) > _LONGEST_TERM:
            parts = textwrap.wrap(
                term.replace(",", ", "), _WIDTH, initial_indent="  ", subsequent_indent="    "
            )
            lines += [*(each.replace(", ", ",") for each in parts), first, *rest]
        else:
            lines += [f"  {term}".ljust(len(indent)) + first.lstrip(), *rest]
    return [line.rstrip() for line in lines if line]


def _row(parameter: Any, ctx: Any) -> tuple[str, str] | None:
    """Typer would show an argument's Python type."""
    if parameter.param_type_name == "option":
        row: tuple[str, str] | None = parameter.get_help_record(ctx)
        return row
    return (parameter.metavar, parameter.help) if parameter.help else None


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
