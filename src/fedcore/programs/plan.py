"""From a job to its pieces. Whatever cannot work is refused here, before anything starts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fedcore import extras
from fedcore.aggregation import (
    MODULATIONS,
    SERVER_STEPS,
    STALENESS,
    Aggregator,
    Modulation,
    ServerStep,
    build_aggregator,
)
from fedcore.aggregation.mean import FedAvg
from fedcore.compression import Codec, Split
from fedcore.compression.transfer import pieces_of
from fedcore.job import Job
from fedcore.pieces import Blame, Stateful
from fedcore.preparation import Preparation
from fedcore.privacy import Central, promise_of
from fedcore.privacy.central import Lottery, NoisyMean
from fedcore.privacy.combinations import Combination
from fedcore.privacy.public import known_preparation
from fedcore.programs.compatibility import (
    check_exchange,
    check_public,
    check_sites_side,
    check_tailoring,
    check_transfer,
)
from fedcore.programs.pace import Pace, make_pace
from fedcore.selection import SELECTORS, Pacer, Selector, Site
from fedcore.training import LOCAL_RULES, LocalRule

Command = Literal["serve", "bench", "simulate"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    job: Job
    fingerprint: str | None  # of the set that is divided among the sites, if there is one
    names: Sequence[str]  # of the sites in an experiment, in order of share
    preparation: Preparation | None  # if it is known without asking the sites
    is_experiment: bool  # then test scores are exact, whatever the job's privacy
    by_size: bool  # False where a secure sum is a plain mean
    pace: Pace
    aggregator: Aggregator
    selector: Selector
    local: LocalRule
    server_step: ServerStep
    staleness: Callable[[int], float]
    modulation: Modulation
    codec: Codec
    split: Split

    @property
    def stateful(self) -> dict[str, Stateful]:
        return self.aggregator.parts | {
            s: getattr(self, s) for s in ("selector", "server_step", "modulation", "codec")
        }

    @property
    def noisy(self) -> NoisyMean | None:
        return self.aggregator if isinstance(self.aggregator, NoisyMean) else None

    @property
    def hides_cohorts(self) -> bool:
        return isinstance(self.selector, Lottery)

    def discount(self, staleness: int) -> float:
        with self.blame("staleness"):
            if not 0 <= (discount := float(self.staleness(staleness))) <= 1:
                raise ValueError(f"a discount lies from 0 to 1, and this is {discount}")
        return discount

    def rows_of(self, site: Site, examples: int) -> int:
        """Those that its update counts for."""
        rows = self.selector.weight(site, examples)
        return rows if self.by_size else 1

    def blame(self, option: str) -> Blame:
        return Blame(option, getattr(self.job, option))


def make_plan(
    job: Job, fingerprint: str | None = None, names: Sequence[str] = (), command: Command = "serve"
) -> Plan:
    check_sites_side(job, local := LOCAL_RULES.build(job.local))
    if job.tensorboard:
        extras.require("tensorboard")
    selector, (codec, split) = SELECTORS.build(job.selector), pieces_of(job)
    selector.check(job)
    rule, server_step = build_aggregator(job.aggregator), SERVER_STEPS.build(job.server_step)
    Combination(job, rule, selector, server_step, codec, split).check()
    if reads_public := local.reads_public or selector.reads_public:
        check_public(job)
    if local.replaces("exchange"):
        check_exchange(job, local, selector, server_step, codec)
    if (aggregator := selector.around(rule)).tailors:
        check_tailoring(job, local, selector, codec)
    aggregator = codec.around(split.around(local.around(aggregator)))
    pace = make_pace(job, aggregator, isinstance(selector, Pacer))
    if isinstance(promise := promise_of(job), Central):
        scheme, seed = promise.scheme(job), job.seed if command == "simulate" else None
        aggregator = NoisyMean(
            promise, scheme, int(pace.buffer if pace.buffer < math.inf else job.per_round), seed
        )
        if scheme.sampling:
            selector, pace = Lottery(scheme, seed), replace(pace, minimum=0)
            selector.check(job)
    plan = Plan(
        job=job,
        fingerprint=fingerprint,
        names=names,
        local=local,
        preparation=known_preparation(
            job.model_copy(update={"public": None}) if reads_public and not job.dp else job
        ),
        is_experiment=command != "serve",
        by_size=not job.secure_aggregation
        or (isinstance(rule, FedAvg) and rule.by_size and not isinstance(promise, Central)),
        pace=pace,
        aggregator=aggregator,
        selector=selector,
        server_step=server_step,
        staleness=STALENESS.build(job.staleness),
        modulation=MODULATIONS.build(job.modulation),
        codec=codec,
        split=split,
    )
    check_transfer(job, aggregator, selector, server_step, codec, split)
    return plan
