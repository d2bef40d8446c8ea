import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from fedcore.aggregation.rule import AGGREGATORS, needs
from fedcore.aggregation.sums import BLOCK, RunningSum


@AGGREGATORS.register("krum")
@needs(lambda f: 2 * f + 3)
def krum(updates: Tensor, f: NonNegativeInt = 1) -> Tensor:
    """The one update closest to its neighbours; tolerates f attackers (Blanchard et al. 2017)."""
    return updates[krum_scores(updates, f).argmin()].clone()


@AGGREGATORS.register("multi-krum")
@needs(lambda f, m: max(2 * f + 3, m or 0))
def multi_krum(updates: Tensor, f: NonNegativeInt = 1, m: PositiveInt | None = None) -> Tensor:
    """The mean of the m updates that Krum ranks best, n - f by default (Blanchard et al. 2017)."""
    best = krum_scores(updates, f).argsort(stable=True)[: m or len(updates) - f]
    total = RunningSum(updates[0])
    for index in best.tolist():
        total.add(updates[index].cpu(), 1)
    return total.divided_by(len(best)).to(updates.device)


def krum_scores(updates: Tensor, f: int) -> Tensor:
    """Each update's sum of squared distances to its n - f - 2 nearest others."""
    distances = squared_distances(updates).fill_diagonal_(torch.inf)
    return distances.topk(len(updates) - f - 2, largest=False).values.sum(dim=1)


def squared_distances(updates: Tensor) -> Tensor:
    # In float64: a float32 Gram matrix loses close distances, and overflows on one huge update.
    gram = updates.new_zeros((len(updates), len(updates)), dtype=torch.float64)
    for block in updates.split(max(256, BLOCK // len(updates)), dim=1):
        wide = block.double()
        gram.addmm_(wide, wide.T)
    squares = gram.diagonal()
    return (squares[:, None] + squares - 2 * gram).nan_to_num_(nan=torch.inf, posinf=torch.inf).clamp_(min=0)
