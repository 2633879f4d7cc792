"""A plain training script that knows nothing of trainmark. Its options plant losses.

It prints a line of JSON for each rank, with its losses and the times that it measured itself.
"""

import argparse
import collections
import contextlib
import gc
import json
import os
import runpy
import signal
import time
from pathlib import Path

gc.set_threshold(100_000)  # or importing torch is much slower

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
for name in ("data", "save", "evaluate", "slow-rank", "other", "garbage"):
    parser.add_argument(f"--{name}", type=float, default=0.0)
for name, default in (("steps", 20), ("every", 5), ("accumulate", 1), ("width", 16), ("workers", 0)):
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--compute", type=float, default=0.05)
parser.add_argument("--fault", choices=("skip", "sleep", "stop", "pause"))
for name in ("fsdp", "no-sync", "two-optimizers", "barrier", "fork"):
    parser.add_argument(f"--{name}", action="store_true")
args = parser.parse_args()
measured = collections.Counter()


@contextlib.contextmanager
def timed(name):
    start = time.perf_counter()
    yield
    measured[name] += time.perf_counter() - start


class Samples(torch.utils.data.Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.seconds:
            with timed("data"):
                time.sleep(self.seconds)
        return torch.randn(args.width)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(args.width, args.width), torch.nn.Linear(args.width, 1)
        self.norm = torch.nn.BatchNorm1d(args.width)  # DDP broadcasts its buffers in each forward pass

    def forward(self, batch):
        time.sleep(args.compute if self.training else args.evaluate / 4)
        if args.slow_rank and rank == size - 1:
            with timed("slow_rank"):
                time.sleep(args.slow_rank)
        return self.second(torch.dropout(self.norm(self.first(batch)), 0.1, self.training))


class SlowToSave:
    def __reduce__(self):
        time.sleep(args.save)
        return int, ()


def evaluate(module):
    module.eval()
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(Samples(8, 0), batch_size=2):
            module(batch)
    module.train()


def misbehave():
    if args.fault == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(5 if args.fault == "pause" else 10**6)


meeting, child = None, 0
if args.fork:  # two ranks for the price of one import of torch
    import torch._dynamo

    meeting = Path(f"store-{os.getpid()}").absolute().as_uri()
    child = os.fork()
    os.environ.update(RANK="0" if child else "1", WORLD_SIZE="2")
if "RANK" not in os.environ:
    for names in (
        ("PMI_RANK", "PMI_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ):
        if names[0] in os.environ:
            os.environ.update(RANK=os.environ[names[0]], WORLD_SIZE=os.environ[names[1]])
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
torch.set_num_threads(1)
model = module = Model()
if size > 1:
    dist.init_process_group("gloo", meeting, rank=rank, world_size=size)
    if args.fsdp:
        from torch.distributed.fsdp import fully_shard

        fully_shard(module.first)
        fully_shard(module)
    else:
        model = torch.nn.parallel.DistributedDataParallel(module)
torch.manual_seed(rank)
weights = list(model.parameters())
optimizers = [
    torch.optim.SGD(each, 0.01) for each in ([weights[:1], weights[1:]] if args.two_optimizers else [weights])
]
samples = Samples(2 * args.steps * args.accumulate, args.data / 2)
garbage = [[] for _ in range(int(args.garbage))]
losses, step, training = [], 0, time.time()
for index, batch in enumerate(
    torch.utils.data.DataLoader(samples, batch_size=2, num_workers=args.workers), 1
):
    is_last = index % args.accumulate == 0
    with model.no_sync() if args.no_sync and not is_last else contextlib.nullcontext():
        loss = model(batch).square().mean()
        loss.backward()
    if not is_last:
        continue
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    step += 1
    losses.append(loss.item().hex())
    if step == 1:
        first_step = time.time()
    is_faulty = step == 3 and rank == size - 1
    if is_faulty and args.fault in ("sleep", "stop", "pause"):
        misbehave()
    if args.barrier and not (is_faulty and args.fault == "skip"):
        dist.barrier()
    if args.other:
        time.sleep(args.other)  # stands for logging
    if step % args.every == 0:
        if args.save and rank == 0:
            with timed("checkpoint"):
                torch.save({"model": module.state_dict(), "slow": SlowToSave()}, "checkpoint.pt")
        if args.evaluate:
            with timed("evaluation"):
                evaluate(module)
        if args.garbage:
            with timed("gc"):
                gc.collect()
if size > 1:
    dist.barrier()
times = {"after_first_step": time.time() - first_step, "began": training}
os.write(1, (json.dumps({"rank": rank, "losses": losses, **times, **measured}) + "\n").encode())
if size > 1:
    # Gloo may otherwise abort the exit. This is run by path, since one test has no trainmark to import.
    runpy.run_path(Path(__file__).parents[2] / "src/trainmark/training/gloo_threads.py")["wait_until_idle"]()
    dist.destroy_process_group()
if child:
    os.waitpid(child, 0)
gc.freeze()  # spares the exit a second
