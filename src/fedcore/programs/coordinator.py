"""The training loop of the server: one for sync, semi-async and async."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from fedcore.aggregation import Update
from fedcore.errors import BadUpdate, FedcoreError
from fedcore.programs.dispatcher import Answer, Assignment
from fedcore.programs.global_model import GlobalModel
from fedcore.programs.run import Run
from fedcore.programs.scoreboard import Scoreboard
from fedcore.programs.watch import Watch
from fedcore.randomness import generator
from fedcore.selection import Site
from fedcore.text import natural_order, plural, summarise

LIGHT_WEIGHTS = 1_000_000  # folding an update this small costs less than handing it to a thread
HOPELESS_AFTER = 5


class Hopeless(FedcoreError):
    """Nothing that the sites send can be used, so going on would only waste their work."""


class Accepted(NamedTuple):
    site: Site
    task: int
    staleness: int
    discount: float
    examples: int


@dataclass
class Window:
    """The time from one aggregation to the next. A site contributes at most once to it."""

    closes_at: float
    capacity: float
    quorum: int  # answers, usable or not, without which it stays open
    accepted: list[Accepted] = field(default_factory=list)
    answered: list[str] = field(default_factory=list)
    draws: int = 0


class Coordinator:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._plan, self._pace, self._job = run.plan, run.plan.pace, run.job
        self._dispatcher, self._progress, self._port = run.dispatcher, run.progress, run.port
        self._scoreboard = Scoreboard()
        self._watch = Watch(run)
        self._strikes: Counter[str] = Counter()  # rejections in a row
        self._void_rounds = 0
        self._last_fault = ""
        self._round_began = run.seconds()
        self._losses: list[tuple[float, int]] = []

    async def train(self) -> None:
        while self._progress.rounds < self._job.rounds:
            window = self._open_window()
            await self._fill(window)
            await self._aggregate(window)
            await self._count_rounds()

    def _open_window(self) -> Window:
        pace, job = self._pace, self._job
        capacity, quorum = pace.buffer, pace.minimum
        if not pace.barrier:
            capacity = min(capacity, max(pace.minimum, job.rounds * job.per_round - self._progress.updates))
        elif not job.quorum:  # half, so that a few sites cannot finish the run during the others' outage
            half = math.ceil(min(job.per_round, len(self._run.roster.members())) / 2)
            quorum = int(min(capacity, max(quorum, half)))
        return Window(self._port.now() + pace.deadline, capacity, quorum)

    async def _fill(self, window: Window) -> None:
        expired = False
        while len(window.accepted) < window.capacity:
            self._hand_out(window)
            quorate = len(window.answered) >= window.quorum
            usable = len(window.accepted) >= self._pace.minimum
            if quorate and (not self._dispatcher.awaited or (expired and usable)):
                return
            self._watch.check(needed=window.quorum - len(window.answered))
            until = min(self._watch.next_notice, math.inf if expired else window.closes_at)
            if answer := await self._dispatcher.next_answer(until):
                await self._take(answer, window)
            del answer  # or its tensors would stay in memory during the next wait
            expired = expired or self._port.is_past(window.closes_at)

    def _hand_out(self, window: Window) -> None:
        pace, dispatcher, run = self._pace, self._dispatcher, self._run
        wanted = pace.concurrency
        if pace.barrier and window.draws:  # the cohort is out: only make up for those it lost
            wanted = max(window.quorum - len(window.answered), pace.minimum - len(window.accepted))
        count = int(min(wanted - len(dispatcher.awaited), len(dispatcher.free)))
        if count <= 0:
            return
        candidates = sorted(dispatcher.free.values(), key=lambda site: natural_order(site.id))
        random = generator(self._job.seed, "select", self._progress.rounds, run.model.version, window.draws)
        window.draws += 1
        patience = max(self._job.patience, (self._job.deadline or 0) if pace.barrier else 0)
        for site in self._plan.selector.choose(candidates, count, random):
            task, model = run.new_task("train", site), run.model
            site.turns += 1
            dispatcher.assign(
                Assignment(
                    site=site,
                    task=task,
                    weights=model.segments,
                    expect=model.layout.moving,
                    patience=patience,
                )
            )

    async def _take(self, answer: Answer, window: Window) -> None:
        run, site, assignment = self._run, answer.site, answer.assignment
        if assignment is None:
            run.reject(site, answer.fault or "")
            return
        self._watch.heard()
        staleness = run.model.version - assignment.task.version
        if not answer.fault and (assignment.expired or staleness > self._pace.max_staleness):
            site.late += 1
            spare = self._pace.barrier and self._pace.buffer < math.inf  # over-selection expects stragglers
            run.log("late", site=site.id, staleness=staleness, seconds=site.seconds, spare=spare)
            return
        # No work of a round is accepted before the round before it is durable: a crash repeats one round.
        await run.saved()
        try:
            window.accepted.append(await self._fold(answer, assignment, staleness))
            del self._strikes[site.id]
        except BadUpdate as error:
            self._strike(site, str(error))
            if assignment.expired or not self._pace.barrier:
                # Rest it, or a site that fails at once would spin.
                self._dispatcher.hold(site.id, 0.05 * 2 ** min(self._strikes[site.id], 10))
                return
        window.answered.append(site.id)
        self._dispatcher.hold(site.id)

    async def _fold(self, answer: Answer, assignment: Assignment, staleness: int) -> Accepted:
        site, reply, model = answer.site, answer.reply, self._run.model
        if answer.fault:
            raise BadUpdate(answer.fault)
        self._run.roster.check_examples(reply.examples)
        if reply.validation and not reply.validation.correct <= reply.validation.rows <= reply.examples:
            raise BadUpdate("its validation counts are impossible")
        metrics = {name: value for name, value in reply.metrics.items() if math.isfinite(value)}
        discount = self._plan.staleness(staleness)
        start = model.segments if self._plan.server_step.from_present else assignment.weights

        def fold() -> None:
            delta, buffers, counters = model.change(answer.tensors, start)
            self._plan.aggregator.add(
                Update(
                    site=site.id,
                    delta=delta,
                    statistics=buffers,
                    counters=counters,
                    examples=reply.examples,
                    discount=discount,
                    metrics=metrics,
                )
            )

        await self._port.compute(fold, light=sum(map(len, model.weights)) < LIGHT_WEIGHTS)
        site.examples, site.metrics = reply.examples, metrics
        self._scoreboard.record(site.id, reply.validation)
        if "loss" in metrics:
            self._losses.append((metrics["loss"], reply.examples))
        return Accepted(site, reply.task, staleness, discount, reply.examples)

    def _strike(self, site: Site, reason: str) -> None:
        self._run.reject(site, reason)
        self._last_fault = f"site {site.id}: {reason}"
        self._strikes[site.id] += 1
        if self._strikes[site.id] >= HOPELESS_AFTER and all(
            self._strikes[member.id] >= HOPELESS_AFTER for member in self._run.roster.members()
        ):
            raise Hopeless(f"Every site's last {HOPELESS_AFTER} updates were rejected ({self._last_fault}).")

    async def _aggregate(self, window: Window) -> None:
        run, accepted = self._run, window.accepted
        if self._pace.barrier:
            if self._dispatcher.awaited and len(accepted) < window.capacity:
                run.log("deadline", round=self._progress.rounds + 1, missing=sorted(self._dispatcher.awaited))
                for site_id in self._dispatcher.awaited:
                    run.roster.sites[site_id].missed += 1
            self._dispatcher.expire_all()
        try:
            if len(accepted) < self._pace.minimum:
                needed = f"{plural(len(accepted), 'usable update')} of the {self._pace.minimum} needed"
                raise BadUpdate(f"the round had only {needed}")
            discount = statistics.fmean(update.discount for update in accepted)
            run.model, shares = await self._port.compute(partial(self._step, discount))
        except BadUpdate as error:
            run.log("unchanged", reason=str(error))
            self._void_rounds += 1
            if self._void_rounds >= HOPELESS_AFTER:
                raise Hopeless(f"{HOPELESS_AFTER} times in a row, {error}. {self._last_fault}") from None
        else:
            self._void_rounds = 0
            self._record(accepted, shares)
        self._plan.aggregator.reset()
        for site_id in window.answered:
            self._dispatcher.release(site_id)

    def _step(self, discount: float) -> tuple[GlobalModel, dict[str, float]]:
        try:
            aggregate = self._plan.aggregator.result()
        except FedcoreError:
            raise
        except Exception as error:
            raise FedcoreError(f"--aggregator {self._job.aggregator} raised {summarise(error)}") from error
        self._plan.aggregator.reset()
        return self._run.model.stepped(aggregate, self._plan.server_step, discount), dict(aggregate.shares)

    def _record(self, accepted: list[Accepted], shares: dict[str, float]) -> None:
        """Updates count once they are in the model, so a checkpoint never counts one that it lacks."""
        self._progress.version = self._run.model.version
        self._progress.updates += len(accepted)
        for site, task, staleness, discount, examples in accepted:
            site.updates += 1
            site.lineage[:1] = [task]
            self._run.log(
                "update",
                site=site.id,
                task=task,
                version=self._progress.version,
                staleness=staleness,
                discount=discount,
                share=shares.get(site.id),
                examples=examples,
                seconds=site.seconds,
            )

    async def _count_rounds(self) -> None:
        run, progress, job = self._run, self._progress, self._job
        rounds = (
            progress.rounds + 1 if self._pace.barrier else min(job.rounds, progress.updates // job.per_round)
        )
        if rounds == progress.rounds:
            return
        now, scores = run.seconds(), self._scoreboard.scores()
        if self._losses:
            scores["loss"] = statistics.fmean(*zip(*self._losses, strict=True))
        if self._scoreboard.represents(len(run.attendance.online)):
            run.note_score(scores.get("accuracy"))
        run.log(
            "round",
            round=rounds,
            seconds=(now - self._round_began) / (rounds - progress.rounds),
            updates=progress.updates,
            **run.traffic(),
            **scores,
        )
        progress.rounds, self._round_began, self._losses = rounds, now, []
        await run.save()
