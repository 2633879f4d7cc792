"""Find the plug-ins that other packages register as entry points."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

BUILT_IN_PREFIX = "trainmark:"
"""`trainmark:NAME` means the built-in, even if a plug-in has the same name."""


def installed(group: str) -> "dict[str, EntryPoint]":
    """Return a group's entry points, sorted by name. None of them is imported."""
    return installed_in([group])[0]


def installed_in(groups: Iterable[str]) -> "list[dict[str, EntryPoint]]":
    """Like `installed` for each group, but scan the installed packages only once."""
    from importlib.metadata import entry_points  # slow to import

    found = entry_points()
    by_group = (sorted(found.select(group=group), key=lambda entry: entry.name) for group in groups)
    return [{entry.name: entry for entry in entries} for entries in by_group]
