"""CSAFL. The outline is the paper's, and the details are ours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from fedcore.aggregation import STALENESS, Aggregator, Update
from fedcore.aggregation.clusters import Clarity, Grouped
from fedcore.aggregation.groups import CLEAR, Labels, Matrix, clear_groups, cosines
from fedcore.pieces import NonNegative
from fedcore.selection.candidates import Candidates
from fedcore.selection.draws import Random
from fedcore.selection.pacer import Pacer
from fedcore.selection.selector import SELECTORS
from fedcore.selection.site import Site

LEAST_SPREAD = 0.5  # of log latencies: standardising would blow up the jitter of equal devices


@SELECTORS.register("csafl")
@dataclass(kw_only=True)
class Csafl(Pacer):
    """CSAFL: groups of like direction and latency each train a model, asynchronously (Zhang et al. 2021)."""

    groups: Annotated[int, Field(ge=1, le=100)] | None = None  # by default as many as are clear
    beta: NonNegative = 0.1
    alpha: Annotated[float, Field(gt=0, le=1)] = 0.6
    limit: PositiveInt = 20
    warmup: NonNegativeInt = 10
    clarity: Clarity = CLEAR

    def __post_init__(self) -> None:
        self._began: dict[str, float] = {}  # its group's version when a site's task went out
        self.seconds: dict[str, float] = {}
        self.is_surveying = False
        self.rule = _AtTheirOwnPace(self)

    def around(self, rule: Aggregator) -> Aggregator:
        self.require_plain_mean(rule)
        return self.rule

    def staleness(self, site: str) -> int:
        return int(self.rule.version_for(site) - self._began.get(site, 0))

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        """Some rounds in sync come first. The last has every site, and shows their directions."""
        if not self.rule.has_groups:
            if self.training or self.waiting:
                return []
            self.is_surveying = candidates.round > min(self.warmup, self.job.rounds // 4)
            count = len(candidates) if self.is_surveying else count
        chosen = candidates.at(random.choice(len(candidates), count, replace=False))
        self._began |= {site.id: self.rule.version_for(site.id) for site in chosen}
        return chosen

    def arrived(self, site: Site) -> None:
        self.seconds[site.id] = site.seconds or 0

    def due(self) -> Sequence[str]:
        if not self.rule.has_groups:
            return [] if self.training else list(self.waiting)
        group_of = self.rule.group_of
        held_up = {group_of(site) for site in self.training if self.staleness(site) >= self.limit}
        for site in self.waiting:
            if group_of(site) not in held_up:
                return [other for other in self.waiting if group_of(other) == group_of(site)]
        return []

    def grouped(self, directions: Matrix, seconds: Sequence[float]) -> Labels:
        from scipy.spatial.distance import pdist, squareform
        from sklearn.cluster import KMeans

        logs = np.log(np.maximum(seconds, 1e-9))
        latency = self.beta * (logs - logs.mean()) / max(logs.std(), LEAST_SPREAD)
        pairs = pdist(np.column_stack([directions / len(logs) ** 0.5, latency]))
        distances = squareform(pairs)
        affinity = np.exp(-((distances / (np.median(pairs) or 1)) ** 2) / 2)
        scale = affinity.sum(axis=1) ** -0.5
        vectors = np.linalg.eigh(scale[:, None] * affinity * scale)[1]

        def divide(count: int) -> Labels:
            top = vectors[:, -count:] / np.linalg.norm(vectors[:, -count:], axis=1, keepdims=True).clip(1e-12)
            return np.asarray(KMeans(count, n_init=5, random_state=0).fit_predict(top), np.int64)

        if self.groups:
            return divide(min(self.groups, len(logs)))
        return clear_groups(1 - directions, divide, self.clarity)  # speed alone is no reason to learn apart


class _AtTheirOwnPace(Grouped):
    """One update is blended in as by FedAsync. Several, which have waited for a straggler, are averaged."""

    def __init__(self, pacer: Csafl) -> None:
        self._pacer = pacer

    @property
    def has_groups(self) -> bool:
        return "has_groups" in self.state

    def version_for(self, site: str) -> float:
        return self.recall(f"version/{self.group_of(site)}", 0)

    def merge(self, group: int, updates: Sequence[Update]) -> None:
        pacer, sites = self._pacer, [update.site for update in updates]
        if len(updates) > 1 or not self.has_groups:
            super().merge(group, updates)
        else:
            share = pacer.alpha * STALENESS.build(pacer.job.staleness)(pacer.staleness(sites[0]))
            (weights, statistics, _), (update,) = self.kept(group), updates
            self.keep(group, weights.lerp(update.model, share), statistics.lerp(update.statistics, share))
        if self.has_groups:
            self.remember(**{f"version/{group}": self.version_for(sites[0]) + 1})
        elif pacer.is_surveying:
            self.remember(has_groups=1)
            if len(sites) > 1:
                directions = cosines(update.delta for update in updates)
                self.divide(group, sites, pacer.grouped(directions, [pacer.seconds[site] for site in sites]))
