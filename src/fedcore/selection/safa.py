import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from fedcore.aggregation import Aggregate, Aggregator
from fedcore.aggregation.cache import Averaging
from fedcore.pieces import Positive
from fedcore.selection.candidates import Candidates
from fedcore.selection.chance import Full
from fedcore.selection.draws import Random
from fedcore.selection.pacer import Pacer
from fedcore.selection.selector import SELECTORS
from fedcore.selection.site import Site


@SELECTORS.register("safa")
@dataclass(kw_only=True)
class Safa(Pacer, Full):
    """SAFA: all train, and the first that were not picked last time are picked (Wu et al. 2021).
    For devices that often crash."""

    fraction: Annotated[float, Field(gt=0, le=1)] = 0.3
    seconds: Positive | None = None  # after which a round closes with whoever has arrived

    def __post_init__(self) -> None:
        self._fresh: list[Site] = []  # in order of arrival
        self._repeats: list[Site] = []
        self._closes_at = math.inf
        self.picked: set[str] = set()
        self.overdue: list[Site] = []

    def around(self, rule: Aggregator) -> Aggregator:
        self.require_plain_mean(rule)
        return _Bypassing(self)

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        self._closes_at = min(self._closes_at, self.now + (self.seconds or math.inf))
        return list(candidates)

    def arrived(self, site: Site) -> None:
        was_picked = self.by_site("picked", 0, np.array([site.number]))[site.number]
        (self._repeats if was_picked else self._fresh).append(site)

    def restarted(self, site: Site) -> None:
        self.overdue.append(site)

    def wakes_at(self) -> float:
        return self._closes_at if self.waiting else math.inf

    def due(self) -> Sequence[str]:
        quota = math.ceil(self.fraction * self.job.clients - 1e-9)
        if not self.waiting or (len(self._fresh) < quota and self.training and self.now < self._closes_at):
            return []
        picked = (self._fresh + self._repeats)[:quota]
        flags = self.by_site("picked", 0, numbers := np.array([site.number for site in picked]))
        flags[:] = 0
        flags[numbers] = 1
        self.picked, self._fresh, self._repeats = {site.id for site in picked}, [], []
        self._closes_at = math.inf
        return list(self.waiting)


class _Bypassing(Averaging):
    """The models that were not picked enter the cache after the mean, and so count from the next round."""

    def __init__(self, pacer: Safa) -> None:
        super().__init__()
        self._pacer = pacer

    def result(self) -> Aggregate:
        while self._pacer.overdue:
            site = self._pacer.overdue.pop()
            self.cache.put(site.id, self.overview.weights.clone(), self.overview.rows.get(site.id, 1))
        self._write(picked=True)
        delta = self.towards_mean()
        self._write(picked=False)
        return replace(super().result(), delta=delta, shares={})

    def _write(self, *, picked: bool) -> None:
        for update in self.held:
            if (update.site in self._pacer.picked) == picked:
                self.fold(update, update.examples)
                self.cache.put(update.site, update.model, update.examples)
