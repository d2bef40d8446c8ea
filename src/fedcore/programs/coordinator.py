"""The training loop of the server: one for sync, semi-async and async."""

import math
import statistics
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from functools import partial

from fedcore.aggregation import Aggregate
from fedcore.aggregation.cached import Validated
from fedcore.errors import BadUpdate, Refused
from fedcore.messages import Task
from fedcore.programs.casting import Casting
from fedcore.programs.dispatcher import Answer, Assignment
from fedcore.programs.folding import Folding
from fedcore.programs.global_model import GlobalModel
from fedcore.programs.intake import HOPELESS_AFTER, Accepted, Hopeless, Intake
from fedcore.programs.lobby import Lobby
from fedcore.programs.overview import RunOverview
from fedcore.programs.quarantine import apply_standings, release_those_due
from fedcore.programs.run import Run
from fedcore.programs.scoreboard import Scoreboard
from fedcore.programs.secure_sums import SecureSums
from fedcore.programs.watch import Watch
from fedcore.selection import Pacer
from fedcore.text import listing, plural
from fedcore.training.recipe import learning_rate


@dataclass
class Window:
    """The time from one aggregation to the next. A site contributes at most once to it."""

    closes_at: float
    capacity: float
    quorum: int  # answers, usable or not, without which it stays open
    accepted: list[Accepted] = field(default_factory=list)
    answered: list[str] = field(default_factory=list)
    offers: dict[str, Assignment] = field(default_factory=dict)  # whose updates wait at their sites
    cohort: int | None = None  # if the selector chose fewer than it could have
    draws: int = 0
    expired: bool = False

    @property
    def size(self) -> int:
        return len(self.accepted) + len(self.offers)


class _BudgetSpent(Exception):
    pass


