"""The slot for local rules. A rule has every hook's default until it replaces one."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fedcore.aggregation import Aggregator
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.layout import Tensors
from fedcore.pieces import Decay, Hooked, NonNegative, Slot
from fedcore.preparation import Preparation
from fedcore.text import flag
from fedcore.training.lesson import Lesson
from fedcore.training.loop import Hooks, Pull
from fedcore.training.recipe import Effort


class Exchange(NamedTuple):
    """What travels: a module less its private entries, and tensors beside it.

    Of those, the aggregator sees a Parameter as weights and any other as a statistic. A Parameter that
    needs no gradient comes once, from the server.
    """

    module: nn.Module
    private: Collection[str] = ()
    beside: Tensors = MappingProxyType({})


class LocalRule(Hooked, Hooks):
    """Plain minibatch training."""

    shares = True  # whether the site sends what it has learnt
    has_global = True  # whether the server ends with a whole model
    mixes_models: ClassVar[bool] = False  # whether sites' architectures may differ
    reads_public: ClassVar[bool] = False
    reads_updates: ClassVar[bool] = False  # its server's half needs them one by one
    needs: ClassVar[Mapping[str, object]] = {}  # settings without which it would be another method
    cost: float = 1  # a task's computing, as a multiple of plain training's
    # Stays at the site and survives a restart. It is always as it was after the last update that counted.
    state: dict[str, Any]
    job: Job
    preparation: Preparation

    def check(self, job: Job) -> None:
        """Raise Refused if it cannot work in this job."""
        if unmet := {name: value for name, value in self.needs.items() if getattr(job, name) != value}:
            name, fix = next(iter(unmet)), {name: value or "none" for name, value in unmet.items()}
            raise Refused(f"--local {job.local} is not defined for {flag(name)} {getattr(job, name)}.", fix)

    def exchange(self, model: nn.Module, place: int) -> Exchange:
        """Called once at each end. `place` is the model's among the job's. It may raise Refused."""
        return Exchange(model)

    def stock(self) -> None:
        """Called at the server, to fill in what comes once."""

    def around(self, rule: Aggregator) -> Aggregator:
        """The server's half: the aggregator to use in place of the job's."""
        return rule

    def receive(self, model: nn.Module) -> None:
        """Called when the model holds the global weights, before it is trained, scored or saved."""

    def train(self, lesson: Lesson) -> Effort:
        """Leave in the model what is to be sent."""
        return lesson.run(self)

    def keep(self, model: nn.Module) -> None:
        """Called after training, to put in `state` whatever `receive` will need."""

    def wear(self, model: nn.Module) -> None:
        """Put in the site's own model, if that is another than the one that it trains for the server."""

    def personalise(self, lesson: Lesson) -> None:
        """Make the model that the site ends with. The lesson is at the first round's rate."""
        self.wear(lesson.model)

    def require_classes(self) -> None:
        if not self.preparation.target.classes:
            raise Refused(
                f"--local {self.job.local} is for classes, and this task is {self.preparation.target.task}. "
                "Choose another method, such as ditto."
            )

    @property
    def only_pulls(self) -> bool:
        """Only then can sites train together."""
        return not self.replaces("exchange", "receive", "train", "keep", "wear", "start", "adjust")

    @property
    def is_personal(self) -> bool:
        """Whether a site's model may differ from the global one."""
        return self.replaces("receive", "wear", "personalise") or not self.has_global


LOCAL_RULES: Slot[LocalRule] = Slot("local", base=LocalRule)
LOCAL_RULES.register("plain")(LocalRule)


@LOCAL_RULES.register("prox")
class Proximal(LocalRule):
    """Adds mu/2 times the squared distance from the global model to the loss (Li et al. 2020)."""

    def __init__(self, *, mu: NonNegative = 0.01) -> None:
        self._mu = mu

    def pull(self, weights: Sequence[Tensor]) -> Pull:
        return Pull.towards(weights, self._mu)


@LOCAL_RULES.register("aso")
class Aso(Proximal):
    """ASO-Fed: prox, with each gradient less the last, plus a running mean of those (Chen et al. 2020)."""

    def __init__(self, *, mu: NonNegative = 0.5, beta: Decay = 0.001) -> None:
        super().__init__(mu=mu)
        self._beta = beta

    def start(self, weights: Sequence[Tensor]) -> None:
        for name in ("last", "mean"):  # copies, since the state from before this task must stay as it is
            kept = self.state.get(name) or map(torch.zeros_like, weights)
            self.state[name] = [own.to(w.device, copy=True) for own, w in zip(kept, weights, strict=True)]

    def adjust(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        for gradient, last, mean in zip(gradients, self.state["last"], self.state["mean"], strict=True):
            correction = mean - last
            mean.lerp_(last, 1 - self._beta)
            last.copy_(gradient)
            gradient.add_(correction)
