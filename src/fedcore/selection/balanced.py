"""Our own selector. It cuts a slow site's work short instead of leaving the site out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcore.pieces import NonNegative, Positive
from fedcore.selection.candidates import Candidates, filled, median_of
from fedcore.selection.draws import Random, by_logarithm
from fedcore.selection.selector import SELECTORS, Selector
from fedcore.selection.site import Site

FIRST_QUANTILE, LAST_QUANTILE = 0.3, 0.9
MOST_WORK = 2
FEWEST_TIMED = 3
LEAST_TRUST = 0.4  # a suspect that is never chosen is never convicted or cleared


@SELECTORS.register("balanced")
@dataclass(kw_only=True)
class Balanced(Selector):
    """Weighs loss, speed, trust and waiting, and limits a task's time (ours). For unequal devices."""

    usefulness: NonNegative = 0.5  # each is the power to which that factor counts
    speed: NonNegative = 1.0
    trust: NonNegative = 2.0
    fairness: NonNegative = 2.0
    pace: Positive = 1.0  # times the time that a task is given

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        computing, transfer = candidates.compute_seconds(), candidates.transfer_seconds()
        timed = ~np.isnan(candidates.column("compute"))
        self._seconds = self._limit(computing[timed], candidates.round)
        # What share of a task it would get done, in a round as long as the usual site's.
        allowed = (self._seconds or float(computing.max())) + 1e-12
        done = np.minimum(1, allowed / (computing + 1e-12))
        in_time = np.minimum(1, (allowed + np.median(transfer)) / (allowed + transfer)) ** 4
        losses = candidates.column("loss")
        usual = median_of(losses, 1) + 1e-12
        # Waiting counts without bound, so every trusted site gets a turn and has its speed measured again.
        waited = candidates.round - candidates.column("last_round")
        logarithms = (
            self.usefulness * np.log((filled(losses, 2 * usual) / usual).clip(0.5, 2))
            + self.speed * np.log(done * in_time)
            + self.trust * np.log(candidates.column("trust").clip(min=LEAST_TRUST))
            - self.trust * np.log1p(4 * candidates.column("rejected") / (candidates.column("turns") + 1))
            + self.fairness * np.log(waited + 0.5)
        )
        return candidates.at(by_logarithm(logarithms, count, random))

    def _limit(self, seconds: Any, round_number: int) -> float | None:
        """Early on, many short rounds gain most. Towards the end, nearly every site does its whole task."""
        if len(seconds) >= FEWEST_TIMED:
            quantile = np.interp(round_number / self.job.rounds, [0, 1], [FIRST_QUANTILE, LAST_QUANTILE])
            self.remember(seconds=self.pace * float(np.quantile(seconds, quantile)))
        return self.recall("seconds", 0) or None

    def terms(self, site: Site) -> Mapping[str, Any]:
        if self._seconds is None:
            return {}
        fits = self._seconds / site.compute_seconds if site.compute_seconds else 1
        return {"seconds": self._seconds, "work": float(np.clip(fits, 1, MOST_WORK))}
