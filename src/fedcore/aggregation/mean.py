from fedcore.aggregation.base import Aggregate, Aggregator, Update
from fedcore.aggregation.rule import AGGREGATORS
from fedcore.aggregation.sums import WeightedMean


@AGGREGATORS.register("fedavg")
class FedAvg(Aggregator):
    """The mean, weighted by each site's rows (McMahan et al. 2017)."""

    def __init__(self, *, by_size: bool = True) -> None:
        self._by_size = by_size
        self._mean: WeightedMean | None = None

    def add(self, update: Update) -> None:
        self._mean = self._mean or WeightedMean(update)
        self._mean.add(update, update.examples if self._by_size else 1)

    def result(self) -> Aggregate:
        assert self._mean
        return self._mean.result()

    def reset(self) -> None:
        self._mean = None
