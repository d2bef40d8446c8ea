import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcore.messages import MOST_WORK
from fedcore.pieces import Positive
from fedcore.selection.candidates import Candidates, Floats, filled
from fedcore.selection.draws import Random
from fedcore.selection.selector import SELECTORS, Selector
from fedcore.selection.site import Site


@SELECTORS.register("stackelberg")
@dataclass(kw_only=True)
class Stackelberg(Selector):
    """Sites work as hard as a reward makes it pay (ours, after Khan et al. 2020). For paid sites."""

    gain: Positive = 4.0  # what effort is worth to the server, for each place in the cohort
    epochs: Positive = 2.0  # that bring a site's error down by the factor e

    def reward(self, costs: Floats) -> float:
        """The server's best rate, given that a site of cost c then leaves an error of c / rate."""
        costs, worth = np.sort(costs), self.gain * self.job.per_round
        rates = np.geomspace(costs[0] * 1.001, max(worth, 2 * costs[0]), 2000)
        joining = np.searchsorted(costs, rates)
        efforts = joining - np.cumsum(costs)[joining - 1] / rates
        return float(rates[np.argmax(worth * np.log1p(efforts) - rates * efforts)])

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        seconds = candidates.compute_seconds().clip(min=1e-12)
        invited = random.choice(
            len(candidates), min(len(candidates), max(count, self.job.per_round)), replace=False
        )
        costs = filled(candidates.column("cost"), seconds / np.median(seconds))[invited].clip(min=1e-6)
        rate = self.reward(costs)
        joining = np.flatnonzero(costs < rate)[:count]
        chosen, errors = candidates.at(invited[joining]), costs[joining] / rate
        self._epochs = {
            site.id: math.ceil(-self.epochs * math.log(e)) for site, e in zip(chosen, errors, strict=True)
        }
        self.remember(paid=self.recall("paid", 0) + rate * float((1 - errors).sum()))
        return chosen

    def terms(self, site: Site) -> Mapping[str, Any]:
        return {"work": min(MOST_WORK, self._epochs[site.id] / self.job.epochs)}

    def details(self) -> dict[str, float]:
        return {"rewards_offered": self.recall("paid", 0)}
