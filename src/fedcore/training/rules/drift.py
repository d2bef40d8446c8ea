"""Correcting the drift of local training, for a better global model."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedcore.aggregation import Aggregate, Aggregator, Update, Wrapping
from fedcore.defaults import EQUAL_MEAN
from fedcore.errors import BadUpdate
from fedcore.layout import BESIDE
from fedcore.pieces import NonNegative
from fedcore.training.lesson import Lesson
from fedcore.training.local import LOCAL_RULES, Exchange, LocalRule
from fedcore.training.loop import Pull, trainable
from fedcore.training.recipe import Effort

MOST_STEPS = 1e9


@LOCAL_RULES.register("scaffold")
class Scaffold(LocalRule):
    """SCAFFOLD: control variates steer each step to the sites' mean gradient (Karimireddy et al. 2020)."""

    needs = {"mode": "sync", "optimizer": "sgd", "aggregator": EQUAL_MEAN}  # noqa: RUF012

    def exchange(self, model: nn.Module, place: int) -> Exchange:
        """The server's variate comes down, and the change of the site's goes up in its place."""
        self._sizes = [parameter.numel() for parameter in trainable(model)]
        self._control = torch.zeros(sum(self._sizes), device=trainable(model)[0].device)
        return Exchange(model, beside={"control": self._control})

    def around(self, rule: Aggregator) -> Aggregator:
        return _Controlling(rule)

    def train(self, lesson: Lesson) -> Effort:
        self._own = self.state.get("control", torch.zeros(())).to(self._control)
        self._total, self._steps = torch.zeros_like(self._control), 0
        effort = lesson.run(self)
        # The mean step is -delta / (k lr), and keeps its precision when the rate has decayed.
        self._control.copy_(self._total / max(1, self._steps) - self._control)
        self.state = {"control": (self._own + self._control).cpu()}
        return effort

    def pull(self, weights: Sequence[Tensor]) -> Pull:
        parts = (self._control - self._own).split(self._sizes)
        return Pull(0, [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)])

    def adjust(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        self._steps += 1
        for total, gradient in zip(self._total.split(self._sizes), gradients, strict=True):
            total.add_(gradient.flatten())


class _Controlling(Wrapping):
    """Keeps the server's variate at the mean of all sites', also when more join."""

    _count = 0

    def add(self, update: Update) -> None:
        super().add(update)
        self._count += 1 if update.site else update.examples  # a secure sum stands for that many sites

    def result(self) -> Aggregate:
        result, span = super().result(), self.overview.layout.span(BESIDE + "control")
        before = self.recall("sites", 0)
        self.remember(sites=(sites := max(before, self._count, len(self.overview.rows))))
        result.statistics[span].mul_(self._count / sites).add_(
            self.overview.model.statistics[span], alpha=before / sites
        )
        return result

    def reset(self) -> None:
        super().reset()
        self._count = 0


@LOCAL_RULES.register("fednova")
class FedNova(LocalRule):
    """FedNova: updates count by the step, so a site that takes more has no more say (Wang et al. 2020)."""

    needs = {"mode": "sync", "optimizer": "sgd"}  # noqa: RUF012

    def __init__(self, *, mu: NonNegative = 0.0) -> None:
        self._mu = mu

    def exchange(self, model: nn.Module, place: int) -> Exchange:
        """The last round's mean of steps comes down, and scales the update so that it keeps its precision."""
        self._usual = torch.ones(1)
        return Exchange(model, beside={"steps": self._usual})

    def around(self, rule: Aggregator) -> Aggregator:
        return _Rescaling(rule)

    def train(self, lesson: Lesson) -> Effort:
        starts, self._steps = [weight.detach().clone() for weight in trainable(lesson.model)], 0
        effort = lesson.run(self)
        steps, shrinking = max(1, self._steps), lesson.recipe.lr * self._mu
        normaliser = (1 - (1 - shrinking) ** steps) / shrinking if shrinking > 1e-12 else steps
        for weight, start in zip(trainable(lesson.model), starts, strict=True):
            weight.detach().lerp_(start, 1 - float(self._usual) / normaliser)
        self._usual.fill_(steps)
        return effort

    def pull(self, weights: Sequence[Tensor]) -> Pull | None:
        return Pull.towards(weights, self._mu) if self._mu else None

    def adjust(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        self._steps += 1


class _Rescaling(Wrapping):
    def _steps_in(self, statistics: Tensor) -> float:
        return float(statistics[self.overview.layout.span(BESIDE + "steps")])

    def add(self, update: Update) -> None:
        if not 0.99 <= self._steps_in(update.statistics) <= MOST_STEPS:
            raise BadUpdate("its count of steps is impossible")
        super().add(update)

    def result(self) -> Aggregate:
        result = super().result()
        factor = self._steps_in(result.statistics) / self._steps_in(self.overview.model.statistics)
        return replace(result, delta=result.delta.mul_(factor))
