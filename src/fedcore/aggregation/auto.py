"""A defence that is not told how many attackers there are. docs/defences.md gives the reasons."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from fedcore.aggregation.base import Aggregate, Standing, Update
from fedcore.aggregation.blocks import squared_distances
from fedcore.aggregation.conduct import Charge, Conduct
from fedcore.aggregation.echoes import Echoes
from fedcore.aggregation.fronts import truncated
from fedcore.aggregation.rule import AGGREGATORS, CohortAggregator, with_median_buffers
from fedcore.aggregation.sums import WeightedMean, length
from fedcore.pieces import Positive, Stateful

Floats = NDArray[np.float64]

INFLATED = 0.2  # the share of the sites that, whatever rows they claim, get at most half the weight
ABSURD = 30  # times the usual length
GROWTH = 2  # of the usual length from one cohort to the next, at most: attackers may fill one by chance
CLEAR = 0.1  # a curvature that counts as one whole piece of evidence
COPY = 0.9999  # a cosine that independent training does not reach, unless all updates do
FEW_SITES, MOST_LATITUDE = 15, 4  # among few sites it is common for one alone to hold some kind of data


@AGGREGATORS.register("auto")
class Auto(CohortAggregator):
    """Keeps a reputation for each site, and quarantines offenders (ours). When you cannot say how many."""

    minimum = 3

    def __init__(self, *, clip: Positive = 1.2) -> None:
        super().__init__()
        self._clip, self._conduct, self._echoes = clip, Conduct(), Echoes()
        self._broken: set[str] = set()

    @property
    def parts(self) -> dict[str, Stateful]:
        return {"aggregator": self, "conduct": self._conduct, "echoes": self._echoes}

    def rejected(self, site: str) -> None:
        self._broken.add(site)

    def combine(self, updates: list[Update]) -> Aggregate:
        conduct, lengths = self._conduct, np.array([length(update.delta) for update in updates])
        sizes = truncated(np.array([update.examples for update in updates]), INFLATED).astype(float)
        trusts = np.array([conduct.trust(update.site) for update in updates])
        usual = self._usual_length(lengths, sizes * trusts)
        agreements, copies = _compare(updates, lengths, trusts * (lengths <= ABSURD * usual))
        consensus, weights = (
            float(np.median(agreements)),
            sizes / np.maximum(copies, self._echoes.count(updates)) ** 2,
        )
        # What does harm is weight times length, so a light site may send a longer update.
        limits = self._clip * usual * np.maximum(1, np.average(sizes, weights=sizes) / sizes)
        latitude = 1 + min(MOST_LATITUDE, (FEW_SITES / max(len(updates), conduct.sites_known)) ** 2)

        standings = {site: conduct.judge(site, 1, Charge.BROKEN) for site in sorted(self._broken)}
        self._broken = set()
        mean, counted = WeightedMean(updates[0]), []
        for place, update in enumerate(updates):
            standings[update.site], say = self._hear(
                update, lengths[place] > ABSURD * usual, agreements[place], consensus
            )
            limit = limits[place] * (latitude if conduct.is_proven(update.site) else 1)
            shortening = limit / lengths[place] if lengths[place] > limit else 1
            mean.add(replace(update, discount=update.discount * shortening), weights[place] * say + 1e-30)
            counted += [update] if say else []
        result = mean.result()
        return replace(
            with_median_buffers(result.delta, counted or updates), shares=result.shares, standings=standings
        )

    def _hear(
        self, update: Update, is_long: bool, agreement: float, consensus: float
    ) -> tuple[Standing, float]:
        """The site's new standing, and how far this update counts."""
        bend = self._conduct.curvature(update)
        if is_long and not bend < -CLEAR / 2:
            return self._conduct.judge(update.site, 1, Charge.LONG), 0
        is_against = agreement < min(consensus, CLEAR / 2)
        evidence = float(np.clip(np.nan_to_num(bend) / CLEAR, -1, int(is_against)))
        standing = self._conduct.judge(update.site, evidence, Charge.TURNED)
        is_unknown_and_against = math.isnan(bend) and agreement < -consensus / 3 < 0
        is_left_out = is_unknown_and_against or (evidence >= 0.5 and standing.trust < 1)
        return standing, 0 if is_left_out else standing.trust

    def _usual_length(self, lengths: Floats, weights: Floats) -> float:
        median = np.quantile(lengths, 0.5, weights=weights + 1e-9, method="inverted_cdf")
        before = self.recall("length", 0) or np.quantile(lengths, 0.25, method="lower") or math.inf
        self.remember(length=min(float(median), GROWTH * float(before)))
        return self.recall("length", 0)


def _compare(updates: list[Update], lengths: Floats, credibility: Floats) -> tuple[Floats, Floats]:
    """Each update's mean cosine with the credible others; and how many were sent that are just like it."""
    cosines = _cosines(updates, lengths)
    is_copy = cosines > max(COPY, 1 - (1 - float(np.median(cosines))) / 10)
    np.fill_diagonal(is_copy, True)
    copies = is_copy.sum(axis=1)
    witnesses = ~is_copy * credibility / copies
    return (cosines * witnesses).sum(axis=1) / witnesses.sum(axis=1).clip(min=1e-9), copies


def _cosines(updates: list[Update], lengths: Floats) -> Floats:
    """Between all pairs. A zero update is at a right angle to every other."""
    units = torch.empty(len(updates), len(updates[0].delta))
    for row, update, own in zip(units, updates, lengths.tolist(), strict=True):
        row.copy_(update.delta.double() / own if own > 1e30 else update.delta / max(own, 1e-30))
    cosines: Floats = 1 - squared_distances(units).numpy() / 2
    return np.where(np.outer(lengths > 0, lengths > 0), cosines, 0)
