"""One task's training at one site, as a local rule sees it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from fedcore.data import Rows
from fedcore.messages import Task
from fedcore.training.loop import Descent, Hooks, Loss, Minibatches, Pull, train
from fedcore.training.recipe import Effort, Recipe


@dataclass(frozen=True)
class Lesson:
    model: nn.Module
    rows: Rows
    objective: Loss
    recipe: Recipe
    seed: int
    stop: Callable[[], bool]
    task: Task

    def but(self, **recipe: Any) -> "Lesson":
        """With another recipe, such as `epochs=5`."""
        return replace(self, recipe=self.recipe._replace(**recipe))

    def minibatches(self, only: Iterable[nn.Parameter] | None = None) -> Minibatches:
        descent = Minibatches(self.model, self.rows, self.objective, self.recipe, self.seed)
        descent.parameters = descent.parameters if only is None else list(only)
        return descent

    def run(self, hooks: Hooks | None = None, descent: Descent | None = None) -> Effort:
        """Train the model in place."""
        return train(descent or self.minibatches(), self.recipe, hooks or Hooks(), self.seed, self.stop)


@dataclass
class Towards(Hooks):
    """Adds strength/2 times the squared distance from the anchors to the loss."""

    anchors: Sequence[Tensor]
    strength: float

    def pull(self, weights: Sequence[Tensor]) -> Pull:
        return Pull.towards(self.anchors, self.strength)
