import statistics
from dataclasses import replace

import torch

from fedcore.aggregation.base import Aggregate, Update
from fedcore.aggregation.mean import Streaming
from fedcore.aggregation.rule import AGGREGATORS
from fedcore.pieces import Positive
from fedcore.randomness import generator


@AGGREGATORS.register("vote")
class Vote(Streaming):
    """Every weight takes one step in the direction that most sites want (Bernstein et al. 2019).

    The step is `rate`, decaying as the learning rate does. Without it, it is the median site's mean change.
    """

    def __init__(self, *, rate: Positive | None = None) -> None:
        self._rate, self._steps = rate, list[float]()

    def add(self, update: Update) -> None:
        if self._rate:
            step = self._rate * update.lr / self.overview.job.lr
        else:
            step = float(update.delta.abs().mean(dtype=torch.float64))
        self._steps.append(step * update.discount)
        self.fold(replace(update, delta=update.delta.sign(), discount=1), 1)

    def result(self) -> Aggregate:
        """A coin decides a tie, so that the step takes one bit for each weight."""
        result, random = super().result(), generator(self.overview.job.seed, "ties", self.overview.version)
        coins = torch.from_numpy(random.integers(2, size=len(result.delta), dtype="int8"))
        result.delta.sign_().add_(coins, alpha=0.5).sub_(0.25).sign_().mul_(statistics.median(self._steps))
        return result

    def reset(self) -> None:
        super().reset()
        self._steps = []
