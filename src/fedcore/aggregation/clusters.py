"""A model for each group of sites."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from fedcore.aggregation.base import Aggregate, Overview, Update
from fedcore.aggregation.groups import CLEAR, Labels, by_linkage, clear_groups, cosines
from fedcore.aggregation.rule import AGGREGATORS
from fedcore.aggregation.sums import length
from fedcore.aggregation.tailoring import Tailoring, mean_of
from fedcore.layout import Weights
from fedcore.pieces import NonNegative

Clarity = Annotated[float, Field(ge=-1, le=1)]
HEARD = 0.8  # the share of a cluster whose updates it takes to judge it
SETTLED = 0.75  # of the longest update; given longer, one model learns to serve both groups, which hides them


class Grouped(Tailoring):
    """All sites begin in group 0. Once there are more, a new site's first update only places it."""

    def attach(self, overview: Overview) -> None:
        super().attach(overview)
        if "weights/0" not in self.state:
            self.keep(0, overview.weights.clone(), overview.model.statistics)

    @property
    def is_divided(self) -> bool:
        return "weights/1" in self.state

    def group_of(self, site: str) -> int | None:
        group = self.state.get(f"group/{site}")
        return int(group) if group is not None else None if self.is_divided else 0

    def model_for(self, site: str) -> Weights | None:
        group = self.group_of(site)
        return self.kept(group) if self.is_divided and group is not None else None

    def merge(self, group: int, updates: Sequence[Update]) -> None:
        """FedAvg."""
        rows = [update.examples for update in updates]
        self.keep(
            group, mean_of([u.model for u in updates], rows), mean_of([u.statistics for u in updates], rows)
        )

    def divide(self, group: int, sites: Sequence[str], labels: Labels) -> None:
        """Each part inherits the model. Members that are not named are placed afresh."""
        count, (weights, statistics, _) = len(self.under("weights")), self.kept(group)
        for site in [site for site, own in self.under("group").items() if own == group]:
            del self.state[f"group/{site}"]
        for part in range(int(labels.max())):
            self.keep(count + part, weights.clone(), statistics)
        for site, label in zip(sites, labels.tolist(), strict=True):
            self.state[f"group/{site}"] = torch.tensor(count + label - 1 if label else group)

    def result(self) -> Aggregate:
        by_group: dict[int, list[Update]] = {}
        for update in self.in_order():
            if (group := self.group_of(update.site)) is None:
                self._place(update)
            else:
                self.state[f"group/{update.site}"] = torch.tensor(group)
                by_group.setdefault(group, []).append(update)
        for group, updates in by_group.items():
            self.merge(group, updates)
        rows: Counter[str] = Counter({"0": 0})
        for site, count in self.overview.rows.items():
            rows[str(self.group_of(site) or 0)] += count
        return self.towards_mean(rows if rows.total() else {"0": 1})

    def _place(self, update: Update) -> None:
        """With the group whose model lies most nearly in the update's direction."""
        models = self.under("weights")
        ways = [update.delta, *(model - self.overview.weights for model in models.values())]
        self.state[f"group/{update.site}"] = torch.tensor(int(list(models)[cosines(ways)[0, 1:].argmax()]))


@AGGREGATORS.register("clusters")
@dataclass(kw_only=True)
class Clustered(Grouped):
    """Clustered FL: a settled cluster is cut in two by its updates' cosines (Sattler et al. 2020)."""

    needs_cohort = True

    eps1: NonNegative | None = None  # by default in proportion to the longest update
    eps2: NonNegative = 0.0
    warmup: NonNegativeInt = 3
    looks: PositiveInt = 4  # in a row, that must all call for a cut
    clarity: Clarity = CLEAR

    def merge(self, group: int, updates: Sequence[Update]) -> None:
        super().merge(group, updates)
        if self.overview.rounds < self.warmup:
            return
        self.state |= {f"update/{update.site}": update.delta.clone() for update in updates}
        members = [site for site in self.overview.rows if self.group_of(site) == group]
        if len(heard := [site for site in members if f"update/{site}" in self.state]) < max(
            3, HEARD * len(members)
        ):
            return
        deltas = [self.state.pop(f"update/{site}") for site in heard]
        longest, mean = (
            max(map(length, deltas)),
            mean_of(deltas, [self.overview.rows[site] for site in heard]),
        )
        is_settled = (
            length(mean) < (SETTLED * longest if self.eps1 is None else self.eps1) and longest > self.eps2
        )
        cut = by_linkage(distances := 1 - cosines(deltas))
        is_due = is_settled and (self.clarity == -1 or clear_groups(distances, cut, self.clarity).any())
        looks = self.recall(f"looks/{group}", 0) + 1 if is_due else 0
        self.remember(**{f"looks/{group}": looks % self.looks})
        if looks == self.looks:
            self.divide(group, heard, cut(2))
