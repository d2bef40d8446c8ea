"""Rules under which each site keeps a second model, or a second head, beside the global one."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.models.head import head_of, showing_embeddings
from fedcore.pieces import NonNegative, Positive
from fedcore.training.lesson import Lesson, Towards
from fedcore.training.local import LOCAL_RULES, Exchange
from fedcore.training.loop import Minibatches, trainable
from fedcore.training.recipe import Effort
from fedcore.training.rules.private import Personal, copy_of


def weights_of(model: nn.Module) -> list[Tensor]:
    return [parameter.detach().clone() for parameter in trainable(model)]


@torch.no_grad()
def set_weights(model: nn.Module, weights: Sequence[Tensor]) -> None:
    torch._foreach_copy_([parameter.detach() for parameter in trainable(model)], list(weights))


class Second(Personal):
    def wear(self, model: nn.Module) -> None:
        if self.state:
            model.load_state_dict(self.state)


@LOCAL_RULES.register("ditto")
class Ditto(Second):
    """Ditto: a second model, pulled by mu towards the global one (Li et al. 2021)."""

    cost = 2

    def __init__(self, *, mu: NonNegative = 1.0) -> None:
        self._mu = mu

    def train(self, lesson: Lesson) -> Effort:
        model, received, anchors = lesson.model, copy_of(lesson.model), weights_of(lesson.model)
        self.wear(model)
        lesson.run(Towards(anchors, self._mu))
        self.state = copy_of(model)
        model.load_state_dict(received)
        return lesson.run()


@LOCAL_RULES.register("anchored")
class Anchored(Second):
    """The site's half of FedAMP and ClusterFL: it trains near the weights sent, and keeps the result."""

    def __init__(self, *, mu: NonNegative = 0.1) -> None:
        self._mu = mu

    def train(self, lesson: Lesson) -> Effort:
        anchors, pull = weights_of(lesson.model), lesson.task.pull
        if pull is not None:  # then they are only a point to pull towards, and no model to start from
            self.wear(lesson.model)
        return lesson.run(Towards(anchors, self._mu if pull is None else pull))

    def keep(self, model: nn.Module) -> None:
        self.state = copy_of(model)


@LOCAL_RULES.register("pfedme")
class PFedMe(Second):
    """pFedMe: on each batch a personal model steps ahead, and the shared follows (Dinh et al. 2020)."""

    needs = {"optimizer": "sgd"}  # noqa: RUF012

    def __init__(
        self, *, mu: Positive | None = None, steps: PositiveInt = 5, lr: Positive | None = None
    ) -> None:
        self._mu, self._steps, self._lr, self.cost = mu, steps, lr, steps

    def check(self, job: Job) -> None:
        super().check(job)
        if self._mu and self._mu * max(job.lr, self._lr or 0) >= 1:
            raise Refused(f"--local {job.local} diverges unless mu times each rate is under 1. Lower one.")

    def train(self, lesson: Lesson) -> Effort:
        lr = self._lr or self.job.lr
        descent = _Moreau(lesson, self._mu or min(15, 0.5 / max(lr, self.job.lr)), self._steps, lr)
        effort, shared = lesson.run(descent=descent), weights_of(lesson.model)
        set_weights(lesson.model, descent.personal)
        self.state = copy_of(lesson.model)
        set_weights(lesson.model, shared)
        return effort


class _Moreau(Minibatches):
    def __init__(self, lesson: Lesson, mu: float, steps: int, lr: float) -> None:
        super().__init__(lesson.model, lesson.rows, lesson.objective, lesson.recipe, lesson.seed)
        self._mu, self._steps, self._lr, self.personal = mu, steps, lr, weights_of(lesson.model)

    def direction(self, batch: Tensor) -> Sequence[Tensor]:
        shared = weights_of(self.model)
        for step in range(self._steps):
            set_weights(self.model, self.personal)
            gradients = self.gradients(batch) if step else super().direction(batch)
            for own, anchor, gradient in zip(self.personal, shared, gradients, strict=True):
                own.lerp_(anchor, self._lr * self._mu).sub_(gradient, alpha=self._lr)
        set_weights(self.model, shared)
        return [self._mu * (anchor - own) for anchor, own in zip(shared, self.personal, strict=True)]


@LOCAL_RULES.register("fedrod")
class FedRod(Personal):
    """FedRoD: a shared model for even classes, and a private head that adds to it (Chen and Chao 2022)."""

    def __init__(self, *, gamma: Annotated[float, Field(ge=0, le=10)] = 1.0) -> None:
        self._gamma = gamma

    def exchange(self, model: nn.Module, place: int) -> Exchange:
        self.require_classes()
        _, self._head = head_of(model, self.preparation)
        return Exchange(model)

    def train(self, lesson: Lesson) -> Effort:
        own = {
            name: nn.Parameter(self.state[name].to(like, copy=True) if self.state else torch.zeros_like(like))
            for name, like in self._head.named_parameters()
        }
        counts = lesson.rows.labels.bincount(minlength=self._head.out_features)
        with showing_embeddings(self._head):
            effort = lesson.run(descent=_TwoHeads(lesson, own, counts.float().pow(self._gamma).log()))
        self.state = {name: parameter.detach().cpu() for name, parameter in own.items()}
        return effort

    def wear(self, model: nn.Module) -> None:
        """Two linear heads add up to one."""
        for name, own in self.state.items():
            (parameter := self._head.get_parameter(name)).detach().add_(own.to(parameter))


class _TwoHeads(Minibatches):
    def __init__(self, lesson: Lesson, own: dict[str, nn.Parameter], offsets: Tensor) -> None:
        super().__init__(lesson.model, lesson.rows, lesson.objective, lesson.recipe, lesson.seed)
        self._own, self._offsets = own, offsets
        self.parameters += own.values()

    def forward(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        both, labels, classes = (
            self.rows.outputs(self.model, batch),
            self.rows.labels[batch],
            len(self._offsets),
        )
        generic, embeddings = both[:, :classes].float(), both[:, classes:].detach()
        personal = generic.detach() + functional.linear(
            embeddings, self._own["weight"], self._own.get("bias")
        )
        private = self.objective.loss(personal, labels)
        balanced = generic + self._offsets
        # The private loss adds its gradient, but not its value, to what the site reports.
        return balanced, self.objective.loss(balanced, labels) + (private - private.detach())
