import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from fedcore.aggregation.rule import AGGREGATORS, needs
from fedcore.aggregation.sums import BLOCK


@AGGREGATORS.register("trimmed-mean")
@needs(lambda f: 2 * f + 1)
def trimmed_mean(updates: Tensor, f: NonNegativeInt = 1) -> Tensor:
    """For each weight, the mean without the f lowest and f highest values (Yin et al. 2018)."""
    count, size = updates.shape
    result = updates.new_empty(size)
    width = max(1, BLOCK // count)
    for block, out in zip(updates.split(width, dim=1), result.split(width), strict=True):
        # NumPy sorts short, contiguous rows that fit the cache many times faster than torch does.
        rows = block.to("cpu", torch.promote_types(block.dtype, torch.float32)).numpy().T.copy()
        rows.sort()
        out.copy_(torch.from_numpy(rows[:, f : count - f].mean(axis=1, dtype=np.float64)))
    return result


@AGGREGATORS.register("median")
@needs(lambda: 1)
def median(updates: Tensor) -> Tensor:
    """For each weight, the median; tolerates any minority of attackers (Yin et al. 2018)."""
    return trimmed_mean(updates, f=(len(updates) - 1) // 2)
