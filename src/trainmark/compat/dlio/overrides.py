"""Hydra's overrides: `key=V` changes a key, `+key=V` adds one, `++key=V` does either, `~key` deletes."""

import re
from dataclasses import dataclass

from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.secrets import REDACTED
from trainmark.core.yamlfile import MAX_DEPTH, Tree
from trainmark.workload.names import holds_secret

Config = dict[str, Tree]

_WORD = re.compile(r"(\+\+|\+|~|)([\w/@-]+(?:\.[\w-]+)*)\s*(?:=(.*))?", re.S)


@dataclass(frozen=True)
class Override:
    sign: str
    key: str
    text: str | None

    @classmethod
    def parse(cls, word: str) -> "Override":
        match = _WORD.fullmatch(word.strip())
        if not match or (match[3] is None and match[1] != "~") or match[2].count(".") > MAX_DEPTH:
            raise UsageError(f"{word.partition('=')[0]!r} is not an override; write ++workload.KEY=VALUE")
        return cls(match[1], match[2], match[3] and match[3].strip())

    @property
    def value(self) -> Tree:
        if self.text is None or self.text.lower() == "null":
            return None
        return keys.parse_value(self.text, self.key)

    @property
    def shown(self) -> str:
        """The override as it was typed, with any secret redacted."""
        value = self.value
        inside = keys.flatten(value, f"{self.key}.") if isinstance(value, dict) else {}
        text = REDACTED if any(map(holds_secret, (self.key, *inside))) else self.text
        return self.sign + self.key + ("" if self.text is None else f"={text}")

    def apply(self, config: Config) -> None:
        *sections, name = self.key.split(".")
        branch = config
        for section in sections:
            if not isinstance(inner := branch.get(section), dict):
                branch[section] = inner = {}
            branch = inner
        if self.sign in ("", "~") and name not in branch:
            advice = "" if self.sign else f"; to add it, write ++{self.key}=VALUE"
            raise UsageError(f"{self.key} is not in the configuration{advice}")
        value = self.value
        if self.sign == "+" and branch.get(name) is not None and not isinstance(value, dict):
            raise UsageError(
                f"{self.key} is in the configuration already; to change it, write ++{self.key}=VALUE"
            )
        if self.sign == "~":
            del branch[name]
        else:  # a key that is set anew goes last, where it wins over another name for it
            branch[name] = merged(branch.pop(name, None), value)


def merged(first: Tree, second: Tree) -> Tree:
    """Return a deep merge of two trees. Where both are not mappings, the second wins."""
    if not isinstance(second, dict):
        return second
    base = first if isinstance(first, dict) else {}
    return {name: merged(None, each) for name, each in base.items()} | {
        name: merged(base.get(name), each) for name, each in second.items()
    }
