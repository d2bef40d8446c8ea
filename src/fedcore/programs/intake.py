"""Judging each reply, and folding the good ones into the aggregator."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from fedcore.aggregation import Update
from fedcore.aggregation.sums import length
from fedcore.compression.transfer import Sent
from fedcore.errors import BadUpdate, Diverged, FedcoreError
from fedcore.layout import PACKED, Tensors
from fedcore.messages import Task
from fedcore.pieces import names_a_file
from fedcore.programs.dispatcher import Answer, Assignment
from fedcore.programs.roster import most_held_out
from fedcore.programs.run import Run
from fedcore.selection import Site
from fedcore.training.recipe import batch_size, decay_between, learning_rate

LIGHT_WEIGHTS = 1_000_000  # folding an update this small costs less than handing it to a thread
HOPELESS_AFTER = 5


class Hopeless(FedcoreError):
    """Nothing that the sites send can be used, so going on would only waste their work."""


class Accepted(NamedTuple):
    site: Site
    task: int
    staleness: int
    discount: float
    span: dict[str, float]


class Intake:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._strikes: Counter[str] = Counter()  # rejections in a row
        self.void_windows = 0  # in a row, that left the model unchanged
        self._slowed_to = 1.0
        self._never_negative = run.score_name != "r2"
        self._light = sum(map(len, run.model.weights)) < LIGHT_WEIGHTS and not any(
            names_a_file(spec or "") for spec in (run.job.aggregator, run.job.codec)
        )

    async def take(self, answer: Answer, assignment: Assignment) -> Accepted | Assignment | None:
        """None means that it was rejected, and the assignment that its update waits at the site."""
        run, site, span = self._run, answer.site, self._run.span_of(assignment)
        # No work of a round is accepted before the round before it is durable: a crash repeats one round.
        await run.saved()
        is_offer = answer.reply.withheld and assignment.task.threshold == math.inf
        try:
            metrics = self._checked_metrics(answer, assignment.task)
            staleness, discount = (0, 0.0) if is_offer else await self._fold(answer, assignment, metrics)
        except BadUpdate as error:
            if isinstance(error, Diverged):
                self._note_divergence(site, assignment.rate)
                run.plan.aggregator.rejected(site.id)
            self._reject(site, str(error), span)
            return None
        del self._strikes[site.id]
        site.examples, site.metrics = answer.reply.examples, metrics
        if (sums := answer.reply.validation) and sums.rows and math.isfinite(sums.correct):
            site.score = sums.correct / sums.rows
        return assignment if is_offer else Accepted(site, assignment.task.id, staleness, discount, span)

    def close(self) -> None:
        """The window's updates are all in. Raises Diverged if the modulation wants them dropped."""
        try:
            with self._run.plan.blame("modulation"):
                self._run.plan.modulation.close(self._run.cohort)
        except Diverged:
            self._slowed()
            raise

    def _note_divergence(self, site: Site, rate: float) -> None:
        modulation = self._run.plan.modulation
        before = modulation.rate
        with self._run.plan.blame("modulation"):
            modulation.diverged(site.id, rate, self._run.cohort)
        if modulation.rate < before:
            self._slowed()

    def _slowed(self) -> None:
        """At a lower rate, every site deserves a fresh start."""
        if (rate := self._run.plan.modulation.rate) != self._slowed_to:
            self._run.log("slowed", rate=rate)
            self._slowed_to, self.void_windows = rate, 0
            self._strikes.clear()

    def culprits(self) -> list[str]:
        return list(self._strikes)

    def rest_seconds(self, site: Site) -> float:
        """How long to leave a rejected site alone. One that fails at once would otherwise spin."""
        return 0.05 * 2.0 ** min(self._strikes[site.id], 10)

    def _checked_metrics(self, answer: Answer, task: Task) -> dict[str, float]:
        reply = answer.reply
        if answer.fault:
            raise BadUpdate(answer.fault)
        if reply.withheld and (task.threshold is None or reply.task != task.id):
            raise BadUpdate("it withheld its update unasked")
        self._run.roster.check_examples(reply.examples)
        rows, correct = reply.validation or (0, 0)
        if correct > rows or rows > most_held_out(reply.examples) or (correct < 0 and self._never_negative):
            raise BadUpdate("its validation counts are impossible")
        return {name: value for name, value in reply.metrics.items() if math.isfinite(value)}

    async def _fold(
        self, answer: Answer, assignment: Assignment, metrics: dict[str, float]
    ) -> tuple[int, float]:
        site, reply, model, plan = answer.site, answer.reply, self._run.model, self._run.plan
        task, staleness = assignment.task, model.version - assignment.task.version
        with plan.blame("staleness"):
            discount = float(plan.staleness(staleness))
            if not 0 <= discount <= 1:
                raise ValueError(f"a discount lies from 0 to 1, and this is {discount}")

        def fold() -> None:
            start, sent, buffers = self._received(answer, assignment)
            delta, statistics, counters = model.checked(sent.delta, buffers)
            if plan.selector.reads_lengths and not reply.withheld:
                metrics["length"] = length(delta)
            update = Update(
                site=site.id,
                delta=delta,
                statistics=statistics,
                counters=counters,
                examples=plan.selector.weight(site, reply.examples),
                discount=discount,
                rate=assignment.rate,
                start=start,
                lr=learning_rate(plan.job, task.round, task.rate) * (reply.work or 1),
                metrics=metrics,
                staleness=staleness,
                decay=decay_between(plan.job, task.round, self._run.progress.rounds + 1),
                steps=plan.job.epochs * math.ceil(reply.examples / batch_size(plan.job, reply.examples)),
                entries=sent.entries,
                counts=sent.counts,
            )
            with plan.blame("modulation"):
                plan.modulation.add(update)
            with plan.blame("aggregator"):
                plan.aggregator.add(update)

        await self._run.port.compute(fold, light=self._light)
        return staleness, discount

    def _received(self, answer: Answer, assignment: Assignment) -> tuple[Tensor, Sent, Tensors]:
        """The weights that its change is measured from, that change, and its buffers."""
        run, task, present = self._run, assignment.task, self._run.model.weights.trainable
        layout, plan = run.model.layout, run.plan
        if (
            answer.reply.withheld
        ):  # with feedback the site will send it later, so an estimate would count twice
            delta = torch.zeros_like(present) if plan.codec.feedback else plan.selector.stand_in(present)
            return present, Sent(delta), run.model.segments
        start = layout.widen_role(assignment.weights, "trainable")
        if not run.transfer.packs(task):
            start = present if plan.server_step.from_present else start
            return start, Sent(layout.widen_role(answer.tensors, "trainable").sub_(start)), answer.tensors
        sent = run.transfer.unpack(task, answer.tensors[PACKED])
        if sent.counts is not None and sent.counts.sum() > answer.reply.examples:
            raise BadUpdate("its class counts are impossible")
        if plan.server_step.from_present:
            sent.delta.add_((start - present) * (1 if sent.entries is None else sent.entries))
        return present if plan.server_step.from_present else start, sent, answer.tensors

    def _reject(self, site: Site, reason: str, span: dict[str, float]) -> None:
        self._run.reject(site, reason, **span)
        self._strikes[site.id] += 1
        if self._strikes[site.id] >= HOPELESS_AFTER and all(
            self._strikes[member] >= HOPELESS_AFTER
            for member in self._run.roster.members - self._run.roster.quarantined
        ):
            raise Hopeless(
                f"Every site's last {HOPELESS_AFTER} updates were rejected (site {site.id}: {reason})."
            )
