"""Each site's record: whether its updates behave as those of real training do.

Training descends a loss that curves upwards, so the further the model has moved in some direction, the
less a site asks for more of it. That holds however unusual its data is. For an update that was turned
round, the opposite holds.
"""

import math
from enum import Enum
from functools import lru_cache

import torch
from torch import Tensor

from fedcore.aggregation.base import Standing, Update
from fedcore.pieces import Stateful

SKETCH = 2048  # numbers that stand for a vector; a cosine between two is then right to about 0.02
MEMORY = 0.8  # of a site's usual update, and of suspicion
MOST_REMEMBERED = 10_000  # sites' usual updates
CREDIT, PROVEN, DOUBTED, PROBATION, GUILTY = -2.0, -1.5, 0.5, 1.5, 2.5  # levels of suspicion


class Charge(Enum):
    LONG = "were over 30 times the usual length"
    TURNED = "opposed the others and grew as the model yielded"
    BROKEN = "diverged or were not finite"


@lru_cache(maxsize=1)
def _signs(size: int) -> Tensor:
    return torch.randint(2, (size,), generator=torch.Generator().manual_seed(0), dtype=torch.int8) * 2 - 1


def sketch(vector: Tensor) -> Tensor:
    """A count sketch, which keeps inner products."""
    if len(vector) <= SKETCH:
        return vector.float()
    signed, whole = vector.float() * _signs(len(vector)), len(vector) // SKETCH * SKETCH
    folded = signed[:whole].view(-1, SKETCH).sum(dim=0)
    folded[: len(vector) - whole] += signed[whole:]
    return folded


class Conduct(Stateful):
    @property
    def sites_known(self) -> float:
        return len(self.state) / 2

    def curvature(self, update: Update) -> float:
        """The cosine between how the update and how the model differ from the site's usual ones.

        It is negative for real training, and NaN if there is nothing to compare.
        """
        start = torch.zeros_like(update.delta) if update.start is None else update.start
        now = torch.stack([sketch(update.delta) / update.lr, sketch(start)]).nan_to_num_().clamp_(-1e30, 1e30)
        usual = self.state.pop(name := f"usual/{update.site}", None)
        self.state[name] = now if usual is None else now.lerp(usual, MEMORY)
        if self.sites_known > MOST_REMEMBERED:
            del self.state[next(key for key in self.state if key.startswith("usual/"))]
        if usual is None:
            return math.nan
        asked, moved = (now - usual).double()
        return float(asked @ moved / (asked.norm() * moved.norm()))

    def _record(self, site: str) -> list[float]:
        """Its suspicion; and since its last quarantine, its updates and how many met each charge."""
        held = self.state.get(f"record/{site}")
        return [0.0] * (2 + len(Charge)) if held is None else held.tolist()

    def trust(self, site: str) -> float:
        return min(1, max(0, (PROBATION - self._record(site)[0]) / (PROBATION - DOUBTED)))

    def is_proven(self, site: str) -> bool:
        return self._record(site)[0] <= PROVEN

    def judge(self, site: str, evidence: float, charge: Charge) -> Standing:
        """`evidence` is from -1, which speaks for the site, to 1."""
        suspicion, seen, *counts = self._record(site)
        suspicion, seen, offence = max(CREDIT, MEMORY * suspicion + evidence), seen + 1, None
        counts[list(Charge).index(charge)] += evidence > 0
        if suspicion >= GUILTY:
            found = [f"{count:.0f} {each.value}" for count, each in zip(counts, Charge, strict=True) if count]
            offence = f"of its last {seen:.0f} updates, {', and '.join(found)}"
            suspicion, seen, counts = PROBATION, 0, [0.0] * len(Charge)
        self.state[f"record/{site}"] = torch.tensor([suspicion, seen, *counts])
        return Standing(self.trust(site), offence)
