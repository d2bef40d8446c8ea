"""Every site that has joined, and what follows from comparing them."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable

from fedcore.errors import BadUpdate
from fedcore.job import Job
from fedcore.selection import Site

ALWAYS_CREDIBLE_ROWS = 10**6
NEVER_CREDIBLE_ROWS = 10**11
CREDIBLE_MULTIPLE = 1000


def most_held_out(examples: int) -> int:
    """A file's own split, or thinning its training rows, can leave a site with more test rows than those."""
    return 100 * max(examples, 1)


class Roster:
    def __init__(self, job: Job, sites: Iterable[Site] = ()) -> None:
        self._job = job
        self.sites = {site.id: site for site in sites}
        self._holders = Counter(site.share for site in self.sites.values())

    def enrol(self, site_id: str) -> Site:
        """Site N takes share N if it is free. Any other takes the first of the least used."""
        if site_id not in self.sites:
            shares = range(self._job.clients)
            share = (int(site_id) - 1) % len(shares) if site_id.isdecimal() else 0
            if self._holders[share]:
                share = min(shares, key=self._holders.__getitem__)
            self._holders[share] += 1
            self.sites[site_id] = Site(site_id, share)
        return self.sites[site_id]

    def forget(self, site_id: str) -> None:
        self._holders[self.sites.pop(site_id).share] -= 1

    def members(self) -> list[Site]:
        return [site for site in self.sites.values() if site.joined and not site.left]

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
        timed = [site for site in self.sites.values() if site.seconds is not None]
        if not timed:
            return lambda _: 5 * self._job.patience
        seconds = statistics.median_low(site.seconds or 0 for site in timed)
        rows = max(1, statistics.median_low(site.examples for site in timed))
        return lambda site: max(seconds, site.seconds or seconds * min(site.examples / rows, 100))
