"""What an aggregator receives and returns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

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
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Aggregate:
    delta: Tensor
    statistics: Tensor
    counters: Tensor
    shares: Mapping[str, float] = field(default_factory=dict)  # each site's weight, if the rule has such


class Aggregator(Stateful, ABC):
    needs_cohort = False  # it compares updates with each other, so one at a time is meaningless
    minimum = 1  # the fewest updates for which `result` is sound

    @abstractmethod
    def add(self, update: Update) -> None:
        """Take one update, or raise BadUpdate. No site appears twice between resets."""

    @abstractmethod
    def result(self) -> Aggregate:
        """Combine the updates added since the last reset."""

    @abstractmethod
    def reset(self) -> None:
        """Forget the updates added so far."""
