"""A user's training program, for the tests of Trainer."""

from typing import NamedTuple

import torch
from torch import nn

import trainmark


class Trained(NamedTuple):
    losses: list[float]
    trained: int
    """Steps that this process really computed."""


def launch(*args, **options):
    return trainmark.launch(*args, device="cpu", **options)


def make(*middle):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), *middle, nn.Linear(16, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def batches(steps, samples=25):
    generator = torch.Generator().manual_seed(1)
    inputs = [torch.randn(samples, 8, generator=generator) for _ in range(steps)]
    return [(each, each.sum(1, keepdim=True).sin()) for each in inputs]


def error(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def train(steps, during_step=None, before_step=None, *, resumes=False, by_sample=False, **options):
    """With a schedule, and unless `by_sample` with buffers and dropout: all that a restart must get right."""
    model, optimizer = make(*() if by_sample else (nn.BatchNorm1d(16), nn.Dropout(0.2)))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    trainer = trainmark.Trainer(model, optimizer, loss=error, keep=[schedule], **options)
    losses, trained = [], []

    def note(*_):
        trained.append(step)
        if during_step:
            during_step(trainer.rank, step)

    model.register_forward_hook(note)
    for step in range(trainer.resume() if resumes else 0, steps):
        if before_step:
            before_step(trainer, step)
        losses.append(trainer.step(trainer.share(batches(steps)[step])))
        schedule.step()
    return Trained(losses, len(trained))
