"""When tasks go out and when updates are aggregated. The three modes differ only in this data."""

import math
from dataclasses import dataclass

from fedcore.aggregation import Aggregator
from fedcore.defaults import usual_buffer
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.text import flag, plural


@dataclass(frozen=True, kw_only=True)
class Pace:
    barrier: bool  # a round hands out its tasks together, and later answers are of no use
    concurrency: float  # tasks out at once; infinite means every site, late joiners included
    buffer: float  # this many updates are aggregated at once
    minimum: int  # fewer updates than this are never aggregated
    deadline: float  # seconds after which a partial set is aggregated
    max_staleness: float


def make_pace(job: Job, aggregator: Aggregator, has_pacer: bool = False) -> Pace:
    """Raises Refused if the settings could never aggregate anything."""
    _check(job, aggregator)
    minimum = max(aggregator.minimum, job.fewest_updates)
    buffer: float = job.buffer or math.inf
    if job.mode == "async":
        buffer = 1
    elif job.mode == "semi-async" and not (job.buffer or job.deadline or has_pacer):
        useful = 3 if aggregator.needs_cohort else 1  # it takes three for a comparing rule to outvote one
        buffer = min(job.clients, max(minimum, useful, usual_buffer(job.per_round)))
    return Pace(
        barrier=job.mode == "sync",
        concurrency=math.inf if job.per_round == job.clients else job.per_round,
        buffer=buffer,
        minimum=minimum,
        deadline=job.deadline or math.inf,
        max_staleness=math.inf if job.max_staleness is None else job.max_staleness,
    )


def _check(job: Job, aggregator: Aggregator) -> None:
    # A buffer takes one update from each site, so the population bounds it.
    limit, most = ("clients", job.clients)
    if job.per_round > job.clients:
        raise Refused(
            f"--per-round {job.per_round} is more than --clients {job.clients}.", {"per_round": job.clients}
        )
    if job.mode == "async":
        _check_async(job, aggregator)
    if job.mode == "sync" and job.per_round < job.clients:
        limit, most = "per_round", job.per_round
    if job.buffer:
        if job.buffer > most:
            raise Refused(
                f"--buffer {job.buffer} can never fill: it takes one update from each site, "
                f"and {flag(limit)} is {most}.",
                {"buffer": most},
            )
        limit, most = "buffer", job.buffer
    if job.quorum and job.quorum > most:
        raise Refused(f"--quorum {job.quorum} can never be met with {flag(limit)} {most}.", {"quorum": most})
    if aggregator.minimum > most:
        raise Refused(
            f"--aggregator {job.aggregator} needs {plural(aggregator.minimum, 'update')} at a time, "
            f"but {flag(limit)} is {most}.",
            _room_for(job, aggregator.minimum),
        )


def _check_async(job: Job, aggregator: Aggregator) -> None:
    semi_async = {"mode": "semi-async", **_room_for(job, aggregator.minimum)}
    if aggregator.needs_cohort or aggregator.minimum > 1:
        raise Refused(
            f"--aggregator {job.aggregator} compares updates with each other, "
            "but --mode async applies each one alone.",
            semi_async,
        )
    if job.deadline or (job.buffer or 1) > 1 or (job.quorum or 1) > 1:
        raise Refused(
            "--mode async applies each update on arrival, so it has no --buffer, --deadline or --quorum.",
            semi_async,
        )


def _room_for(job: Job, updates: int) -> dict[str, object]:
    """The options to raise so that this many updates can meet."""
    sizes = {"clients": job.clients, "buffer": job.buffer or updates}
    if job.mode == "sync" and job.per_round < job.clients:
        sizes["per_round"] = job.per_round
    return {option: updates for option, size in sizes.items() if size < updates}
