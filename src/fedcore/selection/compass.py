import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedcore.errors import Refused
from fedcore.messages import MOST_WORK
from fedcore.selection.candidates import Candidates, Floats
from fedcore.selection.draws import Random
from fedcore.selection.pacer import Pacer
from fedcore.selection.selector import SELECTORS
from fedcore.selection.site import Site

NEWEST = 0.9  # its weight in a site's mean speed

Work = Annotated[float, Field(gt=0, le=MOST_WORK)]


@dataclass
class Group:
    due: float
    deadline: float
    fastest: float = math.inf  # seconds for a whole task
    ids: set[str] = field(default_factory=set)


@SELECTORS.register("compass")
@dataclass(kw_only=True)
class Compass(Pacer):
    """FedCompass: sets each site's work so that groups finish together (Li et al. 2024).
    For a stable set of silos."""

    least: Work = 0.4  # as multiples of the job's epochs
    most: Work = 2.0
    slack: Annotated[float, Field(ge=1, le=100)] = 1.2  # a group's deadline, over its expected time

    def __post_init__(self) -> None:
        if self.least > self.most:
            raise Refused("least cannot be more than most.")
        self._groups: list[Group] = []
        self._work: dict[str, float] = {}
        self._is_first = False  # a site's first update waits

    def _speeds(self, sites: Sequence[Site]) -> Floats:
        return self.by_site("seconds", math.nan, np.array([site.number for site in sites]))

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        chosen = candidates.at(random.choice(len(candidates), count, replace=False))
        speeds = self._speeds(chosen)[[site.number for site in chosen]]
        for place in speeds.argsort(kind="stable"):
            site, seconds = chosen[place], float(speeds[place])
            self._work[site.id] = self.least if math.isnan(seconds) else self._place(site.id, seconds)
        return chosen

    def _place(self, site_id: str, seconds: float) -> float:
        """In the group that gives it most work within the limits, or else in a new one. Returns that work."""
        for group in self._groups:  # it may have dropped its last task
            group.ids.discard(site_id)
        fitting = [
            g for g in self._groups if self.least <= (g.due - self.now) / seconds + 1e-9 <= self.most + 2e-9
        ]
        if not fitting:
            # So that the fastest of an open group, once it is free again, can join this one.
            reach = [(g.deadline + self.most * g.fastest - self.now) / seconds for g in self._groups]
            work = max(self.least, max((work for work in reach if work <= self.most), default=self.most))
            fitting = [Group(self.now + work * seconds, self.now + self.slack * work * seconds)]
            self._groups += fitting
        group = max(fitting, key=lambda group: group.due)
        group.ids.add(site_id)
        group.fastest = min(group.fastest, seconds)
        return min(self.most, max(self.least, (group.due - self.now) / seconds))

    def terms(self, site: Site) -> Mapping[str, Any]:
        return {"work": self._work.pop(site.id)}

    def arrived(self, site: Site) -> None:
        speeds, seconds = self._speeds([site]), max(1e-6, (site.seconds or 0) / max(site.work, self.least))
        self._is_first |= math.isnan(before := speeds[site.number])
        speeds[site.number] = seconds if math.isnan(before) else before + NEWEST * (seconds - before)

    def wakes_at(self) -> float:
        return min((group.deadline for group in self._groups), default=math.inf)

    def due(self) -> Sequence[str]:
        """Updates that are in no open group, being late or a site's first, go with the next aggregation."""
        before, training = len(self._groups), set(self.training)
        self._groups = [g for g in self._groups if self.now < g.deadline and not training.isdisjoint(g.ids)]
        if self._groups and len(self._groups) == before and not self._is_first:
            return []
        self._is_first = False
        return [name for name in self.waiting if not any(name in group.ids for group in self._groups)]
