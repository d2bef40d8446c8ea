"""What each party's columns add to the score: Shapley values, with absent embeddings at their means."""

import itertools
from collections.abc import Callable
from functools import cache

import numpy as np
from torch import Tensor

MOST_EXACT = 5  # parties, up to which every order is tried
ORDERS = 120
MOST_ROWS = 5000


def contributions(embeddings: list[Tensor], score: Callable[[list[Tensor]], float]) -> list[float]:
    """They add up to the score of all parties less that of none."""

    @cache
    def value(present: frozenset[int]) -> float:
        return score(
            [own if p in present else own.mean(dim=0).expand_as(own) for p, own in enumerate(embeddings)]
        )

    count, random = len(embeddings), np.random.default_rng(0)
    sampled = (random.permutation(count).tolist() for _ in range(ORDERS))
    orders = list(itertools.permutations(range(count)) if count <= MOST_EXACT else sampled)
    gains = [0.0] * count
    for order in orders:
        for place, party in enumerate(order):
            gains[party] += (value(frozenset(order[: place + 1])) - value(frozenset(order[:place]))) / len(
                orders
            )
    return gains
