from functools import cached_property

from fedcore.aggregation.base import Aggregate, Aggregator, Update
from fedcore.aggregation.rule import AGGREGATORS
from fedcore.aggregation.sums import WeightedMean


class Streaming(Aggregator):
    """Stands on a weighted mean, so it holds no update."""

    _mean: WeightedMean | None = None

    def fold(self, update: Update, weight: float) -> None:
        self._mean = self._mean or WeightedMean(update)
        self._mean.add(update, weight)

    @property
    def total_weight(self) -> float:
        return self._mean.total if self._mean else 0

    def result(self) -> Aggregate:
        assert self._mean
        return self._mean.result()

    def reset(self) -> None:
        self._mean = None


class Deferring(Streaming):
    """Keeps its updates until `result`, so that a window that is dropped leaves no trace in its state."""

    @cached_property
    def held(self) -> list[Update]:
        return []

    def add(self, update: Update) -> None:
        self.held.append(update)

    def reset(self) -> None:
        super().reset()
        self.held.clear()


@AGGREGATORS.register("fedavg")
class FedAvg(Streaming):
    """The mean, weighted by each site's rows (McMahan et al. 2017)."""

    is_linear = True

    def __init__(self, *, by_size: bool = True) -> None:
        self.by_size = by_size

    def add(self, update: Update) -> None:
        self.fold(update, update.examples if self.by_size else 1)
