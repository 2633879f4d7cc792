"""Memory that begins at a page, as O_DIRECT needs."""

import numpy as np

from trainmark.data.random_bytes import Array

PAGE_BYTES = 4096


def aligned_array(size: int) -> Array:
    memory = np.empty(size + PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % PAGE_BYTES :][:size]
