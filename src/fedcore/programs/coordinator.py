"""The training loop of the server: one for sync, semi-async and async."""

import statistics
from collections.abc import Mapping
from functools import partial

from fedcore.aggregation import Aggregate
from fedcore.aggregation.base import Standing
from fedcore.aggregation.cached import Validated
from fedcore.errors import BadUpdate, Refused
from fedcore.messages import Task
from fedcore.programs.casting import Casting
from fedcore.programs.folding import Folding
from fedcore.programs.gathering import Gathering, Window
from fedcore.programs.global_model import GlobalModel
from fedcore.programs.intake import HOPELESS_AFTER, Accepted, Hopeless, Intake
from fedcore.programs.overview import RunOverview
from fedcore.programs.quarantine import apply_standings, release_those_due
from fedcore.programs.run import Run
from fedcore.programs.scoreboard import Scoreboard
from fedcore.programs.secure_sums import SecureSums
from fedcore.text import listing, plural
from fedcore.training.recipe import learning_rate


class Coordinator:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._plan, self._pace, self._job = run.plan, run.plan.pace, run.job
        self._dispatcher, self._progress, self._port = run.dispatcher, run.progress, run.port
        self._folding = Folding(run.plan, run.transfer)
        self._intake = Intake(run, self._folding)
        self._scoreboard = Scoreboard(run.score_name, trust_reports=run.preparation is None)
        self._casting = Casting(run)
        self._gathering = Gathering(run, self._casting, self._intake, self._scoreboard)
        self._secure = SecureSums(run, self._casting) if run.job.secure_aggregation else None
        self._round_began = run.seconds()
        try:
            run.plan.aggregator.attach(RunOverview(run))
        except Refused as error:
            raise run.stop(error) from None

    async def train(self) -> None:
        while self._progress.rounds < self._job.rounds:
            if not (window := await self._gathering.next_window()):
                text = f"The privacy budget is used up after {plural(self._progress.rounds, 'round')}."
                return self._run.log("warning", text=text)
            if isinstance(rule := self._plan.aggregator, Validated):
                await self._casting.validate(rule, window.answered)
            await self._aggregate(window)
            await self._count_rounds()

    async def _aggregate(self, window: Window) -> None:
        run, accepted, missing = self._run, window.accepted, self._dispatcher.awaited
        if self._pace.barrier:
            if missing and window.size < window.capacity:
                run.log("deadline", round=self._progress.rounds + 1, missing=sorted(missing))
                for site_id in missing:
                    run.roster.sites[site_id].missed += 1
            self._dispatcher.expire_all()
        await run.saved()  # an empty round has had no update to wait for it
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
            await self._release(shares, aggregate.standings)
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

    async def _release(self, shares: Mapping[str, float | None], standings: Mapping[str, Standing]) -> None:
        """What must be durable before a new model goes anywhere."""
        run = self._run
        if run.spending:
            run.roster.retire(await run.port.compute(partial(run.spending.charge, list(shares))))
        if run.books:
            trust = {site: standing.trust for site, standing in standings.items()}
            run.books.add("aggregated", shares=shares, trust=trust, rounds=run.progress.rounds)
            await run.port.compute(partial(run.books.seal, run.model))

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
