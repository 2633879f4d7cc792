"""Training on a stand-in GPU whose kernels, like real ones, run after the host has queued them.

The forward pass queues 100 ms, and the optimizer 20 ms. The host waits for them only when it reads the loss.
"""

import gc
import sys
import time

gc.set_threshold(100_000)  # or importing torch is much slower

import torch

busy_until = 0.0


class Event:
    def __init__(self, enable_timing=False):
        self.at = None

    def record(self, stream=None):
        self.at = max(time.perf_counter(), busy_until)

    def query(self):
        return time.perf_counter() >= self.at

    def elapsed_time(self, end):
        assert self.query() and end.query()
        return 1e3 * (end.at - self.at)


def queue_kernel(seconds):
    global busy_until
    busy_until = max(time.perf_counter(), busy_until) + seconds


def refuse(*_):
    raise SystemExit("the job was synchronized")


class Model(torch.nn.Linear):
    def forward(self, batch):
        queue_kernel(0.1)
        return super().forward(batch)


class Optimizer(torch.optim.Optimizer):
    def step(self):
        queue_kernel(0.02)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.ones(4)


torch.cuda.Event, torch.cuda.synchronize, torch._C._cuda_synchronize = Event, refuse, refuse
model = Model(4, 1).cuda()
optimizer = Optimizer(model.parameters(), {})
for batch in torch.utils.data.DataLoader(Samples()):
    torch.autograd.backward(model(batch.cuda()).sum())  # the stand-in is off within a tensor's method
    optimizer.step()
    if sys.argv[1] == "reads_loss":
        time.sleep(max(0.0, busy_until - time.perf_counter()))
time.sleep(max(0.0, busy_until - time.perf_counter()))
gc.freeze()
