"""Telling the operator whom a run is waiting for."""

from fedcore.programs.run import Run


class Watch:
    """Speaks when the run is stuck, and at doubling intervals while nothing arrives."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.heard()

    def heard(self) -> None:
        self._interval = self._run.job.patience
        self.next_notice = self._run.port.now() + self._interval
        self._said_stuck = False

    def check(self, quorum: int, answered: int) -> None:
        run, now = self._run, self._run.port.now()
        stuck = not run.dispatcher.awaited
        if now < self.next_notice and (self._said_stuck or not stuck):
            return
        self._said_stuck = stuck
        self._interval *= 2
        self.next_notice = now + self._interval
        online, dispatcher = run.attendance.online, run.dispatcher
        busy = dispatcher.assignments.keys() & online.keys()
        run.log(
            "waiting",
            needed=quorum - answered if stuck else 0,
            lowerable=quorum > run.plan.aggregator.minimum,
            training=sorted(busy & dispatcher.awaited),
            silent=sorted(busy - dispatcher.awaited),
            offline=sorted(site.id for site in run.roster.sites.values() if site.id not in online),
        )
