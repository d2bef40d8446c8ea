"""Rules that keep the latest model or update of every site."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from fedcore.aggregation.base import Aggregate, Update
from fedcore.aggregation.cache import Averaging, Caching
from fedcore.aggregation.rule import AGGREGATORS
from fedcore.messages import Validation
from fedcore.randomness import derive_seed

LEAST_SCORE = 1e-3  # so that the weights never all vanish


@AGGREGATORS.register("temporal")
class Temporal(Averaging):
    """The mean of every site's latest model, which fades by `base` each version (Chen, Sun and Jin 2020)."""

    def __init__(self, *, base: Annotated[float, Field(ge=1, le=100)] = round(math.e / 2, 4)) -> None:
        super().__init__()
        self._base = base

    def result(self) -> Aggregate:
        sent: Tensor | bool = False
        for update in self.held:
            self.fold(update, update.examples)
            self.cache.put(update.site, update.model, update.examples, only=update.entries)
            sent = sent | (True if update.entries is None else update.entries)
        delta = self.towards_mean(self._base ** -(self.overview.version + 1)) * sent
        self.cache.fade(1 / self._base)
        return replace(super().result(), delta=delta, shares={})


@AGGREGATORS.register("ca2fl")
class Ca2fl(Caching):
    """CA2FL: every site's last update, corrected by the new ones (Wang et al. 2024).
    Against the bias towards fast sites."""

    def result(self) -> Aggregate:
        sites = self.overview.rows
        usual = self.cache.sum / max(1, len(sites))
        for update in self.held:
            last = self.cache.get(update.site)
            self.fold(replace(update, delta=update.delta - (0 if last is None else last), discount=1), 1)
            self.cache.put(update.site, update.delta.clone(), 1)
        self.cache.keep_only(sites)
        result = super().result()
        result.delta.add_(usual)
        return result


@AGGREGATORS.register("dvw")
class Validated(Caching):
    """Each site's latest model, by its score on the sites' validation rows (Stripelis and Ambite 2020).
    It shows every site's model to the others."""

    is_judged = True

    def __init__(self, *, judges: PositiveInt = 20) -> None:
        super().__init__()
        self._most_judges = judges
        self._scores: dict[str, dict[str, Validation]] = {}  # by site and judge
        self._unseen: dict[str, set[str]] = {}  # the judges that have yet to score a site's latest model
        self._judges: list[str] = []

    def add(self, update: Update) -> None:
        """Into the cache at once, since it is scored before the result."""
        super().add(update)
        self.fold(update, 1)
        rows, seed = self.overview.rows, self.overview.job.seed
        if len(self._judges) < min(self._most_judges, len(rows)) or not rows.keys() >= set(self._judges):
            self._judges = sorted(rows, key=lambda site: derive_seed(seed, "judge", site))[
                : self._most_judges
            ]
        is_new = self.cache.get(update.site) is None
        self.cache.put(update.site, update.model, LEAST_SCORE if is_new else self.cache.weight(update.site))
        self._unseen[update.site] = set(self._judges)

    def unscored(self, idle: Collection[str]) -> Iterator[tuple[str, Tensor, list[str]]]:
        """A site, its model, and who should score it now. A judge that is training catches up afterwards."""
        for site in sorted(self._unseen):
            if (judges := sorted(filter(idle.__contains__, self._unseen[site]))) and (
                model := self.cache.get(site)
            ) is not None:
                self._unseen[site] -= set(judges)
                yield site, model, judges

    def scored(self, site: str, scores: dict[str, Validation]) -> None:
        self._scores[site] = self._scores.get(site, {}) | scores
        rows, correct = torch.tensor([(0, 0), *sorted(self._scores[site].values())], dtype=torch.float64).sum(
            0
        )
        if rows and (model := self.cache.get(site)) is not None:
            self.cache.put(site, model, max(LEAST_SCORE, float(correct / rows)))

    def result(self) -> Aggregate:
        self.held.clear()
        self.cache.keep_only(self.overview.rows)
        result, weights = super().result(), self.overview.weights
        shares = {
            site: float(self.cache.weight(site) / self.cache.total)
            for site in result.shares
            if self.cache.get(site) is not None
        }
        return replace(result, delta=self.cache.mean(weights) - weights, shares=shares)

    def reset(self) -> None:
        for update in self.held:  # their window was dropped
            self.cache.drop(update.site)
        super().reset()
