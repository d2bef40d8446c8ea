"""Weights for updates that come at different times, with no copy of any site's model."""

from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field, PositiveInt

from fedcore.aggregation.base import Aggregate, Update
from fedcore.aggregation.mean import Deferring, FedAvg, Streaming
from fedcore.aggregation.rule import AGGREGATORS
from fedcore.aggregation.sums import length
from fedcore.pieces import Decay

LARGEST_EXPONENT = 250  # of a weight: its products with rows and float32 values stay within float64


@AGGREGATORS.register("shares")
class Shares(FedAvg):
    """Adds each update by its site's share of all rows, not the buffer's. As in ASO-Fed and FedCompass."""

    def result(self) -> Aggregate:
        """The papers have every site training. If fewer are, the shares of those still add up to one."""
        view, result = self.overview, super().result()
        whole = view.all_rows if self.by_size else len(view.rows)
        result.delta.mul_(min(1, self.total_weight / max(1, whole * view.job.per_round / view.job.clients)))
        return result


@AGGREGATORS.register("dual")
class Dual(Shares):
    """shares, times each update's agreement with the recent steps (ours, after Lu et al. 2020).
    It adds to the bias towards fast sites."""

    is_linear = False

    def __init__(self, *, decay: Decay = 0.9) -> None:
        super().__init__()
        self._decay = decay

    def add(self, update: Update) -> None:
        if (trend := self.state.get("trend")) is not None and (both := length(trend) * length(update.delta)):
            cosine = float(trend.double() @ update.delta.double()) / both
            update = replace(update, discount=update.discount * (1 + cosine) / 2)
        super().add(update)

    def result(self) -> Aggregate:
        result = super().result()
        self.state["trend"] = self.state.get("trend", result.delta.new_zeros(())).lerp(
            result.delta, 1 - self._decay
        )
        return result


@AGGREGATORS.register("age")
@dataclass(kw_only=True)
class AgeAware(Streaming):
    """The mean of the sites' whole models, by rows times gamma to the power of staleness (Hu et al. 2021).
    Over 1 it favours slow sites."""

    gamma: Annotated[float, Field(ge=0.1, le=10)] = 0.85

    def add(self, update: Update) -> None:
        weight = update.examples * self.gamma ** min(update.staleness, LARGEST_EXPONENT)
        self.fold(replace(update, delta=update.model - self.overview.weights, discount=1), weight)


@AGGREGATORS.register("stale-weight")
class StaleWeight(Deferring):
    """FedStaleWeight: the staler a site's updates usually are, the more each counts (Ma et al. 2024)."""

    is_linear = True

    def __init__(self, *, recent: PositiveInt = 10) -> None:
        self._recent = recent

    def result(self) -> Aggregate:
        for update in self.held:
            seen = [*self.state.get(update.site, torch.empty(0)).tolist(), update.staleness][-self._recent :]
            self.state[update.site] = torch.tensor(seen)
            self.fold(replace(update, discount=1), len(self.held) * sum(seen) / len(seen) + 1)
        return super().result()
