"""One DDP step. Under torchrun this is one rank; on its own, it launches the given number of ranks."""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def step():
    model = DistributedDataParallel(torch.nn.Linear(1024, 1024))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(64, 1024)).square().mean().backward()
    optimizer.step()
    sys.stdout.write("stepped\n")


if "RANK" in os.environ:
    dist.init_process_group("gloo")
    step()
    dist.barrier()
    dist.destroy_process_group()
else:
    import trainmark

    trainmark.launch(step, ranks=int(sys.argv[1]), device="cpu")
