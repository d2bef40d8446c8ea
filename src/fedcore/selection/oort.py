"""Oort, and PyramidFL on top of it. Their constants are those of the authors' code."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.pieces import NonNegative, Share
from fedcore.selection.candidates import COLUMNS, Candidates, Floats, filled
from fedcore.selection.draws import Random, highest, in_proportion, part_of, topped_up
from fedcore.selection.selector import SELECTORS, Selector
from fedcore.selection.site import Site

EXPLORATION, EXPLORATION_DECAY, LEAST_EXPLORATION = 0.9, 0.95, 0.2
UTILITY_QUANTILE = 0.98
PACER_ROUNDS, PACER_STEP = 20, 5
MOST_WORK = 11


@SELECTORS.register("oort")
@dataclass(kw_only=True)
class Oort(Selector):
    """By loss and speed, with exploration and a pacer (Lai et al. 2021). For many unequal devices."""

    reads_reports = True

    alpha: NonNegative = 2.0  # how hard a site is punished for being slower than is preferred
    cut_off: Share = 0.7
    percentile: NonNegative = 10.0  # of the durations, that is preferred at first

    def scores(self, candidates: Candidates) -> tuple[Floats, Floats]:
        """Of the sites that have been tried, and of those that have not. The others' are NaN."""
        sizes, seconds, last = (
            candidates.column("examples"),
            candidates.seconds(),
            candidates.column("last_round"),
        )
        preferred = np.percentile(seconds, min(100, self.recall("percentile", self.percentile)))
        penalties, tried = np.minimum(1, preferred / seconds) ** self.alpha, last > 0
        utilities = np.where(tried, sizes * filled(candidates.column("loss_rms"), 0), np.nan)
        if tried.any():
            known = utilities[tried]
            capped = np.minimum(utilities, np.quantile(known, UTILITY_QUANTILE, method="higher"))
            utilities = (capped - known.min()) / max(np.ptp(known), 1e-4)
        bonuses = np.sqrt(0.1 * math.log(candidates.round) / np.maximum(last, 1))
        return (utilities + bonuses) * penalties, np.where(tried, np.nan, sizes * penalties)

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        tried, untried = self.scores(candidates)
        known, unknown = np.flatnonzero(~np.isnan(tried)), np.flatnonzero(~np.isnan(untried))
        exploration = max(LEAST_EXPLORATION, EXPLORATION * EXPLORATION_DECAY ** (candidates.round - 1))
        exploited = min(len(known), max(part_of(count, 1 - exploration, random), count - len(unknown)))
        if exploited:
            # Where sites are chosen one at a time, the cut-off is still that of a whole cohort.
            rank = max(exploited, int((1 - exploration) * self.job.per_round))
            known = known[
                tried[known] >= self.cut_off * tried[known[highest(tried[known], rank, random)]].min()
            ]
        places = np.append(
            known[in_proportion(tried[known], exploited, random)],
            unknown[in_proportion(untried[unknown], count - exploited, random)],
        )
        return candidates.at(topped_up(places, count, len(candidates), random))

    def learn(self, sites: Sequence[Site]) -> None:
        utilities = np.nan_to_num([site.examples * COLUMNS["loss_rms"](site) for site in sites]).clip(0, 1e30)
        self.remember(utility=self.recall("utility", 0) + float(utilities.sum()))

    def end_round(self, number: int, score: float | None) -> None:
        if number < self.recall("paced_at", 0) + PACER_ROUNDS:
            return
        now, earlier = self.recall("utility", 0), self.recall("earlier_utility", math.nan)
        step = (abs(now - earlier) <= 0.1 * earlier) - (abs(now - earlier) >= 5 * earlier > 0)
        percentile = np.clip(self.recall("percentile", self.percentile) + PACER_STEP * step, PACER_STEP, 100)
        self.remember(percentile=percentile, earlier_utility=now, utility=0, paced_at=number)


@SELECTORS.register("pyramid")
@dataclass(kw_only=True)
class Pyramid(Oort):
    """PyramidFL: Oort, with more steps if fast, and thinner uploads (Li et al. 2022). For thin links."""

    modes = ("sync",)
    reads_lengths = True

    least_dropped: Share = 0.1
    most_dropped: Share = 0.6
    beta: Share = 1.0  # the share of its idle time that a site fills

    def check(self, job: Job) -> None:
        super().check(job)
        if job.codec or job.split:
            raise Refused(
                "--selector pyramid thins uploads itself, in place of a codec.", {"selector": "oort"}
            )

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        chosen = super().choose(candidates, count, random)
        known = [site for site in chosen if site.compute_seconds and "length" in site.metrics]
        known.sort(key=lambda site: -site.metrics["length"] * site.examples * site.work)
        dropped = {
            site.id: self.least_dropped + rank * (self.most_dropped - self.least_dropped) / len(chosen)
            for rank, site in enumerate(known)
        }
        computing = {site.id: site.compute_seconds or 0 for site in known}
        seconds = {site.id: computing[site.id] + site.transfer_seconds for site in known}
        slowest = max(seconds.values(), default=0)
        self._terms = {
            name: {
                "work": min(MOST_WORK, 1 + self.beta * (slowest - seconds[name]) / computing[name]),
                "kept": max(1 - dropped[name], 1e-6),
            }
            for name in seconds
        }
        return chosen

    def terms(self, site: Site) -> Mapping[str, Any]:
        return self._terms.get(site.id, {})
