"""Selectors that also decide which updates are aggregated together, and when."""

import math
from abc import abstractmethod
from collections.abc import Collection, Sequence

from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.selection.selector import Selector
from fedcore.selection.site import Site


class Pacer(Selector):
    """An update waits, and its site with it, until it is `due`. `choose` may return any number of sites.

    Waiting updates and tasks in flight do not outlive the server, so groups need not be checkpointed.
    """

    may_choose_none = True

    modes = ("semi-async",)

    # The server keeps these up to date.
    now: float
    training: Collection[str]
    waiting: Collection[str]

    def check(self, job: Job) -> None:
        super().check(job)
        if job.buffer or job.deadline or job.quorum:
            raise Refused(
                f"--selector {job.selector} decides itself when to aggregate. "
                "Leave out --buffer, --deadline and --quorum."
            )

    def _why_not(self, mode: str) -> str:
        return f"aggregates groups of sites at their own pace, which --mode {mode} does not do"

    @abstractmethod
    def due(self) -> Sequence[str]:
        """The waiting sites whose updates are to be aggregated now, if any. Called after every event."""

    def wakes_at(self) -> float:
        """When to ask again if nothing happens."""
        return math.inf

    def arrived(self, site: Site) -> None:
        """Its update has begun to wait."""

    def restarted(self, site: Site) -> None:
        """Its task has been taken back, being over --max-staleness."""

    def is_out(self, site_id: str) -> bool:
        return site_id in self.training or site_id in self.waiting
