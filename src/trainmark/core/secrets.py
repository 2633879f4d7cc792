"""Keep credentials out of everything that is saved or printed."""

import re
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from pydantic import JsonValue

REDACTED = "[redacted]"

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|(api|access|auth|private).?key|(^|[_.])(token|credentials?)($|_)"
    r"|storage_options\.(?!(endpoint_url|region|s3_\w+)$)",
    re.I,
)
_ASSIGNED = re.compile(r"(?<![\w.-])([\w.-]+)([=:])[^\s'\"]+")
_AFTER_SCHEME = re.compile(r"(?<=://)(?:(?!://).)+")
# A shorter value, such as `1` or `false`, would also match ordinary text.
_MIN_SECRET_LENGTH = 8


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secret_values(*sources: Mapping[str, object]) -> list[str]:
    """Return the values whose names mark them as secret, longest first."""
    values = {
        value
        for source in sources
        for name, value in source.items()
        if is_secret(name) and isinstance(value, str) and len(value) >= _MIN_SECRET_LENGTH
    }
    return sorted(values, key=len, reverse=True)


def redact_text(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    return _AFTER_SCHEME.sub(lambda match: _without_password(match[0]), text)


def _without_password(text: str) -> str:
    """Redact the password of the URL that `text` begins with, after its scheme."""
    if "@" not in text:
        return text
    login, at, rest = re.split(r"\s", text)[0].rstrip(".,:;)'\"").rpartition("@")
    try:
        url = urlsplit(f"//{quote(login, safe=':/?#@', errors='replace')}{at}{rest}")
        is_sound = url.port is not None or url.password is None or "." in (url.hostname or "")
    except ValueError:
        is_sound = False
    if not is_sound:
        # Users paste passwords without escaping / ? # or a space, which leaves no proper host and port.
        end = text.rindex("@")
    elif url.password is None:
        return text
    else:
        end = len("@".join(text.split("@")[: url.netloc.count("@")]))
    user, colon, _ = text[:end].partition(":")
    return f"{user}:{REDACTED}{text[end:]}" if colon else text


def hide_assigned(message: str) -> str:
    """Redact VALUE wherever a message quotes NAME=VALUE or NAME:VALUE with a secret's name."""
    return _ASSIGNED.sub(
        lambda match: f"{match[1]}{match[2]}{REDACTED}" if is_secret(match[1]) else match[0], message
    )


def redact(tree: JsonValue, secrets: list[str]) -> JsonValue:
    """Redact each string that has a secret's name, and each of `secrets` wherever it occurs."""
    if isinstance(tree, dict):
        return {
            name: REDACTED if isinstance(value, str) and is_secret(name) else redact(value, secrets)
            for name, value in tree.items()
        }
    if isinstance(tree, list):
        return [redact(value, secrets) for value in tree]
    return redact_text(tree, secrets) if isinstance(tree, str) else tree