class Coordinator:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._plan, self._pace, self._job = run.plan, run.plan.pace, run.job
        self._dispatcher, self._progress, self._port = run.dispatcher, run.progress, run.port
        self._folding = Folding(run.plan, run.transfer)
        self._intake = Intake(run, self._folding)
        self._scoreboard = Scoreboard(run.score_name, trust_reports=run.preparation is None)
        self._watch = Watch(run)
        self._casting = Casting(run)
        selector = run.plan.selector
        self._lobby = (
            Lobby(run, selector, self._casting, self._watch) if isinstance(selector, Pacer) else None
        )
        self._secure = SecureSums(run, self._casting) if run.job.secure_aggregation else None
        self._round_began = run.seconds()
        try:
            run.plan.aggregator.attach(RunOverview(run))
        except Refused as error:
            raise run.stop(error) from None

    async def train(self) -> None:
        while self._progress.rounds < self._job.rounds:
            window = self._open_window()
            try:
                await self._collect(window)
            except _BudgetSpent:
                text = f"The privacy budget is used up after {plural(self._progress.rounds, 'round')}."
                return self._run.log("warning", text=text)
            await self._fetch(window)
            if isinstance(rule := self._plan.aggregator, Validated):
                await self._casting.validate(rule, window.answered)
            await self._aggregate(window)
            await self._count_rounds()

    def _open_window(self) -> Window:
        pace, capacity = self._pace, self._pace.buffer
        if not pace.barrier:
            remaining = self._job.rounds * self._job.per_round - self._progress.updates
            capacity = min(capacity, max(pace.minimum, remaining))
        return Window(self._port.now() + pace.deadline, capacity, self._quorum())

    def _quorum(self, cohort: int | None = None) -> int:
        if not self._pace.barrier or self._job.quorum:
            return self._pace.minimum
        # Half, so that a few sites cannot finish the run among themselves during the others' outage.
        half = math.ceil(min(cohort or math.inf, self._run.cohort) / 2)
        return int(min(self._pace.buffer, max(self._pace.minimum, half)))

    def _collect(self, window: Window) -> Awaitable[None]:
        if self._lobby:
            return self._gather(window, self._lobby)
        return self._draw(window) if self._plan.hides_cohorts else self._fill(window)

    async def _draw(self, window: Window) -> None:
        """One secret draw, and whatever comes of it."""
        dispatcher = self._dispatcher
        if self._run.spending and self._run.spending.is_over:
            raise _BudgetSpent
        while len(dispatcher.free) < (fewest := math.ceil(max(1, self._run.cohort) / 2)):
            self._watch.check(fewest, len(dispatcher.free))
            await self._take_next(window, self._watch.next_notice)
        await self._casting.hand_out(len(dispatcher.free), 0)
        while dispatcher.awaited:
            await self._take_next(window)

    async def _take_next(self, window: Window, until: float = math.inf) -> None:
        if answer := await self._dispatcher.next_answer(until):
            await self._take(answer, window)

    async def _fill(self, window: Window) -> None:
        while window.size < window.capacity:
            if answer := self._casting.deferred():
                await self._take(answer, window)
                continue
            if not self._dispatcher.awaited:
                window.quorum = self._quorum(window.cohort)  # sites may have left
            await self._hand_out(window)
            if self._casting.has_deferred:
                continue
            quorate = len(window.answered) >= window.quorum
            usable = window.size >= self._pace.minimum
            if quorate and (not self._dispatcher.awaited or (window.expired and usable)):
                return
            if self._run.is_out_of_budget:
                if usable:
                    return
                raise _BudgetSpent
            self._watch.check(window.quorum, len(window.answered))
            until = min(self._watch.next_notice, math.inf if window.expired else window.closes_at)
            await self._take_next(window, until)
            window.expired = window.expired or self._port.is_past(window.closes_at)
            if window.expired and not window.size and not self._pace.barrier:  # skip an empty period
                window.closes_at, window.expired = self._port.now() + self._pace.deadline, False

    async def _gather(self, window: Window, lobby: Lobby) -> None:
        while window.size < self._pace.minimum:
            if (answers := await lobby.next_answers()) is None:
                raise _BudgetSpent
            for answer in answers:
                await self._take(answer, window)

    async def _hand_out(self, window: Window) -> None:
        pace, dispatcher = self._pace, self._dispatcher
        wanted = pace.concurrency
        if pace.barrier and window.draws:  # the cohort is out: only make up for those it lost
            wanted = max(window.quorum - len(window.answered), pace.minimum - window.size)
        count = int(min(wanted - len(dispatcher.awaited), len(dispatcher.free)))
        if count <= 0 or not (given := await self._casting.hand_out(count, window.draws)):
            return
        if pace.barrier and not window.draws:
            window.cohort = given if given < count else None
            window.quorum, window.closes_at = self._quorum(window.cohort), self._port.now() + pace.deadline
        window.draws += 1

    async def _take(self, answer: Answer, window: Window) -> None:
        run, site, assignment = self._run, answer.site, answer.assignment
        if assignment is None:
            run.reject(site, answer.fault or "")
            return
        if assignment.task.kind != "train":  # a question, answered after we had stopped waiting
            return
        self._watch.heard()
        staleness = run.model.version - assignment.task.version
        assignment.expired |= self._pace.barrier and assignment.task.round <= self._progress.rounds
        if not answer.fault and (assignment.expired or staleness > self._pace.max_staleness):
            site.late += 1
            self._dispatcher.release(site.id)
            spare = self._pace.barrier and self._pace.buffer < math.inf  # over-selection expects stragglers
            run.log("late", site=site.id, staleness=staleness, spare=spare, **run.span_of(assignment))
            return
        if taken := await self._intake.take(answer, assignment):
            if isinstance(taken, Accepted):
                window.accepted.append(taken)
            else:
                window.offers[site.id] = taken
            self._scoreboard.record(site, answer.reply.validation)
        elif assignment.expired or not self._pace.barrier:
            self._dispatcher.hold(site.id, self._intake.rest_seconds(site))
            return
        window.answered.append(site.id)
        self._dispatcher.hold(site.id)

    async def _fetch(self, window: Window) -> None:
        if window.offers and not self._secure:
            async for answer, assignment in self._casting.fetch(window.offers):
                if isinstance(taken := await self._intake.take(answer, assignment), Accepted):
                    window.accepted.append(taken)

    async def _aggregate(self, window: Window) -> None:
        run, accepted, missing = self._run, window.accepted, self._dispatcher.awaited
        if self._pace.barrier:
            if missing and window.size < window.capacity:
                run.log("deadline", round=self._progress.rounds + 1, missing=sorted(missing))
                for site_id in missing:
                    run.roster.sites[site_id].missed += 1
            self._dispatcher.expire_all()
        has_stepped = False
        try:
            if self._secure:
                accepted += await self._secure.fold(window.offers, self._scoreboard)
            self._intake.close()
            if len(accepted) < self._pace.minimum:
                usable = plural(len(accepted), "usable update")
                raise BadUpdate(f"the round had {usable}, and needs {self._pace.minimum}")
            discount = statistics.fmean([update.discount for update in accepted] or [1])
            has_stepped = True
            run.model, aggregate = await self._port.compute(partial(self._step, discount))
        except BadUpdate as error:
            run.log("unchanged", reason=str(error))
            if run.books:
                run.books.add(
                    "unchanged", reason=str(error), stepped=has_stepped, rounds=self._progress.rounds
                )
            self._plan.aggregator.reset()
            self._intake.void_windows += 1
            if self._intake.void_windows >= HOPELESS_AFTER:
                culprits = self._intake.culprits()
                advice = f" Mend the updates of site {listing(culprits)}, or add sites." if culprits else ""
                raise Hopeless(f"{HOPELESS_AFTER} times in a row, {error}.{advice}") from None
        else:
            self._intake.void_windows = 0
            shares = {u.site.id: aggregate.shares.get(u.site.id, u.share) for u in accepted}
            await run.release(shares, aggregate.standings)
            self._record(accepted, shares)
            apply_standings(run, aggregate.standings)
            with self._plan.blame("selector"):
                sites = sorted((update.site for update in accepted), key=lambda site: site.id)
                self._plan.selector.learn(sites)
        for site_id in window.answered:
            self._dispatcher.release(site_id)

    def _step(self, discount: float) -> tuple[GlobalModel, Aggregate]:
        with self._plan.blame("selector"):
            task = Task(id=0, kind="train", round=self._progress.rounds + 1, rate=self._casting.rate)
            own = self._plan.selector.own_update(self._run.model.segments, task)
        with self._plan.blame("aggregator"):
            if own:
                self._plan.aggregator.add(own)
        return self._folding.step(self._run.model, discount)

    def _record(self, accepted: list[Accepted], shares: Mapping[str, float | None]) -> None:
        """Updates count once they are in the model, so a checkpoint never counts one that it lacks."""
        self._progress.version = self._run.model.version
        self._progress.updates += len(accepted)
        for site, task, staleness, discount, span, _ in accepted:
            site.updates += 1
            site.lineage[:1] = [task]
            self._run.log(
                "update",
                site=site.id,
                task=task,
                version=self._progress.version,
                staleness=staleness,
                discount=discount,
                share=shares[site.id],
                examples=site.examples,
                work=site.work,
                **span,
            )

    async def _count_rounds(self) -> None:
        run, progress, job = self._run, self._progress, self._job
        rounds = progress.rounds + 1 if self._pace.barrier else progress.updates // job.per_round
        rounds = min(rounds, job.rounds)
        if rounds == progress.rounds:
            return
        now, scores = run.seconds(), self._scoreboard.end_round(run.roster.quarantined)
        if self._scoreboard.represents(run.roster.sites[site_id] for site_id in run.attendance.online):
            run.note_score(scores.get(run.score_name), rounds)
        seconds = (now - self._round_began) / (rounds - progress.rounds)
        run.log(
            "round",
            round=rounds,
            seconds=seconds,
            updates=progress.updates,
            lr=learning_rate(job, rounds, self._casting.rate),
            **run.traffic(),
            **scores,
        )
        progress.rounds, self._round_began = rounds, now
        with self._plan.blame("selector"):
            self._plan.selector.end_round(rounds, scores.get(run.score_name))
        release_those_due(run)
        await run.save()
