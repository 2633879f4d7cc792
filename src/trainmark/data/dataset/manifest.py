"""The manifest in a data folder, which lists the series that were generated there."""

import json

from pydantic import TypeAdapter

from trainmark.core.errors import UsageError
from trainmark.data.files import Reader
from trainmark.data.series import Series
from trainmark.data.stores.base import Store

FINISHED = "trainmark-manifest.json"
UNFINISHED = "trainmark-unfinished.json"
SCHEMA = 2
"""Format 2 added raw images and parquet layouts. A manifest that has neither is still written as 1."""

_MAX_BYTES = 16 << 20


class Manifest:
    """A series is unfinished from before its first file is written until after its last."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.unfinished = self._load(UNFINISHED)
        self.finished = [each for each in self._load(FINISHED) if each not in self.unfinished]

    @property
    def recorded(self) -> list[Series]:
        return self.finished + self.unfinished

    def begin(self, series: Series) -> None:
        self._save(UNFINISHED, self.unfinished, series, present=True)
        self._save(FINISHED, self.finished, series, present=False)

    def finish(self, series: Series) -> None:
        self._save(FINISHED, self.finished, series, present=True)
        self._save(UNFINISHED, self.unfinished, series, present=False)

    def forget(self, series: Series) -> None:
        self._save(FINISHED, self.finished, series, present=False)
        self._save(UNFINISHED, self.unfinished, series, present=False)

    def _save(self, name: str, entries: list[Series], series: Series, *, present: bool) -> None:
        if (series in entries) == present:
            return
        entries[:] = [*entries, series] if present else [each for each in entries if each != series]
        if not entries:
            self._store.remove(name)
            return
        schema = SCHEMA if any(each.raw or each.group_rows for each in entries) else 1
        dumps = [each.model_dump(mode="json", exclude_defaults=True) for each in entries]
        tree = {"schema": schema, "series": dumps}
        with self._store.create(name) as file:
            file.write(json.dumps(tree, indent=1).encode() + b"\n")

    def _load(self, name: str) -> list[Series]:
        where = self._store.where(name)
        try:
            if (folder := self._store.folder) and (folder / name).is_fifo():
                raise ValueError
            with Reader(self._store).open(name) as file:
                tree = json.loads(bytes(file.read(0, min(file.size, _MAX_BYTES))))
            if tree["schema"] > SCHEMA:
                raise UsageError(
                    f"{where} has format {tree['schema']}, and this version reads up to {SCHEMA}; "
                    "upgrade trainmark"
                )
            entries = TypeAdapter(list[Series]).validate_python(tree["series"])
            # Files are removed by these names, so they must not lead out of the split's folder.
            if any("/" in each.prefix + each.suffix or not each.samples_per_file for each in entries):
                raise ValueError
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise UsageError(f"cannot read {where}: {error.strerror or error}") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            advice = "remove it, and the files are read as a user's own"
            raise UsageError(f"{where} is damaged; {advice}") from None
        return entries
