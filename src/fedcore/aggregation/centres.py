"""Rules that look for a centre, and need no bound on the attackers but that they are a minority."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from fedcore.aggregation.base import Aggregate, Update
from fedcore.aggregation.blocks import distances_from, mixed
from fedcore.aggregation.coordinatewise import median
from fedcore.aggregation.rule import AGGREGATORS, CohortAggregator, stacked, with_median_buffers
from fedcore.pieces import Positive

SMOOTHING = 1e-6


def geometric_median(updates: Tensor, weights: Tensor | None = None, steps: int = 8) -> Tensor:
    """By Weiszfeld's steps from the median of each weight, which no huge update can drag along."""
    centre = median(updates)
    for _ in range(steps):
        pulls = (1 if weights is None else weights) / distances_from(updates, centre).clamp(min=SMOOTHING)
        centre = mixed(pulls / pulls.sum(), updates)
    return centre


@AGGREGATORS.register("geometric-median")
class GeometricMedian(CohortAggregator):
    """The point with the least sum of distances to the updates (Pillutla et al. 2022).
    For an unknown minority of attackers, with no state."""

    def __init__(self, *, steps: PositiveInt = 8, by_size: bool = False) -> None:
        super().__init__()
        self._steps, self._by_size = steps, by_size

    def combine(self, updates: list[Update]) -> Aggregate:
        sizes = torch.tensor([update.examples for update in updates]) if self._by_size else None
        return with_median_buffers(geometric_median(stacked(updates), sizes, self._steps), updates)


@AGGREGATORS.register("centered-clipping")
class CenteredClipping(CohortAggregator):
    """Moves from the last result by the clipped differences from it (Karimireddy et al. 2021).
    For patient attackers; best behind momentum."""

    def __init__(self, *, radius: Positive | None = None, steps: PositiveInt = 3) -> None:
        super().__init__()
        self._radius, self._steps = radius, steps

    def combine(self, updates: list[Update]) -> Aggregate:
        matrix = stacked(updates)
        centre = self.state.get("centre", torch.zeros_like(matrix[0]))
        for _ in range(self._steps):
            distances = distances_from(matrix, centre)
            radius = self._radius or float(distances.median())  # a fixed one suits only one learning rate
            shares = torch.where(distances > radius, radius / distances, 1) / len(matrix)
            centre = mixed(shares, matrix).add_(centre, alpha=1 - float(shares.sum()))
        self.state["centre"] = centre.clone()
        return with_median_buffers(centre, updates)
