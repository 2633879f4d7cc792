"""Run code right after a module is imported, so that a process without torch stays without it."""

from __future__ import annotations

import contextlib
import sys

TYPE_CHECKING = False  # typing is slow to import, and every Python process of the job runs this
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class AfterImport:
    """A finder for `sys.meta_path`. It leaves the finding to the others, and only extends their loader."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._finding: set[str] = set()

    def add(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        if name in sys.modules:
            callback(sys.modules[name])
        else:
            self._waiting.setdefault(name, []).append(callback)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting or name in self._finding:  # another finder may ask this one in turn
            return None
        self._finding.add(name)
        try:
            specs = (
                each.find_spec(name, path, target) for each in sys.meta_path if hasattr(each, "find_spec")
            )
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        if spec:
            with contextlib.suppress(AttributeError):  # a namespace package has no loader
                self._extend(name, spec.loader)
        return spec

    def _extend(self, name: str, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                vars(loader).pop("exec_module", None)
                for callback in self._waiting.pop(name, ()):
                    callback(module)

        loader.exec_module = exec_module
