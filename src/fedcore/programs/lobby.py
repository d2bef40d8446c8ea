"""Under a pacer: where updates wait until it says that they are due."""

from fedcore.programs.casting import Casting
from fedcore.programs.dispatcher import Answer
from fedcore.programs.run import Run
from fedcore.programs.waiting import is_out_of_budget, is_stalled_by_budget
from fedcore.programs.watch import Watch
from fedcore.selection import Pacer


class Lobby:
    def __init__(self, run: Run, pacer: Pacer, casting: Casting, watch: Watch) -> None:
        self._run, self._pacer, self._casting, self._watch = run, pacer, casting, watch
        self._waiting: dict[str, Answer] = {}
        self._version, self._draws = -1, 0
        pacer.training, pacer.waiting = run.dispatcher.awaited, self._waiting.keys()

    async def next_answers(self) -> list[Answer] | None:
        """A group that is due, or one answer that is no update to wait with. None if no more can come."""
        run, dispatcher, pacer = self._run, self._run.dispatcher, self._pacer
        if self._version != run.model.version:
            self._version, self._draws = run.model.version, 0
            self._restart_those_behind()
        while True:
            if not (answer := self._casting.deferred()):
                await self._hand_out()
                with run.plan.blame("selector"):
                    if due := [self._waiting.pop(site_id) for site_id in pacer.due()]:
                        return due
                    wakes_at = pacer.wakes_at()
                if is_out_of_budget(run) or (self._waiting and is_stalled_by_budget(run)):
                    return [self._waiting.pop(site_id) for site_id in list(self._waiting)] or None
                self._watch.check(run.plan.pace.minimum, 0)
                answer = await dispatcher.next_answer(min(self._watch.next_notice, wakes_at))
            if answer and (answer.fault or not answer.assignment or answer.assignment.task.kind != "train"):
                return [answer]
            if answer:
                self._watch.heard()
                self._waiting[answer.site.id] = answer
                dispatcher.hold(answer.site.id)
                with run.plan.blame("selector"):
                    pacer.arrived(answer.site)

    async def _hand_out(self) -> None:
        dispatcher, self._pacer.now = self._run.dispatcher, self._run.port.now()
        room = self._run.plan.pace.concurrency - len(dispatcher.awaited) - len(self._waiting)
        if (count := int(min(room, len(dispatcher.free)))) > 0:
            self._draws += bool(await self._casting.hand_out(count, self._draws))

    def _restart_those_behind(self) -> None:
        run, dispatcher = self._run, self._run.dispatcher
        for site_id in sorted(dispatcher.awaited) if run.job.max_staleness is not None else ():
            if run.model.version - dispatcher.assignments[site_id].task.version > run.plan.pace.max_staleness:
                dispatcher.withdraw(site_id)
                dispatcher.refresh(site_id)
                run.roster.sites[site_id].late += 1
                self._pacer.restarted(run.roster.sites[site_id])
