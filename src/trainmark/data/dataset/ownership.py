"""Tell a file that trainmark generated from another file of the same name."""

import contextlib

import numpy as np

from trainmark.data.content import Content
from trainmark.data.files import Reader
from trainmark.data.formats.base import Format
from trainmark.data.stores.base import Store

_HEAD_BYTES = 4096
_MARK_BYTES = 16


def is_ours(store: Store, codec: Format, index: int) -> bool:
    """Whether the file begins with its generated content. An empty file counts, as nothing in it is lost."""
    content = Content(codec.series, index)
    with contextlib.suppress(Exception), Reader(store).open(codec.series.namer()(index)) as file:
        head = bytes(file.read(0, min(file.size, _HEAD_BYTES)))
        if not head or codec.access == "none":
            return head in (b"", str(content.number).encode())
        mark = next(content.chunks(_MARK_BYTES)).tobytes()
        if len(mark) == _MARK_BYTES and mark in head:  # most formats then need no decoding
            return True
        expected = codec.as_stored(content.block(0, 1)[0])
        return np.asarray(next(iter(codec.read(file, (0,), True)))).tobytes() == expected.tobytes()
    return False
