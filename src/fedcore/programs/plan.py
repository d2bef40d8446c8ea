"""From a job to its pieces. Whatever cannot work is refused here, before anything starts."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fedcore.aggregation import AGGREGATORS, SERVER_STEPS, STALENESS, Aggregator, ServerStep
from fedcore.data import DATASETS, PARTITIONS, Schema
from fedcore.errors import Refused
from fedcore.job import EXTERNAL, Job
from fedcore.pieces import Blame, Stateful
from fedcore.programs.pace import Pace, make_pace
from fedcore.selection import SELECTORS, Selector
from fedcore.training import LOCAL_RULES


@dataclass(frozen=True, kw_only=True)
class Plan:
    job: Job
    schema: Schema | None  # None when the sites bring their own loop
    pace: Pace
    aggregator: Aggregator
    selector: Selector
    server_step: ServerStep
    staleness: Callable[[int], float]

    @property
    def stateful(self) -> dict[str, Stateful]:
        return {"aggregator": self.aggregator, "selector": self.selector, "server_step": self.server_step}

    def blame(self, option: str) -> Blame:
        return Blame(option, getattr(self.job, option))

    def resolved_settings(self) -> dict[str, object]:
        buffer = None if math.isinf(self.pace.buffer) else self.pace.buffer
        return self.job.model_dump() | {"buffer": buffer}


def make_plan(job: Job) -> Plan:
    aggregator = AGGREGATORS.build(job.aggregator)
    return Plan(
        job=job,
        schema=_check_sites_side(job),
        pace=make_pace(job, aggregator),
        aggregator=aggregator,
        selector=SELECTORS.build(job.selector),
        server_step=SERVER_STEPS.build(job.server_step),
        staleness=STALENESS.build(job.staleness),
    )


def _check_sites_side(job: Job) -> Schema | None:
    if job.model == EXTERNAL:
        if job.local != "plain":
            raise Refused(
                f"Sites that bring their own loop would ignore the local rule {job.local}. "
                "Add it to that loop instead.",
                {"local": "plain"},
            )
        return None
    dataset = DATASETS.build(job.data)
    PARTITIONS.build(job.partition)
    LOCAL_RULES.build(job.local)
    if job.clients > dataset.size:
        raise Refused(
            f"--data {job.data} has {dataset.size:,} rows, too few for --clients {job.clients}.",
            {"clients": dataset.size},
        )
    return dataset.schema
