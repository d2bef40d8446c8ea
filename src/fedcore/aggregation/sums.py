"""The weighted mean that several aggregators stand on."""

import math

import torch
from torch import Tensor

from fedcore.aggregation.base import Aggregate, Update
from fedcore.aggregation.blocks import BLOCK
from fedcore.layout import allocate


def length(values: Tensor) -> float:
    """The Euclidean norm, in float64, where the squares of float32 values cannot overflow."""
    return math.hypot(*(torch.linalg.vector_norm(part, dtype=torch.float64) for part in values.split(BLOCK)))


class RunningSum:
    """A weighted sum in float64, so that the order of arrival does not show in a float32 result."""

    def __init__(self, like: Tensor) -> None:
        self._dtype = like.dtype
        self.blocks = allocate(torch.float64, len(like)).zero_().split(BLOCK)
        self._size = len(like)

    def add(self, values: Tensor, weight: float) -> None:
        if self._size > BLOCK:
            for total, block in zip(self.blocks, values.split(BLOCK), strict=True):
                total.add_(block, alpha=weight)
        elif self._size:
            self.blocks[0].add_(values, alpha=weight)

    def divided_by(self, divisor: float) -> Tensor:
        result = allocate(self._dtype, self._size)
        for total, block in zip(self.blocks, result.split(BLOCK), strict=True):
            block.copy_(total / divisor)
        return result


class WeightedMean:
    """Folds updates as they come, so its memory does not grow with their number.

    The divisor is the total weight without discounts: dividing by discounted weights would cancel the
    damping whenever all updates are equally stale. Counters take the largest value sent.
    """

    def __init__(self, like: Update) -> None:
        self._deltas = RunningSum(like.delta)
        self._statistics = RunningSum(like.statistics)
        self._counters = like.counters.clone()
        self._weights: dict[str, float] = {}

    def add(self, update: Update, weight: float) -> None:
        self._deltas.add(update.delta, weight * update.discount)
        self._statistics.add(update.statistics, weight)
        if self._counters.numel():
            torch.maximum(self._counters, update.counters, out=self._counters)
        self._weights[update.site] = weight

    @property
    def total(self) -> float:
        return sum(sorted(self._weights.values()))

    def result(self) -> Aggregate:
        total = self.total
        shares = {site: weight / total for site, weight in self._weights.items()}
        statistics = self._statistics.divided_by(total)
        return Aggregate(self._deltas.divided_by(total), statistics, self._counters, shares)
