from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from fedcore.aggregation import Aggregate, Aggregator, Update, Wrapping
from fedcore.errors import Refused
from fedcore.selection.candidates import Candidates
from fedcore.selection.draws import Random
from fedcore.selection.pacer import Pacer
from fedcore.selection.selector import SELECTORS
from fedcore.selection.site import Site

EVERYONE = -1


@SELECTORS.register("fedat")
@dataclass(kw_only=True)
class FedAt(Pacer):
    """FedAT: tiers of speed train in sync, each at its own pace (Chai et al. 2021).
    For distinct kinds of device."""

    tiers: Annotated[int, Field(ge=1, le=100)] = 5

    def __post_init__(self) -> None:
        self.cohorts: dict[int, set[str]] = {}  # by tier, the fastest first
        self.finished = EVERYONE

    def around(self, rule: Aggregator) -> Aggregator:
        if rule.minimum > 1:
            raise Refused(
                f"--selector fedat aggregates each tier alone, which may have under {rule.minimum} sites.",
                {"aggregator": "median"},
            )
        return _Mirroring(rule, self)

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        """A first round of all sites times them. A site that joins later goes in the slowest tier."""
        self.cohorts = {tier: ids for tier, ids in self.cohorts.items() if any(map(self.is_out, ids))}
        if EVERYONE in self.cohorts:
            return []
        if "is_timed" not in self.state:
            self.cohorts[EVERYONE] = set(candidates.ids)
            return list(candidates)
        numbers, most = candidates.numbers, min(self.tiers, self.job.per_round)
        if "tier" not in self.state:
            tiers = self.by_site("tier", most - 1, numbers)
            for tier, places in enumerate(np.array_split(candidates.seconds().argsort(kind="stable"), most)):
                tiers[numbers[places]] = tier
        tiers, chosen = self.by_site("tier", most - 1, numbers)[numbers], []
        for tier in sorted(set(range(most)) - self.cohorts.keys()):
            if len(free := np.flatnonzero(tiers == tier)):
                is_limited = self.job.per_round < self.job.clients and self.job.per_round // most < len(free)
                cohort = candidates.at(
                    random.choice(free, self.job.per_round // most, False) if is_limited else free
                )
                self.cohorts[tier] = {site.id for site in cohort}
                chosen += cohort
        return chosen

    def due(self) -> Sequence[str]:
        for tier, ids in self.cohorts.items():
            if not any(site_id in ids for site_id in self.training) and (
                done := [site_id for site_id in self.waiting if site_id in ids]
            ):
                self.finished = tier
                return done
        return []

    def learn(self, sites: Sequence[Site]) -> None:
        self.remember(is_timed=1)


class _Mirroring(Wrapping):
    """The mean of the tiers' latest models. The slowest counts by the fastest's rounds, and so on.

    A tier that has no site at work is left out, or its old model would come to outweigh the rest.
    """

    def __init__(self, rule: Aggregator, pacer: FedAt) -> None:
        super().__init__(rule)
        self._pacer = pacer

    def add(self, update: Update) -> None:
        self._start = update.start  # one for the whole cohort
        super().add(update)

    def result(self) -> Aggregate:
        result, finished, weights = super().result(), self._pacer.finished, self.overview.weights
        assert self._start is not None
        model = self.state[f"model/{finished}"] = self._start + result.delta
        if finished != EVERYONE:
            self.remember(**{f"count/{finished}": self.recall(f"count/{finished}", 0) + 1})
            tiers = sorted(self._pacer.cohorts)
            counts = [self.recall(f"count/{tier}", 0) for tier in reversed(tiers)]
            model = torch.zeros_like(weights)
            for tier, count in zip(tiers, counts, strict=True):
                own = self.state.get(f"model/{tier}", self.state[f"model/{EVERYONE}"])
                model.add_(own, alpha=count / sum(counts))
        return replace(result, delta=model - weights, shares={})
