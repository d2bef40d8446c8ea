"""Who is here: sites joining, dropping out, coming back and leaving."""

from collections.abc import Callable

from fedcore.job import Job
from fedcore.messages import Ready, Welcome
from fedcore.programs.origin import Origin
from fedcore.programs.port import Port
from fedcore.programs.roster import Roster

Log = Callable[..., None]


class Attendance:
    def __init__(self, port: Port, log: Log, roster: Roster, origin: Origin, job: Job, run: str) -> None:
        self._port = port
        self._log = log
        self._roster = roster
        self._origin = origin
        self._job = job
        self._run = run
        self.started = False
        self.joins = 0
        # Ready sites in order of arrival, with the digest of the frozen weights that each has.
        self.online: dict[str, str] = {}
        # Sites that dropped, with the time until which we count on their return.
        self.excused: dict[str, float] = {}

    def is_present(self, site_id: str) -> bool:
        return site_id in self.online or site_id in self.excused

    def connected(self, site_id: str) -> None:
        share = self._roster.enrol(site_id).share
        self._port.send(site_id, Welcome(run=self._run, job=self._job, share=share))

    def ready(self, site_id: str, ready: Ready) -> bool:
        """Admit the site, if its model is the federation's."""
        if problem := self._origin.objection(ready.entries):
            self.refuse(site_id, problem)
            return False
        site = self._roster.sites[site_id]
        self.online[site_id] = ready.frozen_digest
        self.excused.pop(site_id, None)
        self.joins += 1
        self._log("joined", site=site_id, examples=ready.examples, updates=site.updates, again=site.joined)
        site.examples, site.joined, site.left = ready.examples, True, False
        return True

    def refuse(self, site_id: str, reason: str) -> None:
        self._log("refused", site=site_id, reason=reason)
        self._port.refuse(site_id, reason)
        self._remove(site_id)

    def dropped(self, site_id: str, reason: str, *, for_good: bool) -> None:
        if site_id in self.online:
            self._log("left" if for_good else "dropped", site=site_id, reason=reason)
            del self.online[site_id]
            self.excused[site_id] = self._port.now() + self._job.patience / 3
        site = self._roster.sites[site_id]
        site.left |= for_good
        if for_good or not (self.started and site.joined):
            self._remove(site_id)
        if not (self.started and site.joined):
            self._roster.forget(site_id)

    def said_goodbye(self, site_id: str, error: str | None, *, finished: bool) -> None:
        if not finished:
            self._log("left", site=site_id, reason=error or "it said goodbye", failed=error is not None)
        self._roster.sites[site_id].left = error is None
        self._remove(site_id)

    def _remove(self, site_id: str) -> None:
        self.online.pop(site_id, None)
        self.excused.pop(site_id, None)
        if not self.online:
            self._origin.reopen()
