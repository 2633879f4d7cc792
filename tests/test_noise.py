"""The random bits that data sets and checkpoints are made of."""

import hashlib
import lzma

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainmark.data.random_bytes import WORD, RandomBytes

WHOLE = np.empty(600_000, WORD)
RandomBytes(7).fill(WHOLE, 0)


def test_it_is_what_stored_data_was_made_of():
    assert hashlib.sha256(WHOLE).hexdigest()[:16] == "e5c66541f3dd8a35"


def test_no_word_repeats_and_it_does_not_compress():
    assert len(np.unique(WHOLE)) == len(WHOLE)
    assert len(lzma.compress(WHOLE[:300_000].tobytes(), preset=1)) >= 8 * 300_000


@given(st.lists(st.tuples(st.integers(0, 300_000), st.integers(0, 300_000)), max_size=4))
def test_any_stretch_can_be_made_on_its_own(stretches):
    noise = RandomBytes(7)
    for first, count in stretches:
        noise.fill(words := np.empty(count, WORD), first)
        assert np.array_equal(words, WHOLE[first : first + count])
