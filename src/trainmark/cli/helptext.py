"""The list of settings under a command's help."""

import textwrap

from pydantic import BaseModel

from trainmark.core import keys
from trainmark.core.settings import Settings

_WIDTH = 78
_INDENT = 36


def describe_settings(model: type[BaseModel] = Settings, prefix: str = "") -> list[str]:
    """Each key with its default, as it would be typed, and what it means."""
    lines = []
    for key, field in keys.fields(model, prefix):
        entry = (
            key if field.is_required() else f"{key}={keys.show(field.get_default(call_default_factory=True))}"
        )
        meaning = textwrap.wrap(field.description or "", _WIDTH - _INDENT) or [""]
        if len(entry) >= _INDENT:
            meaning.insert(0, "")
        lines += [
            (entry.ljust(_INDENT) + meaning[0]).rstrip(),
            *(" " * _INDENT + line for line in meaning[1:]),
        ]
    return lines


def settings_epilog() -> str:
    # \b keeps the help formatter from wrapping a paragraph again.
    return "\n".join(
        [
            "Settings and their defaults. Times take units (20ms, 2min; bare means seconds), and so do sizes "
            "(4MB is decimal; 4MiB and 4M are binary).\n\n\b",
            *describe_settings(),
            "\nExit codes: 0 every target met; 1 a target missed; 2 bad input; 3 the run failed; "
            "4 a target inconclusive or not measured; 130 or 143 interrupted.",
        ]
    )
