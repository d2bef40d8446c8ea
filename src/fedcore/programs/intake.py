"""Judging each reply, and folding the good ones into the aggregator."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from fedcore.errors import BadUpdate, Diverged, FedcoreError
from fedcore.messages import Task
from fedcore.pieces import names_a_file
from fedcore.programs.dispatcher import Answer, Assignment
from fedcore.programs.folding import Contribution, Folding
from fedcore.programs.roster import most_held_out
from fedcore.programs.run import Run
from fedcore.selection import Site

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
    share: float | None = None  # of the step, if the aggregator cannot know it


class Intake:
    def __init__(self, run: Run, folding: Folding) -> None:
        self._run, self._folding = run, folding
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
            self._check(answer, assignment.task)
            if run.job.secure_aggregation:
                assignment.advert = run.advert_of(site.id, answer.reply.turn if is_offer else None)
                if assignment.advert.rows != answer.reply.examples:
                    raise BadUpdate("it gave two different counts of its rows")
            staleness, discount, metrics = (
                (0, 0.0, answer.reply.finite_metrics())
                if is_offer
                else await run.port.compute(partial(self._fold, answer, assignment), light=self._light)
            )
        except BadUpdate as error:
            if isinstance(error, Diverged):
                self._note_divergence(site, assignment.rate)
                run.plan.aggregator.rejected(site.id)
                if run.books:
                    run.books.add("diverged", site=site.id)
            self._reject(site, str(error), span)
            return None
        del self._strikes[site.id]
        site.examples, site.metrics = answer.reply.examples, dict(metrics)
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

    def _check(self, answer: Answer, task: Task) -> None:
        reply = answer.reply
        if answer.fault:
            raise BadUpdate(answer.fault)
        if reply.withheld and (task.threshold is None or reply.task != task.id):
            raise BadUpdate("it withheld its update unasked")
        self._run.roster.check_examples(reply.examples)
        rows, correct = reply.validation or (0, 0)
        if correct > rows or rows > most_held_out(reply.examples) or (correct < 0 and self._never_negative):
            raise BadUpdate("its validation counts are impossible")

    def _fold(self, answer: Answer, assignment: Assignment) -> tuple[int, float, Mapping[str, float]]:
        """Returns its staleness, discount and metrics. Its tensors must not outlive this."""
        run, plan, (site, _, reply, tensors, _) = self._run, self._run.plan, answer
        entry = run.books.verified(site.id, assignment.task, reply, tensors) if run.books else {}
        weight = plan.rows_of(site, reply.examples)
        given = Contribution(
            site.id, assignment.task, reply, tensors, assignment.weights, weight, assignment.rate
        )
        update = self._folding.update(run.model, run.progress.rounds, given)
        with plan.blame("modulation"):
            plan.modulation.add(update)
        with plan.blame("aggregator"):
            plan.aggregator.add(update)
        if run.books:
            state = {"rate": assignment.rate, "rounds": run.progress.rounds}
            run.books.add("update", **entry, weight=weight, discount=update.discount, **state)
        return update.staleness, update.discount, update.metrics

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
