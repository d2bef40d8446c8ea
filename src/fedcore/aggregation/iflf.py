from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcore.aggregation.base import Aggregate, Update
from fedcore.aggregation.blocks import BLOCK
from fedcore.aggregation.rule import AGGREGATORS, CohortAggregator
from fedcore.aggregation.sums import WeightedMean
from fedcore.errors import BadUpdate
from fedcore.pieces import Share
from fedcore.results import SCORE_NAMES

Floats = NDArray[np.float64]

MOST_COSINE = 0.25  # among a few sites, an honest one with classes of its own can be near -1


@AGGREGATORS.register("iflf")
class Iflf(CohortAggregator):
    """Weights by validation accuracy times agreement with the others (IFLF; the formula is ours)."""

    reads_reports = True

    def __init__(self, *, threshold: Share = 0.1, by_size: bool = True) -> None:
        super().__init__()
        self._threshold, self._by_size = threshold, by_size

    def add(self, update: Update) -> None:
        if not 0 <= update.metrics.get("accuracy", 0) <= 1:
            raise BadUpdate(f"iflf needs an accuracy from 0 to 1, not {update.metrics['accuracy']:g}")
        super().add(update)

    def combine(self, updates: list[Update]) -> Aggregate:
        sizes = np.array([update.examples for update in updates], np.float64)
        agreement = (
            1 + mean_cosines([update.delta for update in updates]).clip(-MOST_COSINE, MOST_COSINE)
        ) / 2
        reliabilities = _reliabilities(updates)
        reliabilities[reliabilities < self._threshold] = 0
        weights = reliabilities * agreement * (sizes if self._by_size else 1)
        mean = WeightedMean(updates[0])
        for update, weight in zip(updates, weights if weights.sum() > 1e-9 else sizes, strict=True):
            mean.add(update, float(weight))
        return mean.result()


def _reliabilities(updates: Sequence[Update]) -> Floats:
    """Validation scores. A site too small to have validation rows gets the mean of the others."""
    found = [next((u.metrics[name] for name in SCORE_NAMES if name in u.metrics), np.nan) for u in updates]
    scores = np.clip(found, 0.0, 1.0)
    known = scores[~np.isnan(scores)]
    return np.where(np.isnan(scores), known.mean() if len(known) else 1.0, scores)


def mean_cosines(vectors: Sequence[Tensor]) -> Floats:
    """Each vector's mean cosine with the others: 1 for a lone vector, 0 for a zero vector.

    With unit vectors u, that is (<u_i, sum of all u> - 1) / (n - 1), which costs O(n d).
    """
    if len(vectors) == 1:
        return np.ones(1)
    columns = list(zip(*(vector.split(BLOCK // 8) for vector in vectors), strict=True))
    squares = torch.zeros(len(vectors), dtype=torch.float64)
    dots = torch.zeros_like(squares)
    for blocks in columns:
        squares += torch.stack(blocks).double().square_().sum(dim=1)
    scales = torch.where(squares > 0, squares.rsqrt(), 0)
    for blocks in columns:
        units = torch.stack(blocks).double().mul_(scales[:, None])
        dots += units @ units.sum(dim=0)
    return torch.where(scales > 0, (dots - 1) / (len(vectors) - 1), 0).clamp(-1, 1).numpy()
