"""The whole job at once: real data, gradients and checkpoints, and ranks that are lost at random times."""

import contextlib
import random
import secrets
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.common import faults
from trainmark.benchmarks.common.training import slow_side_by_side
from trainmark.benchmarks.rehearsal import projection, staging
from trainmark.benchmarks.rehearsal.attempt import Attempt, RehearsalConfig, live
from trainmark.benchmarks.rehearsal.breakdown import TimeBreakdown
from trainmark.benchmarks.storage.dataset import Dataset
from trainmark.cluster import folders
from trainmark.core.units import plural
from trainmark.data.catalog import LOADERS

_MAX_UNSAVED = 0.25


def run(context: Context) -> Iterator[Observation]:
    rehearsed = context.workload
    assert rehearsed
    cluster, ranks = context.executor.cluster, context.settings.ranks[-1]
    with contextlib.ExitStack() as stack:

        def new_folders(parent: Path | None, prefix: str) -> tuple[Path, ...]:
            made = folders.make(cluster, ranks, parent, prefix)
            stack.callback(folders.remove, cluster, ranks, made)
            return made

        request = rehearsed.reading
        if rehearsed.is_own:
            request = staging.with_data_in(request, new_folders(context.folder, "data-")[0])
        workload = request.workload
        dataset = staging.checked_dataset(request, cluster, context.warn)
        stack.callback(dataset.unlock)
        modules = [*dataset.modules, LOADERS.module(workload.loader_key), __name__]
        preload = [name for name in modules if name.startswith("trainmark.")]
        context = replace(
            context, executor=replace(context.executor, preload=[*context.executor.preload, *preload])
        )
        list(dataset.generate(replace(context.executor, cuda=False)))
        if parent := rehearsed.checkpoint_folder:
            parent.mkdir(parents=True, exist_ok=True)
        spec = replace(context.spec, settings=rehearsed.training(context.settings))
        script = RehearsalConfig(
            spec,
            dataset.feeds(secrets.randbits(48))[0],
            dataset.is_evicted(),
            new_folders(None, "trainmark-"),
            new_folders(parent or context.folder, "checkpoint-"),
            rehearsed.layout,
        )
        account = TimeBreakdown(ranks)
        try:
            _rehearse(context, script, account)
        except (Exception, KeyboardInterrupt):
            yield from account.figures() if account.steps else ()
            raise
        _tidy(context, script, account, dataset)
    yield from account.figures()
    yield projection.biggest_loss(account)
    if context.settings.balance == "none":
        yield from slow_side_by_side(context, account.computes_s, [])
    yield from projection.projections(context, account)


def _rehearse(context: Context, script: RehearsalConfig, account: TimeBreakdown) -> None:
    settings, ranks = context.settings, context.settings.ranks[-1]
    generator, life = random.Random(settings.seed), Attempt()
    while True:
        if settings.mtbf:
            after_s = generator.expovariate(1 / settings.mtbf)
            life = replace(life, victim=generator.randrange(ranks), strike_after_s=after_s)
        struck = faults.run_until_struck(
            context, live, script, life, ranks=ranks, restarts=len(account.restarts_s), on_report=account.take
        )
        if struck is None or account.has_ended:
            return
        if ready := account.ready:  # else the clock has not started, and nothing is lost
            account.lose(struck.signalled_at)
            life = Attempt(
                len(account.checkpoints_s), ready.ends_at, ready.usual_compute_s, ready.batch_sizes
            )


def _tidy(context: Context, script: RehearsalConfig, account: TimeBreakdown, dataset: Dataset) -> None:
    assert context.workload
    workload, steps = script.feed.workload, script.feed.phase.steps
    if context.workload.is_own:
        context.warn("With no workload, the data is a few small files, which say nothing about the storage.")
    elif account.steps > steps and script.evicts and workload.reader.cache != "drop":
        context.warn(
            f"An epoch has {plural(steps, 'step')}, so later ones may have come from the page cache. "
            "Use more data, or io.reader.cache=drop."
        )
    if account.restarts_s and account.unsaved_steps > _MAX_UNSAVED * account.steps:
        context.warn(
            f"{account.unsaved_steps:,} of the {account.steps:,} kept steps came after the last checkpoint, "
            "and count only because the run ended first. Raise duration, or lower checkpoint_every."
        )
    if context.executor.cluster.launcher and account.restarts_s:
        context.warn("trainmark restarted the ranks itself. A launcher or a scheduler takes longer.")
    if not workload.dataset.keep_files:
        dataset.remove()
