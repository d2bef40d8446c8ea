"""What an aggregator receives and returns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.layout import Layout, Tensors, Weights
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
    staleness: int = 0  # versions made since its task went out
    decay: float = 1.0  # of the learning rate, in that time
    steps: float = 1.0  # of local training, had it done the job's epochs
    entries: Tensor | None = (
        None  # under --split, a mask of those that travelled; the rest of `delta` is zero
    )
    counts: Tensor | None = None  # the site's rows of each class, if the split sends them

    @property
    def model(self) -> Tensor:
        """The site's trainable weights."""
        assert self.start is not None
        return self.start + self.delta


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


class Overview(Protocol):
    """What a rule may know besides the updates. It is always up to date, and only to be read."""

    @property
    def job(self) -> Job: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def frozen(self) -> Tensors: ...

    @property
    def weights(self) -> Tensor:
        """The server's trainable weights."""

    @property
    def model(self) -> Weights:
        """Those, and its buffers."""

    @property
    def version(self) -> int: ...

    @property
    def rounds(self) -> int:
        """Those that are done."""

    @property
    def updates(self) -> int:
        """Those that have gone into the model."""

    @property
    def rows(self) -> Mapping[str, int]:
        """Of each site that takes part."""

    @property
    def all_rows(self) -> int: ...


class Aggregator(Stateful, ABC):
    needs_cohort = False  # it compares updates with each other, so one at a time is meaningless
    minimum = 1  # the fewest updates for which `result` is sound
    is_linear = False  # the result is a weighted sum of the deltas, by weights that do not depend on them
    by_coordinate = False  # it ranks each weight's values, so where most are zero the result is
    keeps_sites = False  # it stands on the last update of each site
    is_judged = False  # the sites score each update, so it needs their rows and nothing in front of it
    reads_reports = False  # it weighs by the scores that sites report
    tailors = False  # sites get models of their own, and the global one is only their mean
    overview: Overview

    def attach(self, overview: Overview) -> None:
        """Called before the first update, and after a restart. It may raise Refused."""
        self.overview = overview

    @property
    def parts(self) -> dict[str, Stateful]:
        """Whatever has a state to checkpoint."""
        return {"aggregator": self}

    def model_for(self, site: str) -> Weights | None:
        """If not the global one. It must never change afterwards."""
        return None

    def clusters(self) -> Mapping[str, int]:
        """Each site's, counted from 1."""
        return {}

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


class Wrapping(Aggregator):
    """Passes everything on to another rule. A subclass changes what goes in or what comes out."""

    def __init__(self, rule: Aggregator) -> None:
        if rule.is_judged:
            raise Refused(
                "This --aggregator has sites score each update as it was sent, so it works only alone."
            )
        if rule.tailors:
            raise Refused("This method gives sites models of their own, so it works only with plain pieces.")
        self.keeps_sites, self.reads_reports = rule.keeps_sites, rule.reads_reports
        self.rule, self.more_parts = rule, dict[str, Stateful]()
        self.needs_cohort, self.minimum, self.by_coordinate = (
            rule.needs_cohort,
            rule.minimum,
            rule.by_coordinate,
        )

    @property
    def parts(self) -> dict[str, Stateful]:
        inner = {f"then.{name}": part for name, part in self.rule.parts.items()}
        return {"aggregator": self, **self.more_parts, **inner}

    def attach(self, overview: Overview) -> None:
        super().attach(overview)
        self.rule.attach(overview)

    def add(self, update: Update) -> None:
        self.rule.add(update)

    def rejected(self, site: str) -> None:
        self.rule.rejected(site)

    def result(self) -> Aggregate:
        return self.rule.result()

    def reset(self) -> None:
        self.rule.reset()
