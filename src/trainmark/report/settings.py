"""The settings that matter to a result: those that its benchmarks read, with the changed ones first."""

from typing import Any

from trainmark import all_settings
from trainmark.benchmarks.base import Benchmark
from trainmark.core import keys
from trainmark.declarations import Declarations
from trainmark.workload.schema import Workload

FOOTNOTE = "Times are in seconds, and sizes in bytes. result.json holds all the settings."


def shown_settings(declarations: Declarations) -> dict[str, dict[str, Any]]:
    """Return groups of dotted keys and their values, by the titles of the groups."""
    stored, result = declarations.dotted(declarations.built_in_settings), declarations.result
    stored.pop("device", None)  # the verdict says what computed
    ran = [declarations.benchmarks[name] for name in result.benchmarks]
    if own := next((each.shown_settings for each in ran if each.shown_settings), None):
        return {title: dict(values) for title, values in own(result).items() if values}
    workload = Workload().model_dump(mode="json")
    if declarations.standalone:
        defaults, read, usual = keys.dotted(workload), list(stored), list(all_settings.USUAL_WORKLOAD_KEYS)
    else:
        defaults = all_settings.defaults(stored)
        model = "llm" if declarations.llm_settings else stored.get("model")
        read = [key for key in stored if key not in defaults or _is_read(key, ran, model)]
        usual = list(filter(all_settings.model_of, read))
        usual += (key for each in ran for key in all_settings.usual_keys(each))
    for section in filter(None, (each.open_section for each in ran)):  # it holds the keys of a workload
        defaults |= keys.dotted(workload, section)
    changed = {key: stored[key] for key in read if stored[key] != defaults.get(key) or key in result.held}
    groups = {
        "Changed from the defaults": changed,
        "Of plug-ins": keys.dotted(declarations.plug_in_settings),
        "At their defaults": {
            key: stored[key] for key in read if key in ("ranks", *usual) and key not in changed
        },
    }
    return {title: values for title, values in groups.items() if values}


def _is_read(key: str, ran: list[Benchmark], model: object) -> bool:
    if all_settings.model_of(key) not in (None, model):
        return False
    return key == "skip" or any(each.reads is None or all_settings.is_read(key, each) for each in ran)
