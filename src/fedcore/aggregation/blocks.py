"""Passes over a matrix of updates, a cache's worth of columns at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

BLOCK = 1 << 17  # values: few enough to stay in the processor's cache
TRUSTED = 1e-3  # float32 loses a squared distance that is a smaller share of the two squared lengths


def _columns(rows: int, columns: int, values: int = BLOCK) -> list[slice]:
    width = max(64, values // rows)
    return [slice(start, start + width) for start in range(0, columns, width)]


def over_blocks(rows: int, size: int, work: Callable[[slice], None]) -> None:
    """For NumPy's work, on as many threads as torch may use."""
    columns = _columns(rows, size, 2 * BLOCK)  # fewer calls, for which the threads must take turns
    count = min(torch.get_num_threads(), len(columns) // 4 + 1)
    with ThreadPoolExecutor(count) as threads:
        parts = [columns[first::count] for first in range(count)]
        list((threads.map if count > 1 else map)(lambda part: list(map(work, part)), parts))


def squared_distances(updates: Tensor) -> Tensor:
    """Between all rows, as float64.

    Float32 products are three times as fast, but lose close distances and overflow on a huge update. So
    the rows for which that may have happened are done again, in float64.
    """
    distances, lengths = _from_gram(updates, torch.promote_types(updates.dtype, torch.float32))
    is_in_range = (lengths > 1e-25) & (lengths < 1e30)
    is_close = (distances < TRUSTED * (lengths[:, None] + lengths)).fill_diagonal_(False)
    if not is_in_range.all():
        distances = _from_gram(updates, torch.float64)[0]
    elif len(close := is_close.any(dim=1).nonzero()[:, 0]):
        distances[close[:, None], close] = _from_gram(updates, torch.float64, close)[0]
    return distances.fill_diagonal_(0)


def _from_gram(
    updates: Tensor, dtype: torch.dtype, rows: Tensor | slice = slice(None)
) -> tuple[Tensor, Tensor]:
    gram = updates.new_zeros((), dtype=torch.float64)
    for block in updates.split(max(256, (8 if dtype == updates.dtype else 1) * BLOCK // len(updates)), dim=1):
        wide = block[rows].to(dtype)
        gram = gram + (wide @ wide.T).double()
    lengths = gram.diagonal()
    distances = (lengths[:, None] + lengths - 2 * gram).nan_to_num_(nan=torch.inf, posinf=torch.inf)
    return distances.clamp_(min=0), lengths


def distances_from(updates: Tensor, point: Tensor) -> Tensor:
    """Each row's, in float64, where no float32 value can overflow."""
    squares = updates.new_zeros(len(updates), dtype=torch.float64)
    for columns in _columns(*updates.shape):
        squares += (updates[:, columns].double() - point[columns]).square_().sum(dim=1)
    return squares.sqrt_()


def lengths_of(updates: Tensor) -> Tensor:
    return distances_from(updates, updates.new_zeros(()).expand(updates.shape[1]))


def mixed(weights: Tensor, updates: Tensor) -> Tensor:
    """`weights @ updates`, in float64 along the way."""
    result = updates.new_empty((*weights.shape[:-1], updates.shape[1]))
    for columns in _columns(*updates.shape):
        result[..., columns] = weights.double() @ updates[:, columns].double()
    return result
