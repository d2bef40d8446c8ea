"""Who is here: sites joining, dropping out, coming back and leaving."""

from collections.abc import Callable, Iterable, Mapping

from fedcore.job import EXTERNAL
from fedcore.messages import Findings, Ready, Step, Turn, Welcome
from fedcore.preparation import Levels, Outline, Preparation, Question, Sums
from fedcore.programs.origin import Origin
from fedcore.programs.plan import Plan
from fedcore.programs.port import Port
from fedcore.programs.roster import Roster

Log = Callable[..., None]


class Attendance:
    def __init__(self, port: Port, log: Log, roster: Roster, origin: Origin, plan: Plan, run: str) -> None:
        self._port = port
        self._log = log
        self._roster = roster
        self._origin = origin
        self._job, self._fingerprint = plan.job, plan.fingerprint
        self._run = run
        self.started = False
        self.certificates: dict[str, bytes] = {}  # for the ledger
        self.latest: str | None = None  # the last site to be admitted, for whoever resets it
        # Ready sites in order of arrival, with the digest of the frozen weights that each has.
        self.online: dict[str, str] = {}
        # Sites that dropped, with the time until which we count on their return.
        self.excused: dict[str, float] = {}
        # Until the data's preparation is settled, sites are asked about their data instead of being admitted.
        self.preparation: Preparation | None = None
        self.outlines: dict[str, Outline] = {}
        self.findings: dict[str, Outline | Levels | Sums | Turn] = {}  # to the latest question
        self._questions = 0
        self._surveyed: dict[str, int] = {}  # with the number of the question that each was last asked

    def is_present(self, site_id: str) -> bool:
        return site_id in self.online or site_id in self.excused

    def connected(self, site_id: str) -> None:
        self._roster.enrol(site_id)
        if self.is_surveying:
            self._surveyed[site_id] = 0
        self._welcome(site_id, self.preparation, "outline" if self.is_surveying else None)

    @property
    def is_surveying(self) -> bool:
        return self.preparation is None and self._job.model != EXTERNAL

    def _welcome(
        self,
        site_id: str,
        preparation: Preparation | None,
        question: Question | None,
        step: Step | None = None,
    ) -> None:
        welcome = Welcome(
            run=self._run,
            job=self._job,
            share=self._roster.sites[site_id].share,
            fingerprint=self._fingerprint,
            preparation=preparation,
            question=question,
            number=self._surveyed.get(site_id, 0),
            step=step,
            again=bool(self._job.dp) and self.started and self._roster.sites[site_id].joined,
        )
        self._port.send(site_id, welcome)

    def ask(
        self,
        site_ids: Iterable[str],
        question: Question,
        draft: Preparation,
        steps: Mapping[str, Step] | None = None,
    ) -> None:
        self._questions += 1
        self.findings = {}
        for site_id in site_ids:
            self._surveyed[site_id] = self._questions
            self._welcome(site_id, draft, question, steps[site_id] if steps else None)

    def found(self, site_id: str, message: Findings) -> None:
        if message.number != self._surveyed.get(site_id):
            return  # it crossed a newer question on the way
        if message.number and message.number == self._questions:
            self.findings[site_id] = message.findings
        elif isinstance(message.findings, Outline) and site_id not in self.outlines:
            self.outlines[site_id] = message.findings
            self._log("outlined", site=site_id, rows=message.findings.rows, sites=len(self.outlines))

    def settle(self, preparation: Preparation) -> None:
        self.preparation, waiting = preparation, self._surveyed
        self.outlines, self.findings, self._surveyed = {}, {}, {}
        for site_id in waiting:
            self._welcome(site_id, preparation, None)

    def ready(self, site_id: str, ready: Ready) -> bool:
        """Admit the site, if its model is the federation's."""
        problem = "it has not described its data" if self.is_surveying else None
        if problem := problem or self._origin.objection(ready.entries):
            self.refuse(site_id, problem)
            return False
        site = self._roster.sites[site_id]
        self.online[site_id] = ready.frozen_digest
        self.excused.pop(site_id, None)
        self.latest = site_id
        if self._job.ledger:
            self.certificates[site_id] = ready.certificate
        self._log("joined", site=site_id, examples=ready.examples, updates=site.updates, again=site.joined)
        site.examples, site.joined = ready.examples, True
        site.resources, site.shares_rows = {str(k): v for k, v in ready.resources.items()}, ready.shares_rows
        self._roster.set_left(site, False)
        return True

    def refuse(self, site_id: str, reason: str) -> None:
        self._log("refused", site=site_id, reason=reason)
        self._port.refuse(site_id, reason)
        self._remove(site_id)

    def dropped(self, site_id: str, reason: str, *, for_good: bool) -> None:
        if site_id in self.outlines:
            self._log("dropped", site=site_id, reason=reason)
        if site_id in self.online:
            self._log("left" if for_good else "dropped", site=site_id, reason=reason)
            del self.online[site_id]
            self.excused[site_id] = self._port.now() + self._job.patience / 3
        site = self._roster.sites[site_id]
        self._roster.set_left(site, site.left or for_good)
        if for_good or not (self.started and site.joined):
            self._remove(site_id)
        if not (self.started and site.joined):
            self._roster.forget(site_id)

    def said_goodbye(self, site_id: str, error: str | None, *, finished: bool) -> None:
        if not finished:
            self._log("left", site=site_id, reason=error or "it said goodbye", failed=error is not None)
        self._roster.set_left(self._roster.sites[site_id], error is None)
        self._remove(site_id)

    def _remove(self, site_id: str) -> None:
        for held in (self.online, self.excused, self.outlines, self._surveyed):
            held.pop(site_id, None)
        if not self.online:
            self._origin.reopen()
