import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from fedcore.aggregation.blocks import squared_distances
from fedcore.aggregation.coordinatewise import Values, from_sorted, mean_of
from fedcore.aggregation.rule import AGGREGATORS, needs


@AGGREGATORS.register("krum")
@needs(lambda f: 2 * f + 3)
def krum(updates: Tensor, f: NonNegativeInt = 1) -> Tensor:
    """The one update closest to its neighbours; tolerates f attackers (Blanchard et al. 2017).
    For sites with like data, since it discards all but one."""
    return updates[krum_scores(updates, f).argmin()].clone()


@AGGREGATORS.register("multi-krum")
@needs(lambda f, m: max(2 * f + 3, m or 0))
def multi_krum(updates: Tensor, f: NonNegativeInt = 1, m: PositiveInt | None = None) -> Tensor:
    """The mean of the m updates that Krum ranks best, n - f by default (Blanchard et al. 2017).
    For a known number of crude attackers."""
    best = krum_scores(updates, f).argsort(stable=True)[: m or len(updates) - f]
    total = updates.new_zeros(updates.shape[1], dtype=torch.promote_types(updates.dtype, torch.float32))
    for index in best.tolist():
        total.add_(updates[index], alpha=1 / len(best))
    return total.to(updates.dtype)


@AGGREGATORS.register("bulyan")
@needs(lambda f: 4 * f + 3, by_coordinate=True)
def bulyan(updates: Tensor, f: NonNegativeInt = 1) -> Tensor:
    """Krum again and again, then each weight's mean near its median (El Mhamdi et al. 2018).
    For attacks that hide in a few weights, if the cohort is large."""
    distances, pool, chosen = squared_distances(updates).cpu(), list(range(len(updates))), []
    for _ in range(len(updates) - 2 * f):
        chosen.append(pool.pop(int(_scores(distances[pool][:, pool], f).argmin())))
    kept = len(chosen) - 2 * f

    def near_median(values: Values) -> Values:
        # The nearest values lie side by side. They begin past each that is farther than its rival above.
        halves = np.multiply(values.T, 0.5, order="C")
        middle = halves[(len(chosen) - 1) // 2] + halves[len(chosen) // 2]
        start = (halves[: 2 * f] + halves[kept:] < middle).sum(axis=0, dtype=np.int32)
        windows = np.lib.stride_tricks.sliding_window_view(values.ravel(), kept)
        return mean_of(windows[start + np.arange(0, values.size, len(chosen))])

    return from_sorted(updates, near_median, chosen)


def krum_scores(updates: Tensor, f: int) -> Tensor:
    """Each update's sum of squared distances to its n - f - 2 nearest others."""
    return _scores(squared_distances(updates), f)


def _scores(distances: Tensor, f: int) -> Tensor:
    """Bulyan's pool shrinks below what Krum needs, and then one neighbour counts."""
    nearest = max(1, len(distances) - f - 2)
    return distances.fill_diagonal_(torch.inf).topk(nearest, largest=False).values.sum(dim=1)
