from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor, nn

from fedcore.data import Rows
from fedcore.job import Job
from fedcore.layout import Tensors
from fedcore.pieces import Slot
from fedcore.preparation import Preparation
from fedcore.randomness import generator
from fedcore.wire.frames import Specs


@dataclass(kw_only=True)
class Attack:
    """Each hook does nothing unless an attack replaces it."""

    share: Annotated[float, Field(ge=0, le=1)] = 0.2
    colludes: ClassVar[bool] = False  # it needs the honest clients' updates
    specs: ClassVar[Specs] = {}  # of what `measure` returns

    def attackers(self, job: Job) -> set[int]:
        """Their shares: the nearest whole number of clients, drawn by the seed."""
        count = int(self.share * job.clients + 0.5)
        return set(generator(job.seed, "attackers").permutation(job.clients)[:count].tolist())

    def check(self, preparation: Preparation) -> None:
        """Raise Refused if the attack has no meaning on this data."""

    def poison(self, rows: Rows, preparation: Preparation, seed: int) -> Rows:
        return rows

    def forge(self, delta: Tensor, seed: int) -> Tensor:
        """What to send in place of the attacker's own update."""
        return delta

    def collude(self, honest: Tensor, attackers: int) -> Tensor:
        """What every attacker sends, given the honest updates as rows."""
        raise NotImplementedError

    def claim(self, examples: int) -> int:
        return examples

    def measure(self, model: nn.Module, test: Rows, preparation: Preparation) -> Tensors:
        """Sums over any site's test rows."""
        return {}

    def scores(self, sums: Tensors) -> dict[str, float | None]:
        return {}


ATTACKS: Slot[Attack] = Slot("attack", base=Attack)


def attack_of(job: Job) -> Attack:
    return ATTACKS.build(job.attack) if job.attack else Attack(share=0)
