"""Dividing one data set among sites. Every row goes to exactly one site, and no site is left empty."""

import heapq
from collections.abc import Callable
from typing import Annotated

import numpy as np
from pydantic import Field

from fedcore.errors import Refused
from fedcore.pieces import Positive, Slot
from fedcore.tables.column import Indices

PARTITIONS: Slot[Callable[[Indices, int, np.random.Generator], list[Indices]]] = Slot("partition", inputs=3)

NATURAL = "natural"
FEWEST_ROWS = 10  # the least that gives a site one validation row and one test row


@PARTITIONS.register(NATURAL)
def natural(origins: Indices, sites: int, random: np.random.Generator) -> list[Indices]:
    """The data's own sites. If there are more than clients, each client gets several, whole."""
    sizes = np.bincount(origins)
    owner_of = np.arange(len(sizes))
    if len(sizes) > sites:
        loads = [(0, site) for site in range(sites)]
        for origin in np.argsort(-sizes, kind="stable"):
            load, owner_of[origin] = loads[0]
            heapq.heapreplace(loads, (load + int(sizes[origin]), loads[0][1]))
    return _rows_of_each(owner_of[origins], sites)


@PARTITIONS.register("iid")
def iid(labels: Indices, sites: int, random: np.random.Generator) -> list[Indices]:
    """Equal, random shares."""
    return np.array_split(random.permutation(len(labels)), sites)


@PARTITIONS.register("unequal")
def unequal(
    labels: Indices,
    sites: int,
    random: np.random.Generator,
    *,
    sigma: Annotated[float, Field(ge=0, le=20)] = 1,
) -> list[Indices]:
    """Random shares of log-normal size."""
    fewest, weights = _fewest(len(labels), sites), random.lognormal(0, sigma, sites)
    sizes = fewest + random.multinomial(len(labels) - fewest * sites, weights / weights.sum())
    return np.split(random.permutation(len(labels)), np.cumsum(sizes)[:-1])


@PARTITIONS.register("shards")
def shards(
    labels: Indices, sites: int, random: np.random.Generator, *, per_client: Annotated[int, Field(ge=1)] = 2
) -> list[Indices]:
    """Rows sorted by class are cut into equal shards, and each site draws a few (McMahan et al. 2017)."""
    if (count := sites * per_client) > len(labels):
        raise Refused(
            f"{len(labels):,} rows cannot be cut into {count:,} shards. Lower --clients or per_client."
        )
    owners = np.empty(len(labels), np.int64)
    by_class = np.lexsort((random.random(len(labels)), labels))
    owners[by_class] = (random.permutation(count) % sites)[np.arange(len(labels)) * count // len(labels)]
    return _rows_of_each(owners, sites)


@PARTITIONS.register("dirichlet")
def dirichlet(
    labels: Indices, sites: int, random: np.random.Generator, *, alpha: Positive = 0.5
) -> list[Indices]:
    """Each class is spread by a Dirichlet draw. The smaller alpha, the more the sites differ."""
    owners = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        shares = random.dirichlet(np.full(sites, np.clip(alpha, 1e-6, 1e12)))
        owners[rows] = random.choice(sites, len(rows), p=shares)
    # Moving rows to the starved sites always ends. Drawing again until none starves might not.
    fewest, sizes = _fewest(len(labels), sites), np.bincount(owners, minlength=sites)
    starved = np.repeat(np.arange(sites), np.maximum(fewest - sizes, 0))
    by_owner = np.lexsort((random.random(len(owners)), owners))
    rank = np.arange(len(owners)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    owners[random.choice(by_owner[rank >= fewest], len(starved), replace=False)] = starved
    return _rows_of_each(owners, sites)


@PARTITIONS.register("exclusive")
def exclusive(
    labels: Indices,
    sites: int,
    random: np.random.Generator,
    *,
    share: Annotated[float, Field(gt=0, lt=1)] = 0.3,
    classes: Annotated[float, Field(gt=0, lt=1)] = 0.3,
) -> list[Indices]:
    """The last share of the sites alone hold the last share of the classes. Other rows even out the sizes."""
    known, holders = np.unique(labels), round(share * sites)
    is_own = np.isin(labels, known[-max(1, round(classes * len(known))) :])
    own, common = (random.permutation(np.flatnonzero(rows)) for rows in (is_own, ~is_own))
    topping = max(0, len(labels) * holders // sites - len(own))
    if (
        not 0 < holders < sites
        or min(len(own) + topping - holders, len(common) - topping - sites + holders) < 0
    ):
        raise Refused(f"--partition exclusive leaves some of {sites} sites no rows. Change share or classes.")
    last = random.permutation(np.concatenate([own, common[:topping]]))
    return np.array_split(common[topping:], sites - holders) + np.array_split(last, holders)


def _fewest(rows: int, sites: int) -> int:
    return min(FEWEST_ROWS, rows // sites)


def _rows_of_each(owners: Indices, sites: int) -> list[Indices]:
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=sites))[:-1])
