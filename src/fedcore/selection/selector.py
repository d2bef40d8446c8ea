"""The selector slot. Only `choose` is needed: every other hook does nothing unless it is replaced."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fedcore.aggregation import Aggregator, FedAvg, Update
from fedcore.errors import Refused
from fedcore.job import EXTERNAL, Job
from fedcore.layout import Tensors
from fedcore.messages import Reply, Task, TaskKind
from fedcore.pieces import Hooked, Slot, Stateful
from fedcore.preparation import Preparation
from fedcore.selection.candidates import Candidates, Floats, Places
from fedcore.selection.draws import Random
from fedcore.selection.site import Site
from fedcore.wire.frames import Specs


class Question(NamedTuple):
    """For one site, before the choice. `terms` are fields of a task, and `expect` describes the answer."""

    site: Site
    kind: TaskKind
    terms: Mapping[str, Any] = MappingProxyType({})
    expect: Specs = MappingProxyType({})
    weights: Tensors | None = None  # if not the server's


class Selector(Hooked, Stateful, ABC):
    modes: ClassVar[tuple[str, ...]] = ("sync", "semi-async", "async")  # in which it has a meaning
    asks: bool = False  # it has questions, which only the built-in loop can answer
    reads_lengths: ClassVar[bool] = False  # then the server puts each update's `length` in the site's metrics
    reads_reports: ClassVar[bool] = False  # it has no meaning without what sites report of their training
    reads_public: ClassVar[bool] = False
    may_choose_none: ClassVar[bool] = False
    job: Job

    def check(self, job: Job) -> None:
        """Raise Refused if it cannot work in this job."""
        self.job = job
        if job.mode not in self.modes:
            raise Refused(
                f"--selector {job.selector} {self._why_not(job.mode)}.",
                {"mode": self.modes[-1]},
            )
        if self.asks and job.model == EXTERNAL:
            raise Refused(
                f"--selector {job.selector} asks about the sites' rows, which stay inside their own loops "
                "with --model external. Choose another, such as oort."
            )

    def _why_not(self, mode: str) -> str:
        return f"works on whole cohorts, which --mode {mode} does not have"

    def around(self, rule: Aggregator) -> Aggregator:
        """The aggregator to use in place of the job's. It may raise Refused."""
        return rule

    def require_plain_mean(self, rule: Aggregator) -> None:
        if type(rule) is not FedAvg:
            raise Refused(
                f"--selector {self.job.selector} aggregates in its own way.", {"aggregator": "fedavg"}
            )

    def prepare(self, preparation: Preparation) -> None:
        """Called before training, unless the sites bring their own loop. It may raise Refused."""

    def questions(self, candidates: Candidates, count: int, random: Random) -> Iterator[Sequence[Question]]:
        """Before each choice. The answers to one lot have been `heard` when it is asked for the next."""
        return iter(())

    def heard(self, question: Question, reply: Reply, tensors: Tensors) -> None:
        """Raise BadUpdate if the answer is impossible."""

    @abstractmethod
    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        """Pick `count` different candidates; there are at least that many. In sync, any number will do."""

    def terms(self, site: Site) -> Mapping[str, Any]:
        """Fields of a chosen site's task: `work`, `seconds`, `threshold`, `kept`, or a factor, `rate`."""
        return {}

    def schedule(self, finished: Sequence[Site], fewest: int, random: Random) -> Sequence[Site]:
        """Of the sites that hold an update back under an infinite threshold, those that are to send it."""
        return finished

    def stand_in(self, weights: Tensor) -> Tensor:
        """What counts in place of an update that was under a finite threshold."""
        return torch.zeros_like(weights)

    def weight(self, site: Site, examples: int) -> int:
        """The rows by which the aggregator weighs its update."""
        return examples

    def own_update(self, weights: Tensors, task: Task) -> Update | None:
        """From the server itself, for each aggregation."""
        return None

    def aggregated(self, weights: Tensor, delta: Tensor) -> None:
        """Called before the server's step. Both are only to be read."""

    def learn(self, sites: Sequence[Site]) -> None:
        """These sites' updates have gone into the model."""

    def end_round(self, number: int, score: float | None) -> None:
        """`score` is the live one."""

    def details(self) -> dict[str, float]:
        """For the summary."""
        return {}

    def by_site(self, name: str, default: float, numbers: Places) -> Floats:
        """A checkpointed array, in which each of these sites' numbers is a place."""
        held = self.state.get(name, torch.empty(0, dtype=torch.float64))
        if (needed := int(numbers.max(initial=-1)) + 1) > len(held):
            held = self.state[name] = torch.cat([held, torch.full([needed], default, dtype=held.dtype)])
        return held.numpy()


SELECTORS: Slot[Selector] = Slot("selector", base=Selector)
