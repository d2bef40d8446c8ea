"""Between the selector and the sites: its questions, its choice, and the terms of their tasks."""

import math
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence

from fedcore.aggregation.cached import Validated
from fedcore.errors import BadUpdate
from fedcore.messages import WITHOUT_WEIGHTS, Validation
from fedcore.programs.dispatcher import Answer, Assignment
from fedcore.programs.roster import most_held_out
from fedcore.programs.run import Run
from fedcore.randomness import generator
from fedcore.selection import Question, Site
from fedcore.selection.draws import Random
from fedcore.text import natural_order
from fedcore.wire.frames import total_bytes

TRAINING_SHARE = 0.8  # of the deadline, with partial work


class Casting:
    def __init__(self, run: Run) -> None:
        self._run, self._selector, self._free = run, run.plan.selector, run.dispatcher.free
        self._free.epochs, self._free.model_bytes = run.job.epochs, total_bytes(run.model.layout.moving)
        self._deferred: deque[Answer] = deque()  # that came while others were being waited for
        self.rate = 1.0  # of the last tasks

    async def hand_out(self, count: int, draw: int) -> int:
        """Returns how many tasks went out."""
        run, random = self._run, self._random("select", draw)
        self._free.round = run.progress.rounds + 1
        if self._selector.asks:
            await self._put_questions(count, random)
        if not (count := min(count, len(self._free))):  # sites may have left in the meantime
            return 0
        with run.plan.blame("selector"):
            chosen = list(self._selector.choose(self._free, count, random))
            is_in_range = 0 < len(chosen) <= (math.inf if run.plan.pace.barrier else count)
            are_free = len({site.id for site in chosen} & self._free.ids) == len(chosen)
            if not (are_free and (is_in_range or self._selector.may_choose_none)):
                raise ValueError(f"it must return {count} different candidates")
            self.rate = run.plan.modulation.rate
            for site in chosen:
                self._assign(site)
        return len(chosen)

    def _assign(self, site: Site) -> None:
        run, job = self._run, self._run.job
        terms = {**run.plan.codec.terms(), **self._selector.terms(site)}
        if job.secure_aggregation:  # every update waits at its site
            terms["threshold"] = math.inf
        deadline = job.deadline if run.plan.pace.barrier else None
        if job.partial_work and deadline:
            in_time = max(0.0, TRAINING_SHARE * deadline - site.transfer_seconds)
            terms["seconds"] = min(in_time, terms.get("seconds", in_time))
        rate, patience = self.rate * terms.pop("rate", 1), max(job.patience, deadline or 0)
        assignment = run.assignment("train", site, {}, patience, rate=rate, **terms)
        assignment.expect, assignment.rate = run.transfer.specs(assignment.task), self.rate
        site.turns, site.last_round = site.turns + 1, assignment.task.round
        run.dispatcher.assign(assignment)

    async def _put_questions(self, count: int, random: Random) -> None:
        with self._run.plan.blame("selector"):
            for questions in self._selector.questions(self._free, count, random):
                async for question, answer in self.ask(questions):
                    try:
                        answer.require_whole()
                        self._selector.heard(question, answer.reply, answer.tensors)
                    except BadUpdate as error:
                        self._run.reject(answer.site, str(error))

    async def fetch(self, offers: Mapping[str, Assignment]) -> AsyncIterator[tuple[Answer, Assignment]]:
        """The held-back updates that the selector wants, each with the task that it came from."""
        run = self._run
        finished = [
            offers[name].site for name in sorted(offers, key=natural_order) if run.attendance.is_present(name)
        ]
        with run.plan.blame("selector"):
            chosen = self._selector.schedule(finished, run.plan.pace.minimum, self._random("schedule"))
        async for _, answer in self.ask([Question(s, "fetch", expect=offers[s.id].expect) for s in chosen]):
            yield answer, offers[answer.site.id]

    async def validate(self, rule: Validated, answered: Iterable[str]) -> None:
        """Have the sites that are not training score the models that are new to them."""
        run, model = self._run, self._run.model
        idle = self._free.ids | set(answered)
        for site_id, trainable, judges in rule.unscored(idle):
            weights, scores = model.layout.narrow(model.weights._replace(trainable=trainable)), {}
            sites = [run.roster.sites[name] for name in judges if name in run.attendance.online]
            idle -= set(judges)  # until it answers: a silent judge is waited for once
            async for _, answer in self.ask([Question(site, "validate", weights=weights) for site in sites]):
                rows, correct = answer.reply.validation or (0, 0)
                if answer.fault or not correct <= rows <= most_held_out(
                    run.roster.credible_rows(answer.site)
                ):
                    run.reject(answer.site, answer.fault or "its validation counts are impossible")
                else:
                    scores[answer.site.id] = Validation(rows, max(0, correct))
                    idle.add(answer.site.id)
            rule.scored(site_id, scores)

    async def ask(self, questions: Sequence[Question]) -> AsyncIterator[tuple[Question, Answer]]:
        run, dispatcher = self._run, self._run.dispatcher
        pending = {question.site.id: question for question in questions}
        for site, kind, terms, expect, own in questions:
            weights = {} if kind in WITHOUT_WEIGHTS else own or run.model.segments
            dispatcher.assign(
                Assignment(site, run.new_task(kind, site, **terms), weights, expect, run.job.patience)
            )
        while pending:
            answer = await dispatcher.next_answer()
            if answer and answer.assignment and answer.site.id in pending:
                yield pending.pop(answer.site.id), answer
            elif answer:
                self._deferred.append(answer)
                if answer.assignment:  # or it could be given a task before this one has been counted
                    dispatcher.hold(answer.site.id)
            else:
                pending = {name: question for name, question in pending.items() if name in dispatcher.awaited}

    @property
    def has_deferred(self) -> bool:
        return bool(self._deferred)

    def deferred(self) -> Answer | None:
        if not self._deferred:
            return None
        if (answer := self._deferred.popleft()).assignment:
            self._run.dispatcher.release(answer.site.id)
        return answer

    def _random(self, purpose: str, draw: int = 0) -> Random:
        return generator(
            self._run.job.seed, purpose, self._run.progress.rounds, self._run.model.version, draw
        )
