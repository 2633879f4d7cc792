"""Filling in what the results of earlier releases lack."""

from typing import Any

_FIRST_RELEASE = (
    *("scaling", "gradient-sync", "memory", "recovery", "sustained"),
    *("collectives", "links", "rehearsal", "tune"),
)


def upgraded(tree: dict[str, Any]) -> dict[str, Any]:
    """The first release did not record which benchmarks were plug-ins, but its built-ins are known."""
    names, settings = tree.get("benchmarks"), tree.get("settings")
    if "plug_ins" in tree or not (isinstance(names, list) and isinstance(settings, dict)):
        return tree
    # A plug-in could be named io too, but the settings of its run have no data set.
    is_storage = names in (["io"], ["io-plan"]) and "dataset" in settings
    plug_ins = [] if is_storage else [str(name) for name in names if name not in _FIRST_RELEASE]
    return tree | {
        "plug_ins": {name: {"has_options": isinstance(settings.get(name), dict)} for name in plug_ins}
    }
