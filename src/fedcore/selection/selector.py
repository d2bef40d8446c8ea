from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from fedcore.pieces import Slot, Stateful
from fedcore.selection.site import Site


class Selector(Stateful, ABC):
    @abstractmethod
    def choose(self, candidates: Sequence[Site], count: int, random: np.random.Generator) -> Sequence[Site]:
        """Pick `count` different sites. The candidates are all free, and there are at least that many."""


SELECTORS: Slot[Selector] = Slot("selector", base=Selector)


@SELECTORS.register("random")
class Random(Selector):
    """Uniformly, without replacement."""

    def choose(self, candidates: Sequence[Site], count: int, random: np.random.Generator) -> Sequence[Site]:
        return [candidates[index] for index in random.choice(len(candidates), count, replace=False)]


@SELECTORS.register("first")
class First(Selector):
    """The sites with the first shares. In the pooled baseline, the very first has all training rows."""

    def choose(self, candidates: Sequence[Site], count: int, random: np.random.Generator) -> Sequence[Site]:
        return sorted(candidates, key=lambda site: (not site.examples, site.share))[:count]
