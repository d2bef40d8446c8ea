"""The default without a barrier. docs/asynchrony.md gives the reasons."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from fedcore.aggregation.base import Aggregate, Overview, Update
from fedcore.aggregation.cache import Cache
from fedcore.aggregation.mean import Deferring
from fedcore.aggregation.rule import AGGREGATORS
from fedcore.defaults import usual_buffer
from fedcore.pieces import Share, Stateful

MOST_CACHED_BYTES = 4 * 2**30
MOST_TURNS_APART = 4  # rounds between a site's turns, beyond which its last update is too old to stand for it
OLDEST_SHARE, OLDEST_ROUNDS = 1 / 3, 10  # of the run: a cached update stays for the longer of the two
LONGEST_CYCLE = 30  # times the usual one, so that one long outage cannot stall the rest
IN_FLIGHT = 2  # buffers that may be under way before updates count for less; more makes training oscillate


@AGGREGATORS.register("fair")
@dataclass(kw_only=True)
class Fair(Deferring):
    """Favours fresh updates at first, and then gives each site its due weight, however slow it is (ours)."""

    keeps_sites = True

    by: Share = 0.5  # the share of the run after which the correction is whole
    pull: Share = 0.3  # how much of the model's movement since is taken off a cached update

    def __post_init__(self) -> None:
        self._updates, self._statistics = Cache(), Cache()

    @property
    def parts(self) -> dict[str, Stateful]:
        return {"aggregator": self, "updates": self._updates, "statistics": self._statistics}

    def attach(self, overview: Overview) -> None:
        super().attach(overview)
        job = overview.job
        fits = job.clients * overview.weights.nbytes <= MOST_CACHED_BYTES
        self._caches = fits and job.clients <= MOST_TURNS_APART * job.per_round
        self._oldest = max(OLDEST_ROUNDS, OLDEST_SHARE * job.rounds) * job.per_round
        # In async, each update is a part of what a buffer would have held.
        self._part = 1 / min(job.per_round, usual_buffer(job.per_round)) if job.mode == "async" else 1
        self._swept_in = -1

    @property
    def _correction(self) -> float:
        return min(1, self.overview.rounds / self.overview.job.rounds / self.by) if self.by else 1

    @property
    def _arrivals(self) -> float:
        """Updates in each version."""
        return self.overview.updates / self.overview.version if self.overview.version else 1

    def add(self, update: Update) -> None:
        # As weights fall with 1 / staleness, what is in flight weighs the same however many sites train.
        turns = (update.staleness + 1) * self._part
        weight = min(self._part, update.discount * (self._part * min(1, IN_FLIGHT / turns)) ** 0.5)
        if self._caches:
            super().add(update)
        else:
            weight += self._correction * (self._rarity(update) * update.decay - weight)
        self.fold(replace(update, discount=weight), update.examples)

    def _cache(self, update: Update) -> None:
        assert update.start is not None
        age = update.staleness * self._arrivals
        rows = update.examples * (update.discount if age > self._oldest else 1)
        self._updates.put(
            update.site, (update.start * self.pull).add_(update.delta, alpha=update.decay), rows
        )
        if len(update.statistics):
            self._statistics.put(update.site, update.statistics.clone(), rows)
        self.remember(**{f"began/{update.site}": self.overview.updates - age})

    def _rarity(self, update: Update) -> float:
        """A weight in proportion to the time from one of the site's updates to the next."""
        view, sites = self.overview, max(1, len(self.overview.rows))
        at_once, size = min(sites, view.job.per_round), update.examples * sites / max(1, view.all_rows)
        busy = min(self._arrivals * (update.staleness + 1), LONGEST_CYCLE * sites)
        cycle = (busy + sites - at_once) / sites
        # What is in flight must weigh no more than it would at equal speeds, or it would overshoot.
        self.remember(busy=self.recall("busy", 0) + busy, mass=self.recall("mass", 0) + busy * cycle)
        mean_cycle = max(1, self.recall("mass", 0) / self.recall("busy", 1))
        damping = min(1, IN_FLIGHT * self._arrivals / self._part / at_once)
        weight: float = cycle / mean_cycle * damping
        return weight if view.job.mode != "async" else min(1, weight * size * self._part)

    def result(self) -> Aggregate:
        result = super().result()
        if not self._caches:
            return result
        for update in self.held:
            self._cache(update)
        anchor, correction = self.pull * self.overview.weights, self._correction
        result.delta.lerp_(self._updates.mean(anchor).sub_(anchor).mul_(self._part), correction)
        if len(result.statistics):
            result.statistics.lerp_(self._statistics.mean(result.statistics), correction)
        self._sweep(result.shares if self._swept_in == self.overview.rounds else self._updates.sites)
        return result

    def _sweep(self, sites: Iterable[str]) -> None:
        """An old update holds the model back near where it began, so a stopped site's must not stay."""
        view, self._swept_in = self.overview, self.overview.rounds
        for site in sites:
            if site not in view.rows or view.updates - self.recall(f"began/{site}", 0) > self._oldest:
                self._updates.drop(site)
                self._statistics.drop(site)
