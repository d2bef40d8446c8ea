import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedcore.pieces import NonNegative, Share
from fedcore.selection.candidates import Candidates, Floats
from fedcore.selection.draws import Random, highest
from fedcore.selection.selector import SELECTORS, Selector
from fedcore.selection.site import Site

START, ON_TIME, PASSED_OVER, DEVIATING = 50, 8, 1, -16
FAR = 3  # times the median length


@SELECTORS.register("trust")
@dataclass(kw_only=True)
class Trust(Selector):
    """FedAR's scores for punctual, ordinary updates (Imteaj and Amini 2020). For unreliable devices."""

    reads_lengths = True

    top: Share = 0.5  # of the eligible sites, from which the cohort is drawn
    least: NonNegative = 30  # trust
    memory: NonNegative = 0  # these three are required of a site, if it declares them
    bandwidth: NonNegative = 0
    battery: Share = 0

    def scores(self, candidates: Candidates) -> Floats:
        """Settles whatever has happened to the candidates since they were last seen."""
        numbers = candidates.numbers
        turns, updates, rejected = map(candidates.column, ("turns", "updates", "rejected"))
        counts = {
            "updates": updates,
            "rejected": rejected,
            "failures": (turns - updates - rejected).clip(min=0),
        }
        late = np.select([counts["failures"] < 0.2 * turns, counts["failures"] < 0.5 * turns], [-2, -8], -16)
        trust, changes = self.by_site("trust", START, numbers), np.zeros(len(numbers))
        for (name, count), points in zip(counts.items(), (ON_TIME, DEVIATING, late), strict=True):
            settled = self.by_site(name, 0, numbers)
            changes += points * (count - settled[numbers])
            settled[numbers] = count
        trust[numbers] = (trust[numbers] + changes).clip(0, 100)
        return trust[numbers]

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        scores = self.scores(candidates)
        lacks = scores < self.least
        for name in ("memory", "bandwidth", "battery"):
            lacks |= candidates.column(name) < getattr(self, name)
        # If too few are eligible, sync goes on with those. Otherwise the best of the rest make up the number.
        eligible = len(scores) - int(lacks.sum())
        count = min(count, eligible) if eligible and self.job.mode == "sync" else count
        best = highest(scores - 1000 * lacks, max(count, math.ceil(self.top * eligible)), random)
        chosen = random.choice(best, count, replace=False)
        # A distrusted site gains too, or it could never come back.
        passed_over = np.delete(candidates.numbers, chosen)
        self.by_site("trust", START, passed_over)[passed_over] += PASSED_OVER * count / self.job.per_round
        return candidates.at(chosen)

    def learn(self, sites: Sequence[Site]) -> None:
        lengths, numbers = (
            np.array([site.metrics["length"] for site in sites]),
            np.array([site.number for site in sites]),
        )
        usual = float(np.median(lengths)) if len(sites) > 2 else self.recall("length", lengths[0])
        self.remember(length=usual if len(sites) > 2 else usual * 1.1 ** np.sign(np.median(lengths) - usual))
        self.by_site("trust", START, numbers)[numbers[lengths > FAR * usual]] += DEVIATING - ON_TIME
