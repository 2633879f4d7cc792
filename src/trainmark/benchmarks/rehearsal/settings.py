"""The settings of `rehearsal`."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from trainmark.core.fields import Bytes, Count, Duration, Fraction, Maybe, Seconds, Section
from trainmark.core.units import parse_seconds

WORKLOAD_PREFIX = "io."


class Projection(Section):
    hosts: Count = 128
    """The hosts of the larger job that a rehearsal projects to"""
    host_mtbf: Annotated[float, Field(ge=1, le=1e10), BeforeValidator(parse_seconds)] = 260 * 86400.0
    """The mean time between failures of each host in the larger job"""
    restart_time: Maybe[Seconds] = None
    """The time that the larger job takes to restart, instead of the rehearsed time"""
    checkpoint_time: Maybe[Duration] = None
    """The time for which a checkpoint stops the larger job, instead of the rehearsed time"""
    checkpoint_size: Maybe[Annotated[Bytes, Field(ge=1, le=2**60)]] = None
    """The size of the larger job's checkpoint, written at the rehearsed rate unless its time is set"""
    compute_share: Maybe[Fraction] = None
    """The share of a step that the larger job computes, instead of the rehearsed share"""


class Options(Section):
    workload: Maybe[Annotated[str, Field(min_length=1)]] = None
    """The preset or file whose data a rehearsal reads; io.KEY sets one of its keys"""
    checkpoint_every: Duration = 5.0
    """The training time between a rehearsal's checkpoints"""
    mtbf: Maybe[Annotated[Duration, Field(ge=0.1)]] = 20.0
    """The mean time between a rehearsal's failures, or none"""
    projection: Projection = Projection()
