"""Who holds which task, and whether it is still worth waiting for.

Programs hand out tasks and get answers. Reconnections, resends, strays and hangs end here.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fedcore.errors import BadUpdate
from fedcore.layout import Tensors
from fedcore.messages import Advert, Failure, Findings, Frozen, Goodbye, Ready, Remind, Reply, Task
from fedcore.programs.attendance import Attendance, Log
from fedcore.programs.downloads import Downloads
from fedcore.programs.origin import Origin
from fedcore.programs.port import Connected, Disconnected, Port, Received
from fedcore.programs.roster import Roster
from fedcore.selection import Candidates, Site
from fedcore.wire.frames import Specs

SLACK = 4  # a site may take this many times its expected time without any sign of progress
PROGRESS_SLACK = 100  # and this many times that while it shows progress
MOST_RESTARTS = 3


@dataclass
class Assignment:
    site: Site
    task: Task
    weights: Tensors  # what the site starts from
    expect: Specs
    patience: float  # the least time to wait with no sign of progress
    adaptive: bool = True  # whether a site that usually takes longer may also be silent for longer
    rate: float = 1.0  # the modulation's part of the task's
    since: float = 0.0
    seconds: float = 0.0  # from then to the answer
    restarts: int = 0  # times that the site came back without it
    expired: bool = False  # an answer can no longer be used
    advert: Advert | None = None  # of an update that waits for a secure sum


class Answer(NamedTuple):
    """`assignment` is None for a reply that nobody asked for. With a `fault`, the reply is of no use."""

    site: Site
    assignment: Assignment | None
    reply: Reply
    tensors: Tensors
    fault: str | None

    def require_whole(self) -> None:
        if self.fault or self.reply.withheld:
            raise BadUpdate(self.fault or "it withheld its answer")


class Dispatcher:
    def __init__(self, port: Port, log: Log, roster: Roster, attendance: Attendance, origin: Origin) -> None:
        self._port = port
        self._log = log
        self._roster = roster
        self._attendance = attendance
        self._origin = origin
        self.assignments: dict[str, Assignment] = {}  # at most one for each site
        self.awaited: set[str] = set()  # those of them whose answer we wait for
        self.free = Candidates()
        self.downloads = Downloads()
        self._held: dict[str, float] = {}
        self._answered: dict[str, int] = {}
        self._withdrawn: dict[str, int] = {}
        self._review_at = 0.0

    def assign(self, assignment: Assignment) -> None:
        """Replaces the site's task, if it has one. An excused site gets it on its return."""
        site_id = assignment.site.id
        self.withdraw(site_id)
        self.assignments[site_id] = assignment
        self.awaited.add(site_id)
        self.free.discard(site_id)
        assignment.since = self._port.now()
        self._review_by(assignment.since + assignment.patience)
        if site_id in self._attendance.online:
            self._deliver(assignment)

    def hold(self, site_id: str, seconds: float = math.inf) -> None:
        """Keep a site from being free, for a while or until it is released."""
        self._held[site_id] = self._port.now() + seconds
        self.free.discard(site_id)
        self._review_by(self._held[site_id])

    def release(self, site_id: str) -> None:
        self._held.pop(site_id, None)
        self.refresh(site_id)

    def expire_all(self) -> None:
        """Stop waiting. Sites keep their tasks, so that nobody is given a second one while busy."""
        for assignment in self.assignments.values():
            assignment.expired, assignment.weights = True, {}
        self.awaited.clear()

    def refresh(self, site_id: str) -> None:
        busy = site_id in self.assignments or site_id in self._held
        barred = site_id in self._roster.quarantined or site_id in self._roster.retired
        if busy or barred or not self._attendance.is_present(site_id):
            self.free.discard(site_id)
        else:
            self.free.add(self._roster.sites[site_id])

    async def next_answer(self, until: float = math.inf) -> Answer | None:
        """Handle one event. None means that the time is up, or that something else may have changed."""
        event = await self._port.next_event(min(until, self._review_at))
        answer = None
        match event:
            case Received(site_id, Reply() as reply, tensors, fault):
                answer = self._match(site_id, reply, tensors, fault)
                self._retire(site_id, reply.spent)
            case Connected(site_id):
                self._attendance.connected(site_id)
            case None:
                self._review()
                return None
            case Disconnected(site_id, reason, for_good):
                self._attendance.dropped(site_id, reason, for_good=for_good)
                self._review_by(self._attendance.excused.get(site_id, math.inf))
                if for_good or site_id not in self._roster.sites:
                    self.withdraw(site_id)
            case Received(site_id, Findings() as findings):
                self._attendance.found(site_id, findings)
            case Received(site_id, Ready() as ready):
                self._ready(site_id, ready)
                self._retire(site_id, ready.spent)
            case Received(site_id, Failure(task=task, spent=True)):
                self._retire(site_id, True)
                if (held := self.assignments.get(site_id)) and held.task.id == task:
                    self.withdraw(site_id)
            case Received(site_id, Goodbye(error=error)):
                held = self.withdraw(site_id)
                self._attendance.said_goodbye(
                    site_id, error, finished=bool(held and held.task.kind == "finish")
                )
            case Received(site_id, Failure(task=task, dropped_out=True)):
                if (held := self.assignments.get(site_id)) and held.task.id == task:
                    self._give_up(held, "it dropped out")
                    self.withdraw(site_id)
            case Received(site_id, Failure(task=task, reason=reason)):
                answer = self._match(site_id, Reply(task=task), {}, f"its task failed with {reason}")
        self.refresh(event.site)
        if self._port.now() >= self._review_at + 1:  # events never paused long enough for the timer
            self._review()
        return answer

    def _retire(self, site_id: str, is_spent: bool) -> None:
        if is_spent:
            self._roster.retire([site_id])

    def _ready(self, site_id: str, ready: Ready) -> None:
        admitted = self._attendance.ready(site_id, ready)
        assignment = self.assignments.get(site_id)
        self.downloads.forget(site_id)
        if admitted and assignment and ready.holding == assignment.task.id:
            self._port.expect(site_id, assignment.task.id, assignment.expect)
            self._port.send(site_id, Remind(task=assignment.task.id))
            if not assignment.expired:
                self.awaited.add(site_id)
        elif admitted and assignment and site_id in self.awaited:
            assignment.since = self._port.now()
            self._deliver(assignment)
            assignment.restarts += 1
            if assignment.restarts > MOST_RESTARTS:
                self._give_up(assignment, f"it has lost its task {assignment.restarts} times")
        else:
            self.withdraw(site_id)

    def _deliver(self, assignment: Assignment) -> None:
        site_id, digest = assignment.site.id, self._origin.frozen_digest
        if digest and self._attendance.online[site_id] != digest:
            self._port.send(site_id, Frozen(digest=digest), self._origin.frozen)
            self._attendance.online[site_id] = digest
        self._port.expect(site_id, assignment.task.id, assignment.expect)
        weights = self.downloads.shortened(site_id, assignment.task, assignment.weights)
        self._port.send(site_id, assignment.task, weights)

    def withdraw(self, site_id: str) -> Assignment | None:
        """Take back the site's task. An answer to it will be ignored."""
        self.awaited.discard(site_id)
        if assignment := self.assignments.pop(site_id, None):
            self._withdrawn[site_id] = assignment.task.id
        return assignment

    def _match(self, site_id: str, reply: Reply, tensors: Tensors, fault: str | None) -> Answer | None:
        site, assignment = self._roster.sites[site_id], self.assignments.get(site_id)
        if assignment and assignment.task.id == reply.task and site_id in self._attendance.online:
            del self.assignments[site_id]
            self.awaited.discard(site_id)
            self._answered[site_id], assignment.seconds = reply.task, self._port.now() - assignment.since
            if fault:
                self.downloads.forget(site_id)
            else:
                self.downloads.answered(site_id, assignment.task)
            if assignment.task.kind == "train" and not fault:
                self._roster.timed(site, assignment.seconds, reply)
            return Answer(site, assignment, reply, tensors, fault)
        if self._withdrawn.get(site_id) == reply.task:
            return None  # it crossed our newer task on the way; nobody is at fault
        if self._answered.get(site_id) == reply.task:
            return Answer(site, None, reply, {}, f"it is a duplicate: task {reply.task} was answered before")
        return Answer(
            site, None, reply, {}, f"it answers unknown task {reply.task}, which this site was not given"
        )

    def _review_by(self, time: float) -> None:
        self._review_at = min(self._review_at, time)

    def _review(self) -> None:
        """Act on every timer that has run out, and find the next."""
        now, self._review_at = self._port.now(), math.inf
        for timers in (self._attendance.excused, self._held):
            for site_id, until in list(timers.items()):
                if until <= now:
                    del timers[site_id]
                    self.refresh(site_id)
                else:
                    self._review_by(until)
        expected_seconds = self._roster.expected_seconds()
        for site_id in sorted(self.awaited):
            assignment = self.assignments[site_id]
            if not self._attendance.is_present(site_id):
                self._give_up(assignment, "it has not come back")
            elif site_id in self._attendance.online:
                due = self._due(assignment, expected_seconds(assignment.site))
                if due <= now:
                    self._give_up(assignment, f"it has not answered in {now - assignment.since:.0f} s")
                else:  # look again before long: other sites' answers may shorten the wait
                    self._review_by(min(due, now + assignment.patience / 4))
            else:
                self._review_by(now + assignment.patience / 4)

    def _due(self, assignment: Assignment, expected_seconds: float) -> float:
        allowed = max(assignment.patience, SLACK * expected_seconds)
        silence = allowed if assignment.adaptive else assignment.patience
        quiet_since = max(assignment.since, self._port.active_at(assignment.site.id))
        longest = math.inf if self._port.virtual else PROGRESS_SLACK * allowed
        return min(quiet_since + silence, assignment.since + longest)

    def _give_up(self, assignment: Assignment, reason: str) -> None:
        self.awaited.discard(assignment.site.id)
        assignment.site.missed += 1
        self._log("overdue", site=assignment.site.id, kind=assignment.task.kind, reason=reason)
