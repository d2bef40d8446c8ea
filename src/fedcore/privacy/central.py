"""The server's half of central privacy: the noisy mean, and the secret draw of a cohort."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedcore.aggregation import Aggregate, Aggregator, Update
from fedcore.aggregation.sums import RunningSum, length
from fedcore.keystream import Keystream
from fedcore.privacy.promises import Central, Scheme
from fedcore.selection import Candidates, Selector, Site
from fedcore.selection.draws import Random

LARGEST_BOUND = 1e6


class NoisyMean(Aggregator):
    """Every site counts alike, and the divisor is fixed, so no update can move the result by much."""

    def __init__(self, promise: Central, scheme: Scheme, cohort: int, seed: int | None) -> None:
        self.promise, self.scheme, self._cohort, self._seed = promise, scheme, cohort, seed
        # The paper's cohort / 20 would leave no budget for the updates where sites are few.
        self._count_noise = max(cohort / 20, 2 * scheme.multiplier) if promise.adapt else math.inf
        self.multiplier = (scheme.multiplier**-2 - (2 * self._count_noise) ** -2) ** -0.5
        self._sum: RunningSum | None = None
        self._balance, self._shares = 0.0, dict[str, float]()

    @property
    def bound(self) -> float:
        return self.recall("bound", self.promise.clip)

    def add(self, update: Update) -> None:
        excess = max(1.0, length(update.delta) / self.bound)
        self.add_sum(update.delta, update.discount / excess, 0.5 if excess == 1 else -0.5)
        self._shares[update.site] = 1 / self._cohort

    def add_sum(self, deltas: Tensor, weight: float, balance: float) -> None:
        """Of clipped updates. `balance` is half of those within the bound, less half of the others."""
        self._sum = self._sum or RunningSum(self.overview.model.trainable)
        self._sum.add(deltas, weight)
        self._balance += balance

    def result(self) -> Aggregate:
        weights, statistics, counters = self.overview.model
        noise = Keystream.of(self._seed, "central", self.overview.version)
        total = self._sum or RunningSum(weights)
        for block in total.blocks:
            block.add_(noise.normal(len(block)), alpha=self.multiplier * self.bound)
        if self.promise.adapt:
            within = 0.5 + (self._balance + self._count_noise * float(noise.normal(1))) / self._cohort
            # Where the share is mostly noise, the bound must move slowly or it would wander off.
            rate = self.promise.adapt * min(1, self._cohort / self._count_noise / 4)
            bound = self.bound * math.exp(-rate * (within - self.promise.quantile))
            self.remember(bound=min(bound, LARGEST_BOUND))
        return Aggregate(total.divided_by(self._cohort), statistics, counters, self._shares)

    def reset(self) -> None:
        self._sum, self._balance, self._shares = None, 0.0, {}


class Lottery(Selector):
    """Draws among all sites, here or not. Nobody stands in for an absent one, and a cohort may be empty."""

    may_choose_none = True

    def __init__(self, scheme: Scheme, seed: int | None) -> None:
        self._scheme, self._seed = scheme, seed

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        population = max(self.job.clients, len(candidates))
        coins = Keystream.of(self._seed, "lottery", candidates.round).uniform(population)
        if self._scheme.sampling == "poisson":
            places = (coins < self._scheme.rate).nonzero()[:, 0]
        else:
            places = torch.topk(coins, self.job.per_round).indices
        return candidates.at(places[places < len(candidates)].numpy())
