"""Keep credentials out of everything that is saved or printed."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from pydantic import JsonValue

REDACTED = "[redacted]"

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|(api|access|auth|private).?key|(^|[_.])(token|credentials?)($|_)"
    r"|storage_options\.(?!(endpoint_url|region|secure|s3_\w+)$)",
    re.I,
)
_ASSIGNED = re.compile(r"(?<![\w.-])([\w.-]+)([=:])[^\s'\"]+")
# The value is only looked at, so that a name inside it is found too, as in `-o user=me,password=x`.
_IN_COMMAND = re.compile(
    r"""(?<![\w.-])(?:([\w.-]+)(?:=|: *)|(-[\w.-]+) +(?!-))(?=('[^']*'|"[^"]*"|[^\s'"]+))"""
)
_AFTER_SCHEME = re.compile(r"(?<=://)(?:(?!://).)+")
# A shorter value, such as `1` or `false`, would also match ordinary text.
_MIN_SECRET_LENGTH = 8


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secret_values(*sources: Mapping[str, object]) -> list[str]:
    """Return the values whose names mark them as secret, longest first."""
    named = [(name, value) for source in sources for name, value in source.items() if isinstance(value, str)]
    values = {value for name, value in named if is_secret(name)}
    for name, command in named:
        values |= {each[3].strip("'\"") for each in _command_secrets(name, command)}
    return sorted((each for each in values if len(each) >= _MIN_SECRET_LENGTH), key=len, reverse=True)


def _command_secrets(name: str, text: str) -> list[re.Match[str]]:
    """If the key `name` holds a command, find its options and variables that have a secret's name."""
    found = _IN_COMMAND.finditer(text) if name.endswith("command") else ()
    return [each for each in found if is_secret((each[1] or each[2]).replace("-", "_"))]


def redact_text(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    return _AFTER_SCHEME.sub(lambda match: _without_login(match[0]), text)


def _without_login(text: str) -> str:
    """Redact the password or token of the URL that `text` begins with, after its scheme.

    Users paste passwords without escaping @ / ? # or a space, so all that could be part of one is hidden.
    """
    login, at, rest = re.split(r"\s", text)[0].rstrip(".,:;)'\"").rpartition("@")
    if "@" not in text or (at and not _may_be_login(login)):
        return text
    try:
        url = urlsplit(f"//{rest}")
        is_whole = url.port is not None or not at or "." in (url.hostname or "")
    except ValueError:
        is_whole = False
    if is_whole and not at:
        return text
    end = len(login) if is_whole else text.rindex("@")
    user, _, password = text[:end].partition(":")
    return f"{user}:{REDACTED}{text[end:]}" if password and "@" not in user else f"{REDACTED}{text[end:]}"


def _may_be_login(text: str) -> bool:
    """Whether what stands before a URL's last @ could be anything but a host and the start of a path."""
    try:
        authority = urlsplit(f"//{text}@").netloc
    except ValueError:
        return True
    return "@" in authority or (":" in authority and not authority.startswith("["))


def hide_assigned(message: str) -> str:
    """Redact VALUE wherever a message quotes NAME=VALUE or NAME:VALUE with a secret's name."""
    return _ASSIGNED.sub(
        lambda match: f"{match[1]}{match[2]}{REDACTED}" if is_secret(match[1]) else match[0], message
    )


def _by_name(name: str, text: str) -> str:
    for start, end in reversed([each.span(3) for each in _command_secrets(name, text)]):
        text = f"{text[:start]}{REDACTED}{text[end:]}"
    return REDACTED if is_secret(name) else text


def redact(tree: JsonValue, secrets: list[str]) -> JsonValue:
    """Redact each string that has a secret's name, and each of `secrets` wherever it occurs."""
    if isinstance(tree, dict):
        return {
            name: redact(_by_name(name, value) if isinstance(value, str) else value, secrets)
            for name, value in tree.items()
        }
    if isinstance(tree, list):
        return [redact(value, secrets) for value in tree]
    return redact_text(tree, secrets) if isinstance(tree, str) else tree
