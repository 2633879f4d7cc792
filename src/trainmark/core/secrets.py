"""Keeping credentials out of everything that is saved or printed."""

import re
from collections.abc import Mapping

from pydantic import JsonValue

REDACTED = "[redacted]"

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|(api|access|private).?key|(^|[_.])(token|credentials?)($|_)"
    r"|storage_options\.(?!(endpoint_url|region|s3_\w+)$)",
    re.I,
)
_ASSIGNED = re.compile(r"(?<![\w.-])([\w.-]+)([=:])[^\s'\"]+")
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]+):[^/\s@]+@")
# A shorter value, such as `1` or `false`, would also match ordinary text.
_SHORTEST_SECRET = 8


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secret_values(*sources: Mapping[str, object]) -> list[str]:
    """The values whose names mark them as secret, longest first."""
    values = {
        value
        for source in sources
        for name, value in source.items()
        if is_secret(name) and isinstance(value, str) and len(value) >= _SHORTEST_SECRET
    }
    return sorted(values, key=len, reverse=True)


def redact_text(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    return _URL_PASSWORD.sub(rf"\1:{REDACTED}@", text)


def hide_assigned(message: str) -> str:
    """For an error that quotes a word of the command line before it is known what the word sets."""
    return _ASSIGNED.sub(
        lambda match: f"{match[1]}{match[2]}{REDACTED}" if is_secret(match[1]) else match[0], message
    )


def redact(tree: JsonValue, secrets: list[str]) -> JsonValue:
    """Blank text under a secret's name, and the given secrets wherever they stand."""
    if isinstance(tree, dict):
        return {
            name: REDACTED if isinstance(value, str) and is_secret(name) else redact(value, secrets)
            for name, value in tree.items()
        }
    if isinstance(tree, list):
        return [redact(value, secrets) for value in tree]
    return redact_text(tree, secrets) if isinstance(tree, str) else tree
