"""Dotted keys: from files, command lines and keyword arguments to a checked settings object."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from trainmark.core.errors import UsageError, nearest
from trainmark.core.secrets import redact_text
from trainmark.core.yamlfile import Tree, parse_yaml, read_yaml

Model = TypeVar("Model", bound=BaseModel)

TIME_KEYS = ("train.computation_time", "evaluation.eval_time", "reader.preprocess_time")
"""The keys of a workload whose value may be a mapping, such as `{mean: 1, stdev: 0.1}`."""
_TIGHT_COLON = re.compile(r""""[^"]*"|'[^']*'|([{,]\s*[A-Za-z_][\w.]*:)""")
_RANGES = {
    "greater_than": "must be above {gt:,.10g}",
    "greater_than_equal": "must be at least {ge:,.10g}",
    "less_than": "must be under {lt:,.10g}",
    "less_than_equal": "must be at most {le:,.10g}",
    "literal_error": "must be {expected}",
    "too_short": "must hold at least {min_length} value",
    "tuple_type": "must be a list such as [1,2]",
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "string_too_short": "must not be empty",
    "string_type": "must be text",
}


class Null(str):
    """`null` on a command line. It undoes what a file says of the key, or of the whole section."""


def is_null(value: object) -> bool:
    return value is None or isinstance(value, Null)


def fields(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key of `model`."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flatten(tree: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Turn nested mappings into dotted keys."""
    flat: dict[str, object] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        entries = flatten(value, key + ".") if isinstance(value, Mapping) else {key: value}
        if twice := flat.keys() & entries.keys():
            raise UsageError(f"{min(twice)} is set twice, as a dotted key and inside its section; keep one")
        flat |= entries
    return flat


def nested(values: Mapping[str, object]) -> dict[str, Any]:
    """Turn dotted keys into nested mappings."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def dotted(tree: Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    """Flatten a result's settings into the keys and values that a user would type."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and not (prefix + name).endswith(TIME_KEYS):
            flat |= dotted(value, f"{prefix}{name}.")
        elif name == "scenarios" and not prefix and isinstance(value, list):
            flat[name] = ",".join(map(_show_scenario, value))
        else:
            flat[prefix + name] = value
    return flat


def _show_scenario(scenario: object) -> str:
    match scenario:
        case {"ranks": ranks, "failed": [*failed]}:
            return f"{ranks}:{'+'.join(map(str, failed))}"
    return show(scenario)


def parse_assignments(words: Iterable[str], /, **options: str | None) -> dict[str, object]:
    """Parse `KEY=VALUE` words, and then the options that stand for keys. A key's last value wins."""
    values: dict[str, object] = {}
    for word in (*words, *(f"{key}={text}" for key, text in options.items() if text is not None)):
        key, equals, text = (part.strip() for part in word.partition("="))
        if not (key and equals):
            raise UsageError(f"{word!r} is not KEY=VALUE; write a setting as in steps=20, without spaces")
        if not text:
            raise UsageError(f"{key}= has no value; give one, or leave the key out")
        parsed = flatten({key: None if text.lower() == "null" else parse_value(text, key)})
        values = overlay(
            values, {key: Null("null") if each is None else each for key, each in parsed.items()}
        )
    return values


def overlay(earlier: Mapping[str, object], later: Mapping[str, object]) -> dict[str, object]:
    """Merge two layers of dotted keys. The later one wins, and its `Null` also empties a section."""
    emptied = tuple(f"{key}." for key, value in later.items() if isinstance(value, Null))
    return {key: value for key, value in earlier.items() if not key.startswith(emptied)} | dict(later)


def parse_value(text: str, key: str) -> Tree:
    """Parse the text after the `=`. In a mapping, a colon needs no space after it."""
    if text.startswith("{"):
        text = _TIGHT_COLON.sub(lambda match: f"{match[1]} " if match[1] else match[0], text)
    return parse_yaml(text, f"the value of {key}") if text.startswith(("[", "{", "'", '"')) else text


def read_config(path: Path) -> dict[str, object]:
    tree = read_yaml(path)
    if not isinstance(tree, dict | None):
        raise UsageError(f"{path} must hold settings as 'key: value' lines, such as 'steps: 20'")
    return flatten(tree or {})


def refuse_unknown(values: Mapping[str, object], known: Iterable[str]) -> None:
    names = list(known)
    for key, value in values.items():
        if key in names:
            continue
        if inside := [name for name in names if name.startswith(key + ".")]:
            if is_null(value):  # as when a section's keys are all commented out
                continue
            raise UsageError(f"{key} is a section; set one of its keys, such as {inside[0]}")
        guess = nearest(key, names)
        hint = f"did you mean {guess}?" if guess else "--help lists the settings"
        raise UsageError(f"unknown setting {key!r}; {hint}")


def without_nulls(values: Mapping[str, object], known: Mapping[str, FieldInfo]) -> dict[str, object]:
    """Turn `Null` into None where a key may be None. Leave out any other, so that it gets its default."""
    return {
        key: None if isinstance(value, Null) else value
        for key, value in values.items()
        if not isinstance(value, Null) or (key in known and type(None) in get_args(known[key].annotation))
    }


def build(model: type[Model], values: Mapping[str, object], prefix: str = "") -> Model:
    """Build `model` from those of `values` that belong to it. Its keys begin with `prefix`."""
    known = dict(fields(model, prefix))
    stated = without_nulls(values, known)
    own = {key.removeprefix(prefix): stated[key] for key in known if key in stated}
    try:
        return model.model_validate(nested(own))
    except ValidationError as error:
        raise UsageError(_explain(error.errors()[0], values, prefix)) from None


def _explain(error: ErrorDetails, values: Mapping[str, object], prefix: str) -> str:
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] in _RANGES:
        problem = _RANGES[error["type"]].format(**error.get("ctx", {})).replace("'", "")
    path = [part for part in error["loc"] if isinstance(part, str)]
    for length in range(len(path), 0, -1):
        key = prefix + ".".join(path[:length])
        if key in values:
            inner = "".join(f"{part} " for part in path[length:])
            return f"{key}={redact_text(show(values[key]), [])[:80]}: {inner}{problem}"
    section = prefix + ".".join(path)
    if error["type"] == "missing":
        return f"{section} must be given"
    return f"{section}: {problem}" if path and section not in problem else problem


def show(value: object) -> str:
    """Format a value as it is typed on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(show, value))}]" if value else "none"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{name}: {show(each)}' for name, each in value.items())}}}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.15g}"
    return "none" if value is None else str(value)
