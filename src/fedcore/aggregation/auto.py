"""A defence that is not told how many attackers there are. docs/defences.md gives the reasons."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from fedcore.aggregation.base import Aggregate, Standing, Update
from fedcore.aggregation.blocks import squared_distances
from fedcore.aggregation.conduct import curvature
from fedcore.aggregation.fronts import truncated
from fedcore.aggregation.rule import AGGREGATORS, CohortAggregator, with_median_buffers
from fedcore.aggregation.sums import WeightedMean, length
from fedcore.pieces import Positive

Floats = NDArray[np.float64]

INFLATED = 0.2  # the share of the sites that, whatever rows they claim, get at most half the weight
ABSURD = 30  # times the usual length
GROWTH = 2  # of the usual length from one cohort to the next, at most: attackers may fill one by chance
CLEAR = 0.1  # a curvature that counts as one whole piece of evidence
COPY = 0.995  # a cosine that independent training does not reach, unless all updates do
FADING = 0.8
CREDIT, PROVEN, PROBATION, GUILTY = -2.0, -1.5, 1.5, 2.5
FEW_SITES, MOST_LATITUDE = 15, 4  # among few sites it is common for one alone to hold some kind of data
MOST_REMEMBERED = 10_000
LONG, TURNED, BROKEN = range(3)
CHARGES = (
    "were over 30 times the usual length",
    "opposed the others and grew as the model yielded",
    "were not finite",
)


@AGGREGATORS.register("auto")
class Auto(CohortAggregator):
    """Keeps a reputation for each site, and quarantines offenders (ours). When you cannot say how many."""

    minimum = 3

    def __init__(self, *, clip: Positive = 1.2) -> None:
        super().__init__()
        self._clip = clip
        self._broken: set[str] = set()

    def rejected(self, site: str) -> None:
        self._broken.add(site)

    def combine(self, updates: list[Update]) -> Aggregate:
        lengths = np.array([length(update.delta) for update in updates])
        sizes = truncated(np.array([update.examples for update in updates]), INFLATED).astype(float)
        trusts = np.array([_trust(self._record(update.site)[0]) for update in updates])
        usual = self._usual_length(lengths, sizes * trusts)
        agreements, copies = _compare(updates, lengths, trusts * (lengths <= ABSURD * usual))
        consensus, weights = float(np.median(agreements)), sizes / copies**2
        # What does harm is weight times length, so a light site may send a longer update.
        limits = self._clip * usual * np.maximum(1, np.average(sizes, weights=sizes) / sizes)
        latitude = 1 + min(MOST_LATITUDE, (FEW_SITES / max(len(updates), len(self.state) / 2)) ** 2)

        standings = {site: self._judge(site, 1, BROKEN) for site in sorted(self._broken)}
        self._broken = set()
        mean, counted = WeightedMean(updates[0]), []
        for update, own, agreement, weight, limit in zip(
            updates, lengths, agreements, weights, limits, strict=True
        ):
            bend = self._curvature(update)
            is_absurd = own > ABSURD * usual and not bend < -CLEAR / 2
            is_against = agreement < min(consensus, CLEAR / 2)
            evidence = 1 if is_absurd else np.clip(np.nan_to_num(bend) / CLEAR, -1, int(is_against))
            standing = standings[update.site] = self._judge(
                update.site, evidence, LONG if is_absurd else TURNED
            )
            is_unknown_and_against = math.isnan(bend) and agreement < -consensus / 3 < 0
            if is_absurd or is_unknown_and_against or (evidence >= 0.5 and standing.trust < 1):
                weight = 0
            limit *= latitude if self._record(update.site)[0] <= PROVEN else 1
            shortened = replace(update, discount=update.discount * (limit / own if own > limit else 1))
            mean.add(shortened, weight * standing.trust + 1e-30)  # never all zero
            counted += [update] if weight * standing.trust else []
        result = mean.result()
        return replace(
            with_median_buffers(result.delta, counted or updates), shares=result.shares, standings=standings
        )

    def _usual_length(self, lengths: Floats, weights: Floats) -> float:
        median = np.quantile(lengths, 0.5, weights=weights + 1e-9, method="inverted_cdf")
        before = self.recall("length", 0) or np.quantile(lengths, 0.25, method="lower") or math.inf
        self.remember(length=min(float(median), GROWTH * float(before)))
        return self.recall("length", 0)

    def _record(self, site: str) -> list[float]:
        """Its suspicion; and since its last quarantine, its updates and how many met each charge."""
        held = self.state.get(f"record/{site}")
        return [0.0] * (2 + len(CHARGES)) if held is None else held.tolist()

    def _curvature(self, update: Update) -> float:
        name = f"usual/{update.site}"
        bend, self.state[name] = curvature(update, self.state.pop(name, None))
        if len(self.state) > 2 * MOST_REMEMBERED:
            del self.state[next(key for key in self.state if key.startswith("usual/"))]
        return bend

    def _judge(self, site: str, evidence: float, charge: int) -> Standing:
        suspicion, seen, *counts = self._record(site)
        suspicion, seen, offence = max(CREDIT, FADING * suspicion + evidence), seen + 1, None
        counts[charge] += evidence > 0
        if suspicion >= GUILTY:
            found = [f"{count:.0f} {words}" for count, words in zip(counts, CHARGES, strict=True) if count]
            offence = f"of its last {seen:.0f} updates, {', and '.join(found)}"
            suspicion, seen, counts = PROBATION, 0, [0.0] * len(CHARGES)
        self.state[f"record/{site}"] = torch.tensor([suspicion, seen, *counts])
        return Standing(_trust(suspicion), offence)


def _trust(suspicion: float) -> float:
    return min(1, max(0, (PROBATION - suspicion) / (PROBATION - 0.5)))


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
