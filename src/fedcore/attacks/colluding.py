"""Attacks that see the honest updates, which only a simulation allows."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar

from torch import Tensor

from fedcore.attacks.attack import ATTACKS, Attack
from fedcore.pieces import Positive


@ATTACKS.register("alie")
@dataclass(kw_only=True)
class Alie(Attack):
    """A little is enough: the honest mean, less z standard deviations (Baruch et al. 2019)."""

    z: Positive | None = None  # by default the paper's, which is 0 in some small cohorts
    colludes: ClassVar[bool] = True

    def collude(self, honest: Tensor, attackers: int) -> Tensor:
        supporters = max(1, (len(honest) + attackers) // 2 + 1 - attackers)
        z = self.z or NormalDist().inv_cdf(max(0.5, 1 - supporters / len(honest)))
        return honest.mean(dim=0) - z * honest.std(dim=0, correction=min(1, len(honest) - 1))


@ATTACKS.register("ipm")
@dataclass(kw_only=True)
class Ipm(Attack):
    """Inner-product manipulation: the honest mean, times -epsilon (Xie et al. 2020)."""

    epsilon: Positive = 2.0
    colludes: ClassVar[bool] = True

    def collude(self, honest: Tensor, attackers: int) -> Tensor:
        return -self.epsilon * honest.mean(dim=0)


@ATTACKS.register("mimic")
@dataclass(kw_only=True)
class Mimic(Attack):
    """Copies one honest client: of those at work, the first by id."""

    colludes: ClassVar[bool] = True

    def collude(self, honest: Tensor, attackers: int) -> Tensor:
        return honest[0]
