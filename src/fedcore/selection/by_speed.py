"""Selectors that keep slow sites from holding up a round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from fedcore.pieces import Positive, Share
from fedcore.selection.candidates import Candidates, Floats, Places, median_of
from fedcore.selection.draws import Random
from fedcore.selection.selector import SELECTORS, Selector
from fedcore.selection.site import Site


@dataclass(kw_only=True)
class WithinDeadline(Selector):
    modes = ("sync",)

    seconds: Positive | None = None  # by default --deadline, or else twice the median task
    polled: Share = 0.1  # of the sites, and at least twice the cohort

    def pool(self, candidates: Candidates, count: int, random: Random) -> tuple[Places, float]:
        """The sites that are considered, and the deadline."""
        size = min(len(candidates), max(2 * count, math.ceil(self.polled * len(candidates))))
        deadline = self.seconds or self.job.deadline or 2 * float(np.median(candidates.seconds()))
        return random.choice(len(candidates), size, replace=False), deadline


@SELECTORS.register("fedcs")
@dataclass(kw_only=True)
class FedCs(WithinDeadline):
    """FedCS: as many as fit in a deadline (Nishio and Yonetani 2019). If slow sites can be spared."""

    shared_link: bool = True  # uploads take turns, as in the paper

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        pool, deadline = self.pool(candidates, count, random)
        computing, link = candidates.compute_seconds()[pool], candidates.transfer_seconds()[pool] / 2
        return candidates.at(pool[self.fitting(computing, link, deadline)])

    def fitting(self, computing: Floats, link: Floats, deadline: float) -> Places:
        """`link` is one way. If nobody fits, the quickest goes alone."""
        alone = computing + 2 * link
        if not self.shared_link or not link.any() or alone.min() >= deadline:
            return np.flatnonzero((alone < deadline) | (alone == alone.min()))
        chosen: list[int] = []
        computing, download, uploaded = computing.copy(), 0.0, 0.0
        while True:
            ends = np.maximum(download, link) + np.maximum(uploaded, computing) + link
            if ends[best := int(ends.argmin())] >= deadline:
                return np.array(chosen)
            download, uploaded = max(download, link[best]), max(uploaded, computing[best]) + link[best]
            computing[best] = np.inf
            chosen.append(best)


@SELECTORS.register("tifl")
@dataclass(kw_only=True)
class Tifl(Selector):
    """TiFL: each cohort from one tier of speed (Chai et al. 2020). Shorter rounds, with nobody left out."""

    reads_reports = True

    modes = ("sync",)

    tiers: PositiveInt = 5
    interval: PositiveInt = 10  # rounds between looks at the score

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        if candidates.round == 1 and "profiled" not in self.state:
            self.remember(profiled=1)
            return list(candidates)
        tiers = np.array_split(
            np.argsort(candidates.seconds(), kind="stable"), min(self.tiers, len(candidates) // count)
        )
        # Credits halve from each tier to the next slower one, and together cover the run twice.
        spent = self.by_site("spent", 0, np.arange(self.tiers))
        shares = 0.5 ** np.arange(len(tiers))
        has_credit = spent[: len(tiers)] < 2 * self.job.rounds * shares / shares.sum()
        odds = self.by_site("odds", 1, np.arange(self.tiers))[: len(tiers)]
        if self.recall("stalled", 0):
            scores = candidates.column("score")
            odds[:] = self.odds_for(np.array([median_of(scores[tier], 0) for tier in tiers]), has_credit)
            self.remember(stalled=0)
        chances = odds * has_credit if (odds * has_credit).any() else np.ones(len(tiers))
        tier = random.choice(len(tiers), p=chances / chances.sum())
        spent[tier] += 1
        return candidates.at(random.choice(tiers[tier], count, replace=False))

    @staticmethod
    def odds_for(scores: Floats, has_credit: NDArray[np.bool_]) -> Floats:
        """m for the worst of the m tiers with credit, down to 1 for the best."""
        odds, order = np.zeros(len(scores)), np.flatnonzero(has_credit)
        odds[order[np.argsort(scores[order], kind="stable")]] = np.arange(len(order), 0, -1)
        return odds

    def end_round(self, number: int, score: float | None) -> None:
        if number % self.interval == 0 and score is not None:
            self.remember(stalled=score <= self.recall("score", -math.inf), score=score)
