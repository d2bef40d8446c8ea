from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt
from torch import Tensor

from fedcore.aggregation.blocks import over_blocks
from fedcore.aggregation.rule import AGGREGATORS, needs

Values = NDArray[np.floating[Any]]


@AGGREGATORS.register("trimmed-mean")
@needs(lambda f: 2 * f + 1, by_coordinate=True)
def trimmed_mean(updates: Tensor, f: NonNegativeInt = 1) -> Tensor:
    """For each weight, the mean without the f lowest and f highest values (Yin et al. 2018).
    For a known number of attackers; best behind nnm."""
    return from_sorted(updates, lambda values: mean_of(values[:, f : len(updates) - f]))


@AGGREGATORS.register("median")
@needs(lambda: 1, by_coordinate=True)
def median(updates: Tensor) -> Tensor:
    """For each weight, the median; tolerates any minority of attackers (Yin et al. 2018).
    For up to half of them, among sites with like data."""
    return trimmed_mean(updates, f=(len(updates) - 1) // 2)


def from_sorted(
    updates: Tensor, reduce: Callable[[Values], Values], rows: Sequence[int] | None = None
) -> Tensor:
    """`reduce` gets some weights as rows, each with its values in rising order."""
    result = torch.empty(updates.shape[1], dtype=torch.promote_types(updates.dtype, torch.float32))
    out = result.numpy()

    def fill(columns: slice) -> None:
        block = updates[:, columns].to("cpu", result.dtype).numpy()
        # NumPy sorts short, contiguous rows that fit the cache many times faster than torch does.
        values = (block if rows is None else block[rows]).T.copy()
        values.sort()
        out[columns] = reduce(values)

    over_blocks(len(rows or updates), updates.shape[1], fill)
    return result.to(updates)


def mean_of(values: Values) -> Values:
    """Along each row. Dividing first keeps huge values finite."""
    means: Values = np.einsum("ij,j->i", values, np.full(values.shape[1], 1 / values.shape[1], values.dtype))
    return means
