"""Rules under which a part of the model, or all of it, never leaves the site."""

from collections.abc import Collection

from pydantic import PositiveInt
from torch import Tensor, nn

from fedcore.errors import Refused
from fedcore.models.head import head_of, require_body
from fedcore.training.lesson import Lesson
from fedcore.training.local import LOCAL_RULES, Exchange, LocalRule
from fedcore.training.loop import trainable
from fedcore.training.recipe import Effort


def copy_of(model: nn.Module, names: Collection[str] | None = None) -> dict[str, Tensor]:
    entries = model.state_dict().items()
    return {name: own.to("cpu", copy=True) for name, own in entries if names is None or name in names}


class Personal(LocalRule):
    """Its `state` makes the site's model. A site that was never chosen trains once at the end, for itself."""

    def personalise(self, lesson: Lesson) -> None:
        if not self.state:
            received = copy_of(lesson.model)
            self.train(lesson)
            self.keep(lesson.model)
            lesson.model.load_state_dict(received)
            self.receive(lesson.model)
        self.wear(lesson.model)


class Private(Personal):
    has_global = False
    private: Collection[str] | None = None  # all
    _initial: dict[str, Tensor] | None = None

    def receive(self, model: nn.Module) -> None:
        self._initial = self._initial or copy_of(model, self.private)  # one model may serve many sites
        model.load_state_dict(self.state or self._initial, strict=False)

    def keep(self, model: nn.Module) -> None:
        self.state = copy_of(model, self.private)


@LOCAL_RULES.register("alone")
class Alone(Private):
    """The baseline without federation: each site trains and scores a model of its own."""

    shares = False


@LOCAL_RULES.register("fedbn")
class FedBn(Private):
    """FedBN: BatchNorm layers stay at the site (Li et al. 2021). For sites whose instruments differ."""

    def exchange(self, model: nn.Module, place: int) -> Exchange:
        norms = [
            (name, m) for name, m in model.named_modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)
        ]
        if not norms:
            raise Refused(
                "--local fedbn keeps BatchNorm layers at the sites, and this model has none. "
                "linear, mlp and cnn get them with norm=true, as in --model mlp:norm=true."
            )
        self.private = {f"{name}.{key}" for name, norm in norms for key in norm.state_dict()}
        return Exchange(model, self.private)


@LOCAL_RULES.register("fedrep")
class FedRep(Private):
    """FedRep: the last layer stays at the site, and is trained before the rest (Collins et al. 2021)."""

    def __init__(self, *, head_epochs: PositiveInt = 5) -> None:
        self._head_epochs, self.cost = head_epochs, 1 + head_epochs / 3

    def exchange(self, model: nn.Module, place: int) -> Exchange:
        prefix, self._head = head_of(model, self.preparation)
        require_body(model, self._head, "so --local fedrep would share nothing")
        self.private = {prefix + key for key in self._head.state_dict()}
        return Exchange(model, self.private)

    def train(self, lesson: Lesson) -> Effort:
        head, first = trainable(self._head), lesson.but(epochs=self._head_epochs * lesson.task.work)
        if head:
            first.run(descent=first.minibatches(head))
        return lesson.run(
            descent=lesson.minibatches(p for p in trainable(lesson.model) if p not in set(head))
        )
