"""The training loop of the server: one for sync, semi-async and async."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from fedcore.errors import BadUpdate
from fedcore.programs.dispatcher import Answer, Assignment
from fedcore.programs.global_model import GlobalModel
from fedcore.programs.intake import HOPELESS_AFTER, Accepted, Hopeless, Intake
from fedcore.programs.run import Run
from fedcore.programs.scoreboard import Scoreboard
from fedcore.programs.watch import Watch
from fedcore.randomness import generator
from fedcore.selection import Site
from fedcore.text import listing, plural
from fedcore.training.recipe import learning_rate

TRAINING_SHARE = 0.8


@dataclass
class Window:
    """The time from one aggregation to the next. A site contributes at most once to it."""

    closes_at: float
    capacity: float
    quorum: int  # answers, usable or not, without which it stays open
    accepted: list[Accepted] = field(default_factory=list)
    answered: list[str] = field(default_factory=list)
    draws: int = 0
    expired: bool = False


class Coordinator:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._plan, self._pace, self._job = run.plan, run.plan.pace, run.job
        self._dispatcher, self._progress, self._port = run.dispatcher, run.progress, run.port
        self._intake = Intake(run)
        self._scoreboard = Scoreboard(run.score_name, trust_reports=run.preparation is None)
        self._watch = Watch(run)
        self._last_rate = 1.0
        self._round_began = run.seconds()

    async def train(self) -> None:
        while self._progress.rounds < self._job.rounds:
            window = self._open_window()
            await self._fill(window)
            await self._aggregate(window)
            await self._count_rounds()

    def _open_window(self) -> Window:
        pace, capacity = self._pace, self._pace.buffer
        if not pace.barrier:
            remaining = self._job.rounds * self._job.per_round - self._progress.updates
            capacity = min(capacity, max(pace.minimum, remaining))
        return Window(self._port.now() + pace.deadline, capacity, self._quorum())

    def _quorum(self) -> int:
        if not self._pace.barrier or self._job.quorum:
            return self._pace.minimum
        # Half, so that a few sites cannot finish the run among themselves during the others' outage.
        half = math.ceil(self._run.cohort / 2)
        return int(min(self._pace.buffer, max(self._pace.minimum, half)))

    async def _fill(self, window: Window) -> None:
        while len(window.accepted) < window.capacity:
            if not self._dispatcher.awaited:
                window.quorum = self._quorum()  # sites may have left
            self._hand_out(window)
            quorate = len(window.answered) >= window.quorum
            usable = len(window.accepted) >= self._pace.minimum
            if quorate and (not self._dispatcher.awaited or (window.expired and usable)):
                return
            self._watch.check(window.quorum, len(window.answered))
            until = min(self._watch.next_notice, math.inf if window.expired else window.closes_at)
            if answer := await self._dispatcher.next_answer(until):
                await self._take(answer, window)
            del answer  # or its tensors would stay in memory during the next wait
            window.expired = window.expired or self._port.is_past(window.closes_at)
            if window.expired and not window.accepted and not self._pace.barrier:  # skip an empty period
                window.closes_at, window.expired = self._port.now() + self._pace.deadline, False

    def _hand_out(self, window: Window) -> None:
        pace, dispatcher, model = self._pace, self._dispatcher, self._run.model
        wanted = pace.concurrency
        if pace.barrier and window.draws:  # the cohort is out: only make up for those it lost
            wanted = max(window.quorum - len(window.answered), pace.minimum - len(window.accepted))
        count = int(min(wanted - len(dispatcher.awaited), len(dispatcher.free)))
        if count <= 0:
            return
        patience = max(self._job.patience, (self._job.deadline or 0) if pace.barrier else 0)
        rate = self._last_rate = self._plan.modulation.rate
        for site in self._choose(count, window.draws):
            task = self._run.new_task("train", site, rate=rate, seconds=self._time_to_train(site))
            site.turns += 1
            dispatcher.assign(Assignment(site, task, model.segments, model.layout.moving, patience))
        window.draws += 1

    def _time_to_train(self, site: Site) -> float | None:
        """With partial work: the deadline, less a margin and what the site's transfers took last time."""
        if not (self._job.partial_work and self._pace.barrier and self._job.deadline):
            return None
        return max(0.0, TRAINING_SHARE * self._job.deadline - site.transfer_seconds)

    def _choose(self, count: int, draw: int) -> list[Site]:
        free = self._dispatcher.free
        random = generator(self._job.seed, "select", self._progress.rounds, self._run.model.version, draw)
        with self._plan.blame("selector"):
            chosen = list(self._plan.selector.choose(free, count, random))
            if len(chosen) != count or len({site.id for site in chosen if site.id in free.ids}) != count:
                raise ValueError(f"it must return {count} different candidates")
        return chosen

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
            run.log("late", site=site.id, staleness=staleness, spare=spare, **run.span_of(assignment))
            return
        if accepted := await self._intake.take(answer, assignment):
            window.accepted.append(accepted)
            self._scoreboard.record(site, answer.reply.validation)
        elif assignment.expired or not self._pace.barrier:
            self._dispatcher.hold(site.id, self._intake.rest_seconds(site))
            return
        window.answered.append(site.id)
        self._dispatcher.hold(site.id)

    async def _aggregate(self, window: Window) -> None:
        run, accepted, missing = self._run, window.accepted, self._dispatcher.awaited
        if self._pace.barrier:
            if missing and len(accepted) < window.capacity:
                run.log("deadline", round=self._progress.rounds + 1, missing=sorted(missing))
                for site_id in missing:
                    run.roster.sites[site_id].missed += 1
            self._dispatcher.expire_all()
        try:
            self._intake.close()
            if len(accepted) < self._pace.minimum:
                usable = plural(len(accepted), "usable update")
                raise BadUpdate(f"the round had {usable}, and needs {self._pace.minimum}")
            discount = statistics.fmean(update.discount for update in accepted)
            run.model, shares = await self._port.compute(partial(self._step, discount))
        except BadUpdate as error:
            run.log("unchanged", reason=str(error))
            self._plan.aggregator.reset()
            self._intake.void_windows += 1
            if self._intake.void_windows >= HOPELESS_AFTER:
                culprits = self._intake.culprits()
                advice = f" Mend the updates of site {listing(culprits)}, or add sites." if culprits else ""
                raise Hopeless(f"{HOPELESS_AFTER} times in a row, {error}.{advice}") from None
        else:
            self._intake.void_windows = 0
            self._record(accepted, shares)
        for site_id in window.answered:
            self._dispatcher.release(site_id)

    def _step(self, discount: float) -> tuple[GlobalModel, Mapping[str, float]]:
        with self._plan.blame("aggregator"):
            aggregate = self._plan.aggregator.result()
            self._plan.aggregator.reset()
        with self._plan.blame("server_step"):
            return self._run.model.stepped(aggregate, self._plan.server_step, discount), aggregate.shares

    def _record(self, accepted: list[Accepted], shares: Mapping[str, float]) -> None:
        """Updates count once they are in the model, so a checkpoint never counts one that it lacks."""
        self._progress.version = self._run.model.version
        self._progress.updates += len(accepted)
        for site, task, staleness, discount, span in accepted:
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
        now, scores = run.seconds(), self._scoreboard.end_round()
        if self._scoreboard.represents(run.roster.sites[site_id] for site_id in run.attendance.online):
            run.note_score(scores.get(run.score_name), rounds)
        seconds = (now - self._round_began) / (rounds - progress.rounds)
        run.log(
            "round",
            round=rounds,
            seconds=seconds,
            updates=progress.updates,
            lr=learning_rate(job, rounds, self._last_rate),
            **run.traffic(),
            **scores,
        )
        progress.rounds, self._round_began = rounds, now
        await run.save()
