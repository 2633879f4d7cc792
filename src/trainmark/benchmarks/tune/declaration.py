"""The declaration and the setting of `tune`."""

from trainmark.benchmarks.base import FIND_SLOW_ENDS, Benchmark, Command, Context, Lazy, Needs, metrics_in
from trainmark.benchmarks.tune import layouts, metrics, view
from trainmark.core.fields import Duration, Section
from trainmark.core.result import Result

_SEARCHED = ("bucket_size", "compression", "accumulate")


class Options(Section):
    budget: Duration = 120.0
    """Time that tune may take"""


def _note_held_settings(context: Context) -> None:
    searched = layouts.KEYS if context.settings.is_llm else _SEARCHED
    context.stored.held += [key for key in searched if key in context.plan.given]


def _repeat(result: Result, command: Command) -> None:
    if len(result.benchmarks) == 1:
        command.words = ["tune"]


benchmark = Benchmark(
    summary="The fastest layout, bucket size, compression and accumulation",
    example="tune -n 8 model=transformer budget=5min",
    usual=(
        *("model", "budget", "strategy", "batch_size", "accumulate", "bucket_size", "compression"),
        *("parallel.tp", "parallel.pp", "precision", "accelerator", "targets.communication_overhead"),
    ),
    run=Lazy(f"{__package__}.measure"),
    options=Options,
    top_level_keys=True,
    reads=(*_SEARCHED, "steps", "balance", "targets.communication_overhead"),
    needs=Needs(ranks=2, why_ranks="1 rank sends no gradients, so there is nothing to tune"),
    prepare=_note_held_settings,
    diagnose=FIND_SLOW_ENDS,
    metrics=metrics_in(metrics),
    view=view.view,
    repeat=_repeat,
)
