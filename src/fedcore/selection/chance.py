"""Selection by chance alone."""

from collections.abc import Sequence

import numpy as np

from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.selection.candidates import Candidates
from fedcore.selection.draws import Random
from fedcore.selection.selector import SELECTORS, Selector
from fedcore.selection.site import Site


@SELECTORS.register("random")
class Uniform(Selector):
    """Uniformly, without replacement. The default, and what every other should be compared with."""

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        return candidates.at(random.choice(len(candidates), count, replace=False))


@SELECTORS.register("full")
class Full(Uniform):
    """Every site, in every round. For a few reliable sites."""

    def check(self, job: Job) -> None:
        super().check(job)
        if job.per_round < job.clients:
            raise Refused(
                f"--selector {job.selector} has every site train at once.", {"per_round": job.clients}
            )


@SELECTORS.register("by-size")
class BySize(Selector):
    """With replacement, in proportion to rows, and then a plain mean. Unbiased where sizes differ."""

    def __init__(self) -> None:
        self._draws: dict[str, int] = {}

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        sizes = candidates.column("examples")
        places, times = np.unique(random.choice(len(sizes), count, p=sizes / sizes.sum()), return_counts=True)
        chosen = candidates.at(places)
        self._draws.update(zip((site.id for site in chosen), times.tolist(), strict=True))
        return chosen

    def weight(self, site: Site, examples: int) -> int:
        return self._draws.pop(site.id, 1)


@SELECTORS.register("poisson")
class Poisson(Selector):
    """Each site by its own coin, for --per-round on average. The sampling that privacy accounting assumes."""

    modes = ("sync",)

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        while not len(places := np.flatnonzero(random.random(len(candidates)) < count / len(candidates))):
            pass
        return candidates.at(places)


@SELECTORS.register("first")
class First(Selector):
    """The sites with the first shares. In the pooled baseline, the very first has all training rows."""

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        return sorted(candidates, key=lambda site: (not site.examples, site.share))[:count]
