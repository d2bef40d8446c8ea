"""Finding groups of sites, and telling them from chance. Distances here are squared ones."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcore.aggregation.blocks import squared_distances
from fedcore.aggregation.sums import length

CLEAR = 0.4  # the least mean silhouette
CHANCE = 0.001  # the test's level
MOST_GROUPS_TRIED = 8
Labels = NDArray[np.int64]
Matrix = NDArray[np.float64]


def cosines(vectors: Iterable[Tensor]) -> Matrix:
    units = torch.stack([vector / (length(vector) or 1) for vector in vectors])
    return np.asarray(1 - squared_distances(units).numpy() / 2)


def by_linkage(distances: Matrix) -> Callable[[int], Labels]:
    """Complete linkage, for any number of groups."""
    from scipy.cluster.hierarchy import fcluster, linkage

    tree = linkage(distances[np.triu_indices(len(distances), 1)], "complete")
    return lambda count: np.asarray(fcluster(tree, count, "maxclust") - 1, np.int64)


def clear_groups(distances: Matrix, divide: Callable[[int], Labels], clarity: float) -> Labels:
    """The division with the best mean silhouette, if a clear one is beyond chance. Otherwise one group."""
    from sklearn.metrics import silhouette_score

    counts = range(2, min(MOST_GROUPS_TRIED, len(distances) // 2) + 1)
    divisions = [labels for labels in map(divide, counts) if labels.any()]
    scored = [(silhouette_score(distances, labels, metric="precomputed"), labels) for labels in divisions]
    # The test only tells whether there are groups: a finer cut can pass it where the true one just fails.
    if any(score > clarity and _is_beyond_chance(distances, labels) for score, labels in scored):
        return max(scored, key=lambda pair: pair[0])[1]
    return np.zeros(len(distances), np.int64)


def _is_beyond_chance(distances: Matrix, labels: Labels) -> bool:
    """An F test over all divisions. A few sites in few dimensions often look like groups.

    The dimensions that count show in how far the sites of different groups stray in the same directions.
    """
    from scipy.special import fdtrc

    sites, groups, together = len(labels), len(set(labels)), labels[:, None] == labels
    centring = np.eye(sites) - together / together.sum(axis=1)
    strays = centring @ distances @ centring / -2
    within, squares = np.trace(strays), np.outer(strays.diagonal(), strays.diagonal())[~together].sum()
    if within <= 0:
        return True
    overlap = np.square(strays[~together]).sum() / squares if squares > 0 else 1
    dimensions = 1 / min(1, 3 * overlap + 0.3 / (sites - groups) ** 2)  # a third of a rough estimate
    ratio = (distances.sum() / (2 * sites) - within) / (groups - 1) / (within / (sites - groups))
    chance = fdtrc(dimensions * (groups - 1), dimensions * (sites - groups), max(0, ratio))
    divisions = sites * math.log(groups) - math.lgamma(groups + 1)
    return bool(chance == 0 or math.log(chance) + divisions < math.log(CHANCE))
