"""Finding the plug-ins that are installed."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

BUILT_IN_PREFIX = "trainmark:"


def installed(group: str) -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points

    return {each.name: each for each in sorted(entry_points(group=group), key=lambda each: each.name)}
