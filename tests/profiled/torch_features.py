"""Features of torch that hooks could disturb. The output must be the same with and without them."""

import copy
import gc
import io
import pickle
import warnings

gc.set_threshold(100_000)  # or importing torch is much slower

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

graphs = []


def backend(graph, _inputs):
    graphs.append(len(graph.graph.nodes))
    return graph.forward


class Broken(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, batch):
        batch = self.layer(batch)
        torch._dynamo.graph_break()
        return batch.relu()


class Work(dist.Work):
    """C++ must not take our hook on the base class for an override."""


def train(model, forward, step=None):
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    step = step(optimizer) if step else optimizer.step
    for _ in range(3):
        loss = forward(torch.randn(2, 4)).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        step()
        scheduler.step()
        optimizer.zero_grad()
    print(loss.item().hex(), graphs)


torch.manual_seed(0)
layers = torch.nn.Sequential(Broken(), torch.nn.Linear(4, 4), torch.nn.Dropout())
train(layers, torch.compile(layers, backend=backend))
whole = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
train(whole, torch.compile(lambda batch: whole(batch) * 2, backend=backend, fullgraph=True))
train(whole, whole, lambda optimizer: torch.compile(lambda: optimizer.step(), backend=backend))
train(whole, lambda batch: checkpoint(whole, batch.requires_grad_(), use_reentrant=True))
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    print(torch.jit.script(whole)(torch.ones(4)), torch.jit.trace(whole, torch.ones(4))(torch.ones(4)))
print(torch.fx.symbolic_trace(whole).code, torch.export.export(whole, (torch.ones(4),)).graph)
torch.save(copy.deepcopy(whole), saved := io.BytesIO())
print(b"trainmark" in saved.getvalue(), pickle.dumps(torch.save), Work.wait.__doc__[:20])
with torch.profiler.profile() as profiler:
    train(whole, whole)
print(sorted({each.name for each in profiler.events()}))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    torch.nn.utils.clip_grad_norm_((each for each in ()), 1.0)
print([(each.filename, each.lineno) for each in caught])
gc.callbacks.clear()
gc.freeze()
whole(torch.ones(5))  # its traceback is part of the output
