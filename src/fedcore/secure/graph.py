"""Who shares masks with whom. In a large group each site has only some neighbours (Bell et al. 2020)."""

import math
from collections.abc import Sequence
from functools import lru_cache

from fedcore.randomness import generator

LOSS = 0.3  # the share of a group that may drop out at random
FAILURE = 1e-3  # the chance that this many leave some site with too few neighbours
ALWAYS_COMPLETE = 20


def threshold_for(neighbours: int, minimum: int) -> int:
    """Of a site and its neighbours. With a majority, no two sets of them can be told different things."""
    return max(minimum, (neighbours + 1) // 2 + 1)


@lru_cache(maxsize=64)
def degree(size: int, minimum: int) -> int:
    if size > ALWAYS_COMPLETE:
        from scipy.stats import hypergeom

        for count in range(2, size - 1, 2):
            too_few = hypergeom.cdf(
                threshold_for(count, minimum) - 1, size - 1, size - math.ceil(LOSS * size), count
            )
            if size * too_few < FAILURE:
                return count
    return size - 1


def neighbours_of(sites: Sequence[str], minimum: int, occasion: str) -> dict[str, list[str]]:
    """The sites stand in a ring, shuffled by the occasion, and each has the nearest on both sides."""
    size, count = len(sites), degree(len(sites), minimum)
    ring = [sites[place] for place in generator(0, occasion).permutation(size)]
    offsets = [*range(1, count - count // 2 + 1), *range(-(count // 2), 0)]
    return {site: [ring[(place + offset) % size] for offset in offsets] for place, site in enumerate(ring)}
