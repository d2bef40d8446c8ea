"""Dividing one data set among sites. Every row goes to exactly one site, and no site is left empty."""

from collections.abc import Callable

import numpy as np

from fedcore.data.datasets import Indices
from fedcore.pieces import Positive, Slot

PARTITIONS: Slot[Callable[[Indices, int, np.random.Generator], list[Indices]]] = Slot("partition", inputs=3)

FEWEST_ROWS = 10  # the least that gives a site one validation row and one test row


@PARTITIONS.register("iid")
def iid(labels: Indices, sites: int, random: np.random.Generator) -> list[Indices]:
    """Equal, random shares."""
    return np.array_split(random.permutation(len(labels)), sites)


@PARTITIONS.register("dirichlet")
def dirichlet(
    labels: Indices, sites: int, random: np.random.Generator, *, alpha: Positive = 0.5
) -> list[Indices]:
    """Each class is spread by a Dirichlet draw. The smaller alpha, the more the sites differ."""
    owners = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        owners[rows] = random.choice(sites, len(rows), p=random.dirichlet(np.full(sites, alpha)))
    # Moving rows to the starved sites always ends. Drawing again until none starves might not.
    fewest = min(FEWEST_ROWS, len(labels) // sites)
    sizes = np.bincount(owners, minlength=sites)
    for site in np.flatnonzero(sizes < fewest):
        while (lacking := fewest - sizes[site]) > 0:
            donor = sizes.argmax()
            moved = min(lacking, sizes[donor] - fewest)
            owners[random.choice(np.flatnonzero(owners == donor), moved, replace=False)] = site
            sizes[donor] -= moved
            sizes[site] += moved
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(sizes)[:-1])
