"""Steps in front of any rule, as in `--aggregator clip+nnm:f=2+trimmed-mean:f=2`."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from fedcore.aggregation.base import Aggregate, Aggregator, Overview, Update, Wrapping
from fedcore.aggregation.blocks import lengths_of, mixed, squared_distances
from fedcore.aggregation.rule import AGGREGATORS, stacked, with_median_buffers
from fedcore.errors import Refused
from fedcore.pieces import Decay, Positive, Slot, Stateful
from fedcore.randomness import generator

MOMENTUM_BYTES = 2**30  # beyond this, the sites that have been away longest start afresh
_JOINT = re.compile(r"\+(?![\d+])")  # not the plus of 1e+3


class Front(Stateful, ABC):
    renames = False  # what it passes on is no longer one site's
    compares = True  # otherwise it treats each update by itself, and also works in async
    overview: Overview

    @abstractmethod
    def apply(self, updates: list[Update]) -> list[Update]:
        """Called with a whole cohort. The list and its tensors may be changed."""

    def needs(self, passed_on: int) -> int:
        """How many updates it takes to pass on that many."""
        return passed_on


FRONTS: Slot[Front] = Slot("aggregator", base=Front)


@FRONTS.register("clip")
@dataclass(kw_only=True)
class Clip(Front):
    """Shortens updates to `norm`. Without it, the longest to the next: ARC (Allouah et al. 2025).
    For scaled-up updates."""

    f: NonNegativeInt = 1
    norm: Positive | None = None

    def needs(self, passed_on: int) -> int:
        return passed_on if self.norm else max(passed_on, 2 * self.f + 1)

    def apply(self, updates: list[Update]) -> list[Update]:
        lengths, count = lengths_of(stacked(updates)), len(updates)
        limit = self.norm or float(
            lengths.sort(descending=True).values[2 * self.f * (count - self.f) // count]
        )
        for update, length in zip(updates, lengths.tolist(), strict=True):
            if length > limit:
                update.delta.copy_(update.delta.double() * (limit / length))
        return updates


@FRONTS.register("nnm")
@dataclass(kw_only=True)
class NearestNeighbourMixing(Front):
    """Replaces each update by the mean of its n - f nearest, itself included (Allouah et al. 2023).
    For a robust rule where sites' data differ."""

    f: NonNegativeInt = 1

    def needs(self, passed_on: int) -> int:
        return max(passed_on, 2 * self.f + 1)

    def apply(self, updates: list[Update]) -> list[Update]:
        matrix, kept = stacked(updates), len(updates) - self.f
        distances = squared_distances(matrix).fill_diagonal_(-1)
        weights = torch.zeros_like(distances).scatter_(1, distances.argsort(stable=True)[:, :kept], 1 / kept)
        return [
            replace(update, delta=row) for update, row in zip(updates, mixed(weights, matrix), strict=True)
        ]


@FRONTS.register("bucket")
@dataclass(kw_only=True)
class Bucketing(Front):
    """Passes on the means of random groups, drawn afresh each time (Karimireddy et al. 2022).
    For sites that differ, if there are many more than attackers."""

    renames = True

    size: PositiveInt = 2

    def needs(self, passed_on: int) -> int:
        return (passed_on - 1) * self.size + 1

    def apply(self, updates: list[Update]) -> list[Update]:
        self.remember(draws=self.recall("draws", 0) + 1)
        order = generator(int(self.recall("draws", 0)), "buckets").permutation(len(updates))
        groups = [order[start : start + self.size] for start in range(0, len(order), self.size)]
        return [self._merged([updates[place] for place in group]) for group in groups]

    @staticmethod
    def _merged(group: list[Update]) -> Update:
        mean = mixed(torch.full([len(group)], 1 / len(group), dtype=torch.float64), stacked(group))
        buffers = with_median_buffers(mean, group)
        starts = [update.start for update in group if update.start is not None]
        return Update(
            site="+".join(update.site for update in group),
            delta=mean,
            start=sum(starts[1:], starts[0]) / len(starts) if starts else None,
            statistics=buffers.statistics,
            counters=buffers.counters,
            examples=sum(update.examples for update in group),
        )


@FRONTS.register("momentum")
@dataclass(kw_only=True)
class Momentum(Front):
    """Passes on a running mean of each site's own updates (Karimireddy et al. 2021).
    For attacks that hide in noise, if sites take part in most rounds."""

    beta: Decay = 0.9

    def apply(self, updates: list[Update]) -> list[Update]:
        for update in updates:
            before = self.state.pop(update.site, update.delta.new_zeros(()))
            self.state[update.site] = update.delta.mul_(1 - self.beta).add_(before, alpha=self.beta).clone()
        while len(self.state) > max(len(updates), MOMENTUM_BYTES // max(1, updates[0].delta.nbytes)):
            del self.state[next(iter(self.state))]
        return updates


@FRONTS.register("truncate")
@dataclass(kw_only=True)
class Truncation(Front):
    """Caps claimed rows, so that a share alpha of the sites has at most half (Portnoy et al. 2022).
    For sites that may inflate their size, before a weighted rule."""

    alpha: Annotated[float, Field(ge=0, lt=0.5)] = 0.3

    def apply(self, updates: list[Update]) -> list[Update]:
        sizes = truncated(np.array([update.examples for update in updates]), self.alpha)
        return [replace(update, examples=int(size)) for update, size in zip(updates, sizes, strict=True)]


def truncated(sizes: NDArray[np.int64], alpha: float) -> NDArray[np.int64]:
    """If no cap is low enough, all are 1."""
    heaviest, low, high = np.argsort(-sizes)[: int(alpha * len(sizes)) + 1], 1, int(sizes.max())
    while low < high:
        capped = np.minimum(sizes, middle := (low + high + 1) // 2)
        low, high = (middle, high) if 2 * capped[heaviest].sum() <= capped.sum() else (low, middle - 1)
    return np.minimum(sizes, low)


class Fronted(Wrapping):
    def __init__(self, front: Front, rule: Aggregator) -> None:
        super().__init__(rule)
        if front.renames and rule.keeps_sites:
            raise Refused(
                "This --aggregator remembers each site's update, and a bucket is no site. Leave one out."
            )
        self._front, self.more_parts, self._updates = front, {"front": front}, list[Update]()
        self.needs_cohort, self.minimum = front.compares or rule.needs_cohort, front.needs(rule.minimum)

    def attach(self, overview: Overview) -> None:
        super().attach(overview)
        self._front.overview = overview

    def add(self, update: Update) -> None:
        self._updates.append(update)

    def result(self) -> Aggregate:
        self._updates.sort(key=lambda update: update.site)
        for update in self._front.apply(self._updates):
            self.rule.add(update)
        return self.rule.result()

    def reset(self) -> None:
        super().reset()
        self._updates = []


def build_aggregator(spec: str) -> Aggregator:
    first, *rest = (part.strip() for part in _JOINT.split(spec, maxsplit=1))
    name = first.partition(":")[0]
    if not rest and name in FRONTS.pieces:
        raise Refused(f"'{name}' goes in front of a rule. Write --aggregator {spec}+fedavg, or another rule.")
    if not rest or ("/" in name and not name.endswith(".py")):  # the plus is in a folder's name
        return AGGREGATORS.build(spec)
    return Fronted(FRONTS.build(first), build_aggregator(rest[0]))
