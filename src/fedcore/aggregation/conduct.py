"""Whether a site's updates behave as those of real training do.

Training descends a loss that curves upwards, so the further the model has moved in some direction, the
less a site asks for more of it. That holds however unusual its data is. For an update that was turned
round, the opposite holds.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from fedcore.aggregation.base import Update

SKETCH = 2048  # numbers that stand for a vector; a cosine between two is then right to about 0.02
MEMORY = 0.8


@lru_cache(maxsize=1)
def _signs(size: int) -> Tensor:
    return torch.randint(2, (size,), generator=torch.Generator().manual_seed(0), dtype=torch.int8) * 2 - 1


def sketch(vector: Tensor) -> Tensor:
    """A count sketch, which keeps inner products."""
    if len(vector) <= SKETCH:
        return vector.float()
    signed, whole = vector.float() * _signs(len(vector)), len(vector) // SKETCH * SKETCH
    folded = signed[:whole].view(-1, SKETCH).sum(dim=0)
    folded[: len(vector) - whole] += signed[whole:]
    return folded


def curvature(update: Update, usual: Tensor | None) -> tuple[float, Tensor]:
    """The cosine between how the update and how the model differ from the site's usual ones; and those, anew.

    It is negative for real training, and NaN if there is nothing to compare.
    """
    start = torch.zeros_like(update.delta) if update.start is None else update.start
    now = torch.stack([sketch(update.delta) / update.lr, sketch(start)]).nan_to_num_().clamp_(-1e30, 1e30)
    if usual is None:
        return math.nan, now
    asked, moved = (now - usual).double()
    return float(asked @ moved / (asked.norm() * moved.norm())), now.lerp(usual, MEMORY)
