"""`trainmark profile` with real CUDA events and kernels."""

import sys

import pytest
from profiles import kinds, profiled

JOB = """
import time, torch

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 12
    def __getitem__(self, index):
        time.sleep(0.1)
        return torch.ones(2048, 2048)

model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16))).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for batch in torch.utils.data.DataLoader(Samples(), batch_size=None):
    loss = model(batch.cuda()).square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item().hex())
"""


@pytest.mark.cuda
def test_a_slow_loader_is_found_and_the_kernels_are_seen(cli, start):
    plain = start("-c", JOB).finish()
    done = profiled(cli, sys.executable, "-c", JOB, options=["--profiler-steps", 3])
    result = done.result
    assert done.out == plain.out and (result.system.device, result.unknown) == ("cuda", [])
    assert kinds(result)[0] == "loss_to_data"
    step_s = result.metric("step_time").value
    assert result.metric("time_share", part="data").value * step_s == pytest.approx(0.1, rel=0.2)
    kernels_s = result.metric("gpu_time", part="compute").value / 3
    working = sum(result.metric("time_share", part=part).value for part in ("compute", "optimizer"))
    assert working * step_s >= 0.8 * kernels_s > 0
