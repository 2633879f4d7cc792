"""Lock a data set or a folder of checkpoints, in any store."""

from collections.abc import Iterable

from trainmark.core.locks import InFolder, Lock
from trainmark.data.files import Reader
from trainmark.data.stores.base import Store

_PREFIX = ".trainmark-locks"


def lock_in(store: Store, subject: str) -> Lock:
    """The store must be the lock's own, since a thread renews it and its retries must not be counted."""
    return Lock(InFolder(store.folder) if store.folder else _InStore(store), subject)


class _InStore:
    """The files have a prefix of their own, because a store lists all that is below a folder."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def names(self) -> Iterable[str]:
        return (path.rpartition("/")[2] for path in self._store.list(_PREFIX))

    def read(self, name: str) -> bytes:
        return bytes(Reader(self._store).fetch(f"{_PREFIX}/{name}"))

    def write(self, name: str, data: bytes) -> None:
        with self._store.create(f"{_PREFIX}/{name}") as file:
            file.write(data)

    def remove(self, name: str) -> None:
        self._store.remove(f"{_PREFIX}/{name}")
