"""The local work and the schedule of Cho et al. (2022), as two pieces of one's own."""

import math

from fedcore.aggregation import Modulation
from fedcore.selection.by_loss import PowerOfChoice


class ThirtySteps(PowerOfChoice):
    def terms(self, site):
        return {"work": 30 / math.ceil(site.examples / self.job.batch_size)}


class Halving(Modulation):
    """At rounds 300 and 600."""

    @property
    def rate(self):
        return 0.5 ** (self.recall("rounds", 0) // 300)

    def close(self, cohort):
        self.remember(rounds=self.recall("rounds", 0) + 1)
