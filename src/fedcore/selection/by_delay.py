"""Selectors that draw at random, and set a site's work or rate by how slow it is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcore.messages import MOST_WORK
from fedcore.pieces import Positive
from fedcore.selection.candidates import Candidates
from fedcore.selection.chance import Uniform
from fedcore.selection.draws import Random
from fedcore.selection.selector import SELECTORS
from fedcore.selection.site import Site


@SELECTORS.register("semisync")
@dataclass(kw_only=True)
class SemiSync(Uniform):
    """SemiSync: every site trains for as long as the slowest needs for `epochs` (Stripelis et al. 2022).
    For silos whose idle time is free."""

    modes = ("sync",)

    epochs: Positive = 2.0

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        chosen = super().choose(candidates, count, random)
        slowest = max(site.compute_seconds or 0 for site in chosen)
        self._seconds = self.epochs * slowest / self.job.epochs
        return chosen

    def terms(self, site: Site) -> Mapping[str, Any]:
        """A site's first task is an ordinary one, which times it."""
        return {"work": min(MOST_WORK, self._seconds / site.compute_seconds)} if site.compute_seconds else {}


@SELECTORS.register("by-delay")
@dataclass(kw_only=True)
class ByDelay(Uniform):
    """ASO-Fed's step: the learning rate times the logarithm of a site's mean delay, if that is over 1."""

    unit: Positive = 1.0  # seconds

    def terms(self, site: Site) -> Mapping[str, Any]:
        seconds = self.by_site("seconds", 0, np.array([site.number]))[site.number]
        return {"rate": math.log(max(math.e, seconds / max(1, site.updates) / self.unit))}

    def learn(self, sites: Sequence[Site]) -> None:
        numbers = np.array([site.number for site in sites])
        self.by_site("seconds", 0, numbers)[numbers] += [site.seconds or 0 for site in sites]
