"""Training with trainmark's ranks, and the same training in one process with plain torch."""

import torch
import torch.distributed as dist

from trainmark.benchmarks.preflight import survey
from trainmark.benchmarks.sweep import build_trainer
from trainmark.cluster.running import Cluster
from trainmark.core.settings import Settings
from trainmark.training.builtin import LEARNING_RATE, MOMENTUM
from trainmark.training.torchapi import gathered
from trainmark.training.workload import build_workload

STEPS = 3


def _flat(module):
    return torch.cat([gathered(weight).detach().flatten().cpu() for weight in module.parameters()])


def _both_ways(rank, recipe):
    torch.backends.cudnn.allow_tf32 = False
    trainer = build_trainer(rank, recipe, dist.group.WORLD)
    for _ in range(STEPS):
        trainer.step()
    workloads = [
        build_workload(recipe, rank.device, index, rank.world_size) for index in range(rank.world_size)
    ]
    module = workloads[0].module
    start = _flat(module)
    optimizer = torch.optim.SGD(module.parameters(), lr=LEARNING_RATE, momentum=MOMENTUM)
    for _ in range(STEPS):
        optimizer.zero_grad()
        for workload in workloads:
            (module(*workload.inputs) / len(workloads)).backward()
        optimizer.step()
    expected, found = _flat(module) - start, _flat(trainer.workload.module) - start
    return float((found - expected).norm() / expected.norm())


def update_error(ranks, **settings):
    """How far the ranks' change of the weights is from the single process's, as a fraction of that change."""
    settings = Settings(ranks=ranks, scenarios="1:0", batch_size=4, **settings)
    cluster = Cluster(settings.device == "cuda", 120, ["torch.distributed.fsdp"])
    return max(cluster.run(_both_ways, survey(cluster, settings, ()).recipe, ranks=ranks))
