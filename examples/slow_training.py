"""A DDP script with two common faults, for docs/guides/profiling.md. Its options mend them."""

import argparse
import contextlib
import tempfile
import time

import torch
import torch.distributed as dist

MICRO_BATCHES, BATCH_SIZE, WIDTH = 4, 128, 1024

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--no-sync", action="store_true")
args = parser.parse_args()


class RemoteBatches(torch.utils.data.Dataset):
    def __len__(self):
        return args.steps * MICRO_BATCHES

    def __getitem__(self, index):
        time.sleep(0.05)  # stands for a read from an object store
        return torch.randn(BATCH_SIZE, WIDTH)


dist.init_process_group("gloo")
layers = [each for _ in range(4) for each in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(RemoteBatches(), batch_size=None, num_workers=args.workers)

for index, batch in enumerate(loader, start=1):
    step, micro_batch = divmod(index, MICRO_BATCHES)
    with model.no_sync() if args.no_sync and micro_batch else contextlib.nullcontext():
        model(batch).square().mean().backward()
    if micro_batch == 0:
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 and dist.get_rank() == 0:
            with tempfile.TemporaryFile() as file:
                torch.save(model.state_dict(), file)
del model  # it would keep Gloo's threads alive, and they may abort a process that exits
dist.destroy_process_group()
