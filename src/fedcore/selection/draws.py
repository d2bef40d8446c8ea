"""Picking places by a score. Whatever the scores, NaN included, the result is that many different places."""

import numpy as np

from fedcore.selection.candidates import Floats, Places

Random = np.random.Generator


def highest(scores: Floats, count: int, random: Random) -> Places:
    """Ties are broken at random."""
    count = min(count, len(scores))
    if count <= 0:
        return np.empty(0, np.int64)
    scores = np.where(np.isnan(scores), -np.inf, scores)
    least = np.partition(scores, -count)[-count]
    above = np.flatnonzero(scores > least)
    return np.append(above, random.choice(np.flatnonzero(scores == least), count - len(above), replace=False))


def by_logarithm(logarithms: Floats, count: int, random: Random) -> Places:
    """As if drawn one by one in proportion to their exponentials: the Gumbel top-k trick."""
    return highest(logarithms - np.log(random.standard_exponential(len(logarithms)) + 1e-300), count, random)


def in_proportion(weights: Floats, count: int, random: Random) -> Places:
    """Without replacement. Weights of zero come last."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return by_logarithm(np.log(weights), count, random)


def topped_up(places: Places, count: int, among: int, random: Random) -> Places:
    """With uniform draws from the rest."""
    if len(places) >= count:
        return places
    return np.append(
        places, random.choice(np.delete(np.arange(among), places), count - len(places), replace=False)
    )


def part_of(count: int, share: float, random: Random) -> int:
    """Rounded at random, so that the share also holds where sites are chosen one at a time."""
    return int(count * share + random.random())
