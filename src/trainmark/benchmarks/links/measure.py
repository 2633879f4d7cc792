"""Timing every link, and naming the slow ones."""

from collections.abc import Iterator

from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.common import link_analysis, link_survey
from trainmark.benchmarks.links import metrics


def run(context: Context) -> Iterator[Observation]:
    ends, is_default = link_survey.ends_of(context), "link_size" not in context.plan.given
    messages = link_survey.messages_of(context, context.options.link_size, grows_on_gpus=is_default)
    found = link_survey.survey(context, ends, range(link_analysis.round_count(len(ends))), messages)
    yield from metrics.of_links(found.links, ends, found.findings)
    yield from found.findings
    if found.check:
        yield found.check
        if len(ends) == 2:
            context.warn("One link has no peers, so only its two directions were compared with each other.")
    elif context.settings.device != "cuda":
        context.warn(
            "Between the CPUs of one host, links times memory and the scheduler; none is called slow."
        )
