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
from fedcore.data import PARTITIONS
from fedcore.data.dataset import dataset_of
from fedcore.defaults import sites_bring_their_own
from fedcore.errors import Refused
from fedcore.job import EXTERNAL, SWITCHES, Job
from fedcore.models import MODELS
from fedcore.pieces import Blame, Stateful
from fedcore.preparation import Preparation
from fedcore.privacy import Central, promise_of
from fedcore.privacy.central import Lottery, NoisyMean
from fedcore.privacy.combinations import Combination
from fedcore.privacy.public import known_preparation
from fedcore.programs.pace import Pace, make_pace
from fedcore.selection import SELECTORS, Pacer, Selector, Site
from fedcore.text import flag
from fedcore.training import LOCAL_RULES

Command = Literal["serve", "bench", "simulate"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    job: Job
    fingerprint: str | None  # of the set that is divided among the sites, if there is one
    names: Sequence[str]  # of the sites in an experiment, in order of share
    shares_learning: bool  # otherwise the server's model stays as it began
    preparation: Preparation | None  # if it is known without asking the sites
    is_experiment: bool  # then test scores are exact, whatever the job's privacy
    by_size: bool  # False where a secure sum is a plain mean
    pace: Pace
    aggregator: Aggregator
    selector: Selector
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

    def resolved_settings(self) -> dict[str, object]:
        buffer = None if math.isinf(self.pace.buffer) else self.pace.buffer
        unset = dict.fromkeys(Job.model_fields) | dict.fromkeys(SWITCHES, False)
        return unset | self.job.model_dump(mode="json") | {"buffer": buffer}


def make_plan(
    job: Job, fingerprint: str | None = None, names: Sequence[str] = (), command: Command = "serve"
) -> Plan:
    _check_sites_side(job)
    if job.tensorboard:
        extras.require("tensorboard")
    selector, (codec, split) = SELECTORS.build(job.selector), pieces_of(job)
    selector.check(job)
    rule, server_step = build_aggregator(job.aggregator), SERVER_STEPS.build(job.server_step)
    Combination(job, rule, selector, server_step, codec, split).check()
    aggregator = codec.around(split.around(selector.around(rule)))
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
        shares_learning=LOCAL_RULES.build(job.local).shares,
        preparation=known_preparation(job),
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
    _check_transfer(plan)
    return plan


def _check_transfer(plan: Plan) -> None:
    job, codec = plan.job, plan.codec
    if codec.is_sparse and plan.aggregator.by_coordinate:
        raise Refused(
            f"--aggregator {job.aggregator} takes the middle of each weight's values, and under --codec "
            f"{job.codec} that is nearly always zero. Use a codec that sends every weight.",
            {"codec": "int8"},
        )
    if job.split and codec.both:
        raise Refused(
            f"--codec {job.codec} encodes steps of the whole model, so not with --split.", {"codec": "int8"}
        )
    if codec.is_summed and (job.split or plan.server_step.from_present or plan.selector.reads_lengths):
        culprit = "selector" if plan.selector.reads_lengths else "split" if job.split else "server_step"
        raise Refused(
            f"{flag(culprit)} {getattr(job, culprit)} needs single updates, and --codec {job.codec} gives "
            "the server only their sum.",
            {"codec": "top-k"},
        )
    if plan.split.by_class and job.model == EXTERNAL:
        raise Refused(f"--split {job.split} needs the sites' labels, which stay inside their own loops.")
    if plan.aggregator.is_judged and job.model == EXTERNAL:
        raise Refused(
            f"--aggregator {job.aggregator} needs the sites' rows, which stay inside their own loops."
        )


def _check_sites_side(job: Job) -> None:
    if job.model == EXTERNAL:
        if job.local != "plain":
            raise Refused(
                f"Sites that bring their own loop would ignore the local rule {job.local}. "
                "Add it to that loop instead.",
                {"local": "plain"},
            )
        if job.explain:
            raise Refused(
                "--explain needs the sites' rows, which stay inside their own loops with --model external.",
                {"explain": False},
            )
        return
    MODELS.build(job.model)
    PARTITIONS.build(job.partition or "iid")
    if sites_bring_their_own(job.data) and not (job.target or dataset_of(job.data).targets):
        raise Refused("Say which column of the sites' tables to predict, with --target.")
    if job.event and job.task:
        raise Refused("--event makes the task survival, so leave out --task.")
