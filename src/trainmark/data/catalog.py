"""Look up formats, stores and loaders by name: the built-in ones, and those that plug-ins add."""

import importlib
import importlib.util
from typing import Generic, TypeVar

from trainmark.core.errors import UsageError, install_command, nearest
from trainmark.core.plug_ins import installed
from trainmark.data.formats import layouts
from trainmark.data.formats.base import Format
from trainmark.data.loaders.base import Loader
from trainmark.data.stores.base import Store
from trainmark.workload.built_ins import BUILT_IN, SETTINGS, bare_name

T = TypeVar("T")


class Catalog(Generic[T]):
    """The formats, stores or loaders. A `name` here is a key, such as `Workload.format_key`."""

    def __init__(self, kind: str, base: type[T]) -> None:
        self.kind, self.base = kind, base
        self.key, self.built_in = SETTINGS[kind], BUILT_IN[kind]

    def plug_ins(self) -> dict[str, str]:
        """Return each plug-in's name and target, also if a built-in has that name."""
        return {name.lower(): entry.value for name, entry in installed(f"trainmark.{self.kind}s").items()}

    def module(self, name: str) -> str:
        """Check that `name` can be used, and return its module. A built-in one is not imported for that."""
        if name not in self.built_in:
            return self.load(name).__module__
        entry = self.built_in[name]
        if entry.library and not is_installed(entry.library):
            raise UsageError(
                f"{self.key}={name} needs {entry.library}; run {install_command(str(entry.extra))}, "
                f"or choose another {self.kind} from trainmark list"
            )
        return f"trainmark.data.{self.kind}s.{entry.target.partition(':')[0]}"

    def load(self, name: str) -> type[T]:
        if name in self.built_in:
            module = importlib.import_module(self.module(name))
            found: type[T] = getattr(module, self.built_in[name].target.partition(":")[2])
            return found
        from importlib.metadata import EntryPoint

        name, plug_ins = bare_name(name), self.plug_ins()
        if (target := plug_ins.get(name)) is None:
            guess = nearest(name, [*self.built_in, *plug_ins])
            hint = f"did you mean {guess}?" if guess else f"choose from {', '.join(self.built_in)}"
            raise UsageError(f"{self.key}={name[:80]}: no such {self.kind}; {hint}")
        source = f"the {self.kind} plug-in {name} ({target})"
        try:
            found = EntryPoint(name, target, "").load()
        except Exception as error:
            raise UsageError(f"{source} cannot be loaded: {type(error).__name__}: {error}") from error
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise UsageError(f"{source} is not a subclass of trainmark.plugin.{self.base.__name__}")
        if missing := sorted(getattr(found, "__abstractmethods__", ())):
            raise UsageError(f"{source} lacks {' and '.join(missing)}")
        return found


def layout_of(name: str) -> type[Format]:
    """Return a class with the format's class methods, without importing a built-in format's library."""
    if name not in FORMATS.built_in:
        return FORMATS.load(name)
    layout: type[Format] = getattr(layouts, FORMATS.built_in[name].target.partition(":")[2])
    return layout


def is_installed(library: str) -> bool:
    try:
        return importlib.util.find_spec(library) is not None
    except ImportError:
        return False


FORMATS = Catalog("format", Format)  # type: ignore[type-abstract]
STORES = Catalog("store", Store)  # type: ignore[type-abstract]
LOADERS = Catalog("loader", Loader)  # type: ignore[type-abstract]
