"""Read the YAML that users write, with limits on its size, depth and aliases.

Scalars stay strings, and the setting that receives one parses it. YAML's own type guessing would
turn `4:1` into 241, `010` into 8 and leave `1e2` a string.
"""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import yaml

from trainmark.core import stalls
from trainmark.core.errors import UsageError

Tree: TypeAlias = "str | list[Tree] | dict[str, Tree] | None"

MAX_BYTES = 128 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000


def read_yaml(path: Path) -> Tree:
    data = stalls.read_within(path, MAX_BYTES, "a settings file")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A stray byte in a comment does no harm; one in a key or a value is refused where that is read.
    return parse_yaml(data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace"), str(path))


def read_own_yaml(path: Path) -> Tree:
    """Read a file that ships with trainmark. This uses the fast C parser, whose error messages differ."""
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    return _Builder(yaml.parse(path.read_text(), Loader=loader), str(path)).document()


def parse_yaml(text: str, source: str) -> Tree:
    try:
        return _Builder(yaml.parse(text, Loader=yaml.BaseLoader), source).document()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{source}{line}: not valid YAML: {error.problem}{_on_odd_spaces(text)}") from None
    except yaml.YAMLError:
        raise UsageError(f"{source} is not a text file; save it as UTF-8") from None
    except (ValueError, OverflowError):
        raise UsageError(f"{source}: not valid YAML: an escape in double quotes names no character") from None


def _on_odd_spaces(text: str) -> str:
    """Text from a web page can have spaces that look plain, and that YAML takes for letters."""
    for number, line in enumerate(text.split("\n"), start=1):
        if odd := re.search(r"^ *(?:-|[\w.-]+:)? *([^\S\x00-\x7f])", line.partition("#")[0]):
            return f"; line {number} has the space U+{ord(odd[1]):04X}, so type a plain one in its place"
    return ""


class _Builder:
    """Builds a tree from parser events, counting each value as often as aliases repeat it."""

    def __init__(self, events: Iterator[yaml.Event], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, tuple[Tree, int, int]] = {}
        self._values = 0
        self._deepest = 0

    def document(self) -> Tree:
        tree: Tree = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                following = self._node(event, 1)
                if tree is not None and following is not None:
                    raise self._refuse(event, "a second document begins; keep one")
                tree = tree if following is None else following
        return tree

    def _node(self, event: yaml.Event, depth: int) -> Tree:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._refuse(event, f"the alias *{event.anchor} has no finished anchor before it")
            tree, values, levels = self._anchors[event.anchor]
            self._count(event, values, depth + levels)
            return tree
        before, outer_deepest, self._deepest = self._values, self._deepest, 0
        self._count(event, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            tree = None if not event.style and event.value.lower() in ("", "~", "null") else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            tree = [self._node(item, depth + 1) for item in self._children()]
        else:
            tree = self._mapping(depth)
        if isinstance(event, yaml.NodeEvent) and event.anchor:
            self._anchors[event.anchor] = tree, self._values - before, self._deepest - depth
        self._deepest = max(self._deepest, outer_deepest)
        return tree

    def _mapping(self, depth: int) -> dict[str, Tree]:
        mapping: dict[str, Tree] = {}
        lines: dict[str, int] = {}
        for event in self._children():
            key = self._node(event, depth + 1)
            if not isinstance(key, str):
                raise self._refuse(event, "a key must be a name")
            if key in lines:
                raise UsageError(
                    f"{self._source} sets {key} twice, on lines {lines[key]} and {_line(event)}; keep one"
                )
            lines[key] = _line(event)
            mapping[key] = self._node(next(self._events), depth + 1)
        bases = mapping.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise UsageError(f"{self._source}, line {lines['<<']}: << merges mappings only")
            mapping = base | mapping
        return mapping

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, event: yaml.Event, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if self._values > MAX_VALUES:
            raise self._refuse(event, f"over {MAX_VALUES:,} values once aliases are expanded; trim the file")
        if depth > MAX_DEPTH:
            raise self._refuse(event, f"nested more than {MAX_DEPTH} levels deep")

    def _refuse(self, event: yaml.Event, problem: str) -> UsageError:
        return UsageError(f"{self._source}, line {_line(event)}: {problem}")


def _line(event: yaml.Event) -> int:
    return int(event.start_mark.line) + 1 if event.start_mark else 0
