"""Filling a window with updates: by the job's pace, by a pacer, or by one secret draw."""

import math
from dataclasses import dataclass, field

from fedcore.programs.casting import Casting
from fedcore.programs.dispatcher import Answer, Assignment
from fedcore.programs.intake import Accepted, Intake
from fedcore.programs.lobby import Lobby
from fedcore.programs.run import Run
from fedcore.programs.scoreboard import Scoreboard
from fedcore.programs.waiting import is_out_of_budget
from fedcore.programs.watch import Watch
from fedcore.selection import Pacer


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


class Gathering:
    def __init__(self, run: Run, casting: Casting, intake: Intake, scoreboard: Scoreboard) -> None:
        self._run, self._casting, self._intake, self._scoreboard = run, casting, intake, scoreboard
        self._pace, self._job = run.plan.pace, run.job
        self._dispatcher, self._progress, self._port = run.dispatcher, run.progress, run.port
        self._watch = Watch(run)
        selector = run.plan.selector
        self._lobby = (
            Lobby(run, selector, self._casting, self._watch) if isinstance(selector, Pacer) else None
        )

    async def next_window(self) -> Window | None:
        """None if the privacy budget pays for no more."""
        window = self._open_window()
        try:
            if self._lobby:
                await self._gather(window, self._lobby)
            else:
                await (self._draw(window) if self._run.plan.hides_cohorts else self._fill(window))
        except _BudgetSpent:
            return None
        await self._fetch(window)
        return window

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
            if is_out_of_budget(self._run):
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
        if window.offers and not self._job.secure_aggregation:
            async for answer, assignment in self._casting.fetch(window.offers):
                if isinstance(taken := await self._intake.take(answer, assignment), Accepted):
                    window.accepted.append(taken)
