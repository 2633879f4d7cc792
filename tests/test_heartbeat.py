"""A rank's heartbeats look at its frames, and must not change what the rank measures."""

import gc
import time
import weakref

import pytest
import torch
from users import launch


@pytest.mark.ranks
def test_heartbeats_keep_no_tensor_alive():
    def work():
        def wait_with_a_tensor():
            tensor = torch.ones(1)
            time.sleep(0.6)
            return weakref.ref(tensor)

        gc.disable()
        left = wait_with_a_tensor()
        deadline = time.monotonic() + 10  # a heartbeat may be looking at the frame right now
        while left() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
        return left() is None

    assert launch(work, ranks=1) == [True]
