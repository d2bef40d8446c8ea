"""Every site that has joined, and what follows from comparing them."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from fedcore.errors import BadUpdate
from fedcore.job import Job
from fedcore.messages import Reply
from fedcore.selection import Site

ALWAYS_CREDIBLE_ROWS = 10**6
NEVER_CREDIBLE_ROWS = 10**11
CREDIBLE_MULTIPLE = 1000
TIMED = 100  # the typical site is the median of the last this many to answer


def most_held_out(examples: int) -> int:
    """A file's own split, or thinning its training rows, can leave a site with more test rows than those."""
    return 100 * max(examples, 1)


class Roster:
    def __init__(self, job: Job, names: Sequence[str], sites: Iterable[Site] = ()) -> None:
        self._job = job
        self._meant_for = {name: share for share, name in enumerate(names)}
        self.sites = {site.id: site for site in sites}
        self._holders = Counter(site.share for site in self.sites.values())
        self._numbers = itertools.count(max((site.number for site in self.sites.values()), default=-1) + 1)
        self.quarantined = {site.id for site in self.sites.values() if site.quarantined_until}
        self.retired: set[str] = set()  # their privacy budgets are used up
        self._unused = 0  # no share before this one is without a holder
        self.members = {site.id for site in self.sites.values() if site.joined and not site.left}
        self.unspent = set(self.members)  # less the retired; kept, since `active` is read for every task
        self.changes = 0  # to `members`
        self._timed = {site.id: site for site in self.sites.values() if site.seconds is not None}

    def enrol(self, site_id: str) -> Site:
        """A site takes the share of its name or number if that is free, or else the first least used."""
        if site_id not in self.sites:
            shares = range(self._job.clients)
            share = (int(site_id) - 1) % len(shares) if site_id.isdecimal() else 0
            share = self._meant_for.get(site_id, share)
            if self._holders[share]:
                while self._unused < len(shares) and self._holders[self._unused]:
                    self._unused += 1
                share = self._unused if self._unused in shares else min(shares, key=self._holders.__getitem__)
            self._holders[share] += 1
            self.sites[site_id] = Site(site_id, share, next(self._numbers))
        return self.sites[site_id]

    def forget(self, site_id: str) -> None:
        share = self.sites.pop(site_id).share
        self._holders[share] -= 1
        self._unused = min(self._unused, share)
        self.members.discard(site_id)
        self.unspent.discard(site_id)
        self.changes += 1

    @property
    def active(self) -> int:
        """How many members may be chosen."""
        return len(self.unspent) - len(self.quarantined & self.unspent)

    def retire(self, site_ids: Sequence[str]) -> None:
        self.retired.update(site_ids)
        self.unspent.difference_update(site_ids)

    def set_left(self, site: Site, left: bool) -> None:
        site.left = left
        (self.members.add if site.joined and not left else self.members.discard)(site.id)
        is_unspent = site.id in self.members and site.id not in self.retired
        (self.unspent.add if is_unspent else self.unspent.discard)(site.id)
        self.changes += 1

    def credible_rows(self, site: Site) -> int:
        """What a site says on joining has not been checked, as an update's count has."""
        limit = NEVER_CREDIBLE_ROWS if site.updates else self._job.max_examples or ALWAYS_CREDIBLE_ROWS
        return site.examples if 0 < site.examples <= limit else 1

    def timed(self, site: Site, seconds: float, reply: Reply) -> None:
        site.seconds, site.transfer_seconds, site.work = seconds, max(0, seconds - reply.seconds), reply.work
        self._timed.pop(site.id, None)
        self._timed[site.id] = site
        if len(self._timed) > TIMED:
            del self._timed[next(iter(self._timed))]

    def check_examples(self, examples: int) -> None:
        """A count decides a site's weight, so one that would make a single site the model needs consent."""
        if examples <= 0:
            raise BadUpdate(f"it reports {examples} rows, and a site needs at least 1")
        limit = self._job.max_examples or ALWAYS_CREDIBLE_ROWS
        if examples > limit and not self._job.max_examples:
            counts = [site.examples for site in self.sites.values() if site.examples > 0] or [examples]
            credible = CREDIBLE_MULTIPLE * statistics.median_low(counts) * len(counts)
            limit = min(max(limit, credible), NEVER_CREDIBLE_ROWS)
        if examples > limit:
            raise BadUpdate(
                f"it claims {examples:,} rows, over the limit of {limit:,}; "
                "if that is true, restart the server with a higher --max-examples"
            )

    def expected_seconds(self) -> Callable[[Site], float]:
        """How long each site should take: as last time, or as a typical site would on as many rows.

        Until some site has answered, nothing says how long a task is, so the guess is generous.
        """
        timed = self._timed.values()
        if not timed:
            return lambda _: 5 * self._job.patience
        seconds = statistics.median_low(site.seconds or 0 for site in timed)
        rows = max(1, statistics.median_low(site.examples for site in timed))
        return lambda site: max(seconds, site.seconds or seconds * min(site.examples / rows, 100))
