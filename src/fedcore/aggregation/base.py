"""What an aggregator receives and returns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from fedcore.pieces import Stateful


@dataclass(frozen=True, kw_only=True)
class Update:
    """One site's checked reply. Its tensors are flat and finite, and are the aggregator's to keep."""

    site: str
    delta: Tensor  # how far the trainable weights moved
    statistics: Tensor  # new values of the floating-point buffers, such as BatchNorm's
    counters: Tensor  # new values of the integer and boolean buffers
    examples: int
    discount: float = 1.0  # for staleness; the aggregator scales `delta` by it
    rate: float = 1.0  # the modulation's factor on the learning rate, when its task went out
    start: Tensor | None = None  # the trainable weights that `delta` is measured from; only to be read
    lr: float = 1.0  # the learning rate of its task, times its share of the job's epochs
    metrics: Mapping[str, float] = field(default_factory=dict)


class Standing(NamedTuple):
    """What a rule has come to think of a site."""

    trust: float  # from 0 to 1
    offence: str | None = None  # the evidence, if the site should now be quarantined


@dataclass(frozen=True)
class Aggregate:
    delta: Tensor
    statistics: Tensor
    counters: Tensor
    shares: Mapping[str, float] = field(default_factory=dict)  # each site's weight, if the rule has such
    standings: Mapping[str, Standing] = field(default_factory=dict)


class Aggregator(Stateful, ABC):
    needs_cohort = False  # it compares updates with each other, so one at a time is meaningless
    minimum = 1  # the fewest updates for which `result` is sound

    @property
    def parts(self) -> dict[str, Stateful]:
        """Whatever has a state to checkpoint."""
        return {"aggregator": self}

    @abstractmethod
    def add(self, update: Update) -> None:
        """Take one update, or raise BadUpdate. No site appears twice between resets."""

    def rejected(self, site: str) -> None:
        """Called when a site's update was unusable."""

    @abstractmethod
    def result(self) -> Aggregate:
        """Combine the updates added since the last reset."""

    @abstractmethod
    def reset(self) -> None:
        """Forget the updates added so far."""
