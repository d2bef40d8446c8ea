"""Rules under which a site's model is made at the end, from the global one."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import Tensor

from fedcore.pieces import Positive
from fedcore.training.lesson import Lesson
from fedcore.training.local import LOCAL_RULES, LocalRule
from fedcore.training.loop import Minibatches
from fedcore.training.recipe import Effort
from fedcore.training.rules.second import set_weights, weights_of

DIFFERENCE = 1e-3  # the step of the finite difference that stands for the Hessian
MOST_ROWS = 1024  # in the step that adapts a model


@LOCAL_RULES.register("finetune")
class FineTune(LocalRule):
    """Each site trains the final model on its own rows, at a rate that falls from `rate` times the job's."""

    def __init__(self, *, epochs: PositiveInt = 5, rate: Positive = 0.5) -> None:
        self._epochs, self._rate = epochs, rate

    def personalise(self, lesson: Lesson) -> None:
        for epoch in range(self._epochs):
            lr = lesson.recipe.lr * self._rate * (1 - epoch / self._epochs)
            replace(lesson, seed=lesson.seed ^ epoch).but(epochs=1, lr=lr).run()


@LOCAL_RULES.register("per-fedavg")
class PerFedAvg(LocalRule):
    """Per-FedAvg: a global model that one step of size alpha adapts to any site (Fallah et al. 2020)."""

    def __init__(self, *, alpha: Positive | None = None, hessian: bool = False) -> None:
        self._alpha, self._hessian, self.cost = alpha, hessian, 4 if hessian else 2

    @property
    def _step(self) -> float:
        return self._alpha or self.job.lr / 5

    def train(self, lesson: Lesson) -> Effort:
        return lesson.run(descent=_LookAhead(lesson, self._step, self._hessian))

    def personalise(self, lesson: Lesson) -> None:
        step = lesson.but(optimizer="sgd", lr=self._step, epochs=1, batch_size=MOST_ROWS)
        replace(step, stop=lambda: True).run()


class _LookAhead(Minibatches):
    def __init__(self, lesson: Lesson, alpha: float, hessian: bool) -> None:
        super().__init__(lesson.model, lesson.rows, lesson.objective, lesson.recipe, lesson.seed)
        self._alpha, self._hessian = alpha, hessian
        self._random = torch.Generator().manual_seed(lesson.seed ^ 1)

    def direction(self, batch: Tensor) -> Sequence[Tensor]:
        start = weights_of(self.model)
        self._move(start, self.gradients(self._another()), -self._alpha)
        found = super().direction(batch)
        if self._hessian:
            third, sides = self._another(), []
            for size in (DIFFERENCE, -DIFFERENCE):
                self._move(start, found, size)
                sides.append(self.gradients(third))
            size = self._alpha / (2 * DIFFERENCE)
            found = [g - size * (ahead - behind) for g, ahead, behind in zip(found, *sides, strict=True)]
        set_weights(self.model, start)
        return found

    def _move(self, start: Sequence[Tensor], direction: Sequence[Tensor], size: float) -> None:
        set_weights(self.model, [own + size * along for own, along in zip(start, direction, strict=True)])

    def _another(self) -> Tensor:
        rows, size = len(self.rows), self._recipe.batch_size
        if rows > 10 * size:  # a shuffle for each step would be quadratic in the rows
            return torch.randint(rows, (size,), generator=self._random)
        return torch.randperm(rows, generator=self._random)[:size]
