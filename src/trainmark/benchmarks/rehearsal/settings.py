"""The settings of `rehearsal`."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from trainmark.core.fields import Count, Duration, Maybe, Section
from trainmark.core.units import parse_seconds

WORKLOAD_PREFIX = "io."


class Projection(Section):
    hosts: Count = 128
    """The hosts of the larger job that a rehearsal projects to"""
    host_mtbf: Annotated[float, Field(ge=1, le=1e10), BeforeValidator(parse_seconds)] = 260 * 86400.0
    """The mean time between failures of each host in the larger job"""


class Options(Section):
    workload: Maybe[Annotated[str, Field(min_length=1)]] = None
    """The preset or file whose data a rehearsal reads; io.KEY sets one of its keys"""
    checkpoint_every: Duration = 5.0
    """The training time between a rehearsal's checkpoints"""
    mtbf: Maybe[Annotated[Duration, Field(ge=0.1)]] = 20.0
    """The mean time between a rehearsal's failures, or none"""
    projection: Projection = Projection()
