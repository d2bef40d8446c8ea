"""Selectors that decide after training who uploads. They save traffic, not computation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from fedcore.selection.chance import Uniform
from fedcore.selection.draws import Random, highest
from fedcore.selection.selector import SELECTORS
from fedcore.selection.site import Site


@SELECTORS.register("threshold")
@dataclass(kw_only=True)
class Threshold(Uniform):
    """Short updates stay at the site, and are estimated (Ribero and Vikalo 2020). For fewer uploads."""

    modes = ("sync", "semi-async")
    reads_lengths = True

    estimate: Literal["ou", "zero"] = "ou"  # the paper's line through past models, or no change

    def terms(self, site: Site) -> Mapping[str, Any]:
        return {"threshold": self.recall("threshold", 0)}

    def learn(self, sites: Sequence[Site]) -> None:
        lengths = np.clip([site.metrics.get("length", 0) for site in sites], 0, 1e30)
        self.remember(threshold=max(0, lengths.mean() - lengths.std()))

    def aggregated(self, weights: Tensor, delta: Tensor) -> None:
        """The line leads to the sites' mean. The next model has any momentum in it, which would feed back."""
        if self.estimate == "ou":
            x, y = weights.double(), weights.double() + delta
            self.remember(steps=self.recall("steps", 0) + 1)
            self.state["sums"] = torch.stack([x, y, x * x, x * y]).add_(self.state.get("sums", 0))

    def stand_in(self, weights: Tensor) -> Tensor:
        """For each weight, the least-squares line from a model to what the sites made of it."""
        if self.estimate == "zero" or self.recall("steps", 0) < 2:
            return torch.zeros_like(weights)
        x, y, xx, xy = (self.state["sums"] / self.recall("steps", 0)).unbind()
        slopes = torch.where(xx - x * x > 1e-12 * xx, (xy - x * y) / (xx - x * x), 1)
        # An Ornstein-Uhlenbeck process has such a slope. Fitted to a few points, a line can have any.
        return (y + slopes.clamp(0, 1) * (weights - x) - weights).to(weights.dtype)


@dataclass(kw_only=True)
class Scheduling(Uniform):
    reads_reports = True
    modes = ("sync", "semi-async")

    most: PositiveInt | None = None  # uploads for each aggregation; by default half of those who finished

    def terms(self, site: Site) -> Mapping[str, Any]:
        return {"threshold": math.inf}

    def priority(self, site: Site) -> float:
        return 0.0

    def schedule(self, finished: Sequence[Site], fewest: int, random: Random) -> Sequence[Site]:
        count = max(fewest, self.most or math.ceil(len(finished) / 2))
        return [
            finished[place] for place in highest(np.array(list(map(self.priority, finished))), count, random)
        ]


@SELECTORS.register("significance")
class Significance(Scheduling):
    """Of the sites that have finished, the longest updates upload (Hu et al. 2021). For few channels."""

    def priority(self, site: Site) -> float:
        return site.metrics.get("length", 0.0)


@SELECTORS.register("frequency")
class Frequency(Scheduling):
    """Of the sites that have finished, the least heard upload (Hu et al. 2021). Against fast sites' bias."""

    def priority(self, site: Site) -> float:
        return -float(site.updates)
