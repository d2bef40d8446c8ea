"""The one local training loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fedcore.data import Rows
from fedcore.training.optimizers import OPTIMIZERS
from fedcore.training.recipe import Effort, Recipe


class Pull(NamedTuple):
    """Every step adds `strength * weight + offset` to each weight's gradient."""

    strength: float
    offsets: Sequence[Tensor]

    @classmethod
    def towards(cls, anchors: Sequence[Tensor], strength: float) -> "Pull":
        return cls(strength, [-strength * anchor for anchor in anchors])


class Hooks:
    """On the steps of one descent."""

    def start(self, weights: Sequence[Tensor]) -> None:
        """Called with the global weights, before the first step of each task."""

    def pull(self, weights: Sequence[Tensor]) -> Pull | None:
        """Called with the global weights before each task: one site's, or many sites' along a first axis."""
        return None

    def adjust(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Change the gradients in place, before each step."""


class Loss(Protocol):
    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor: ...

    def squared_losses(self, outputs: Tensor, labels: Tensor) -> Tensor: ...


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class Descent(ABC):
    """Yields the gradients of each step, as the model is then."""

    def __init__(self, model: nn.Module, rows: Rows, objective: Loss) -> None:
        self.model, self.rows, self.objective = model, rows, objective
        self.parameters = trainable(model)

    @abstractmethod
    def __iter__(self) -> Iterator[Sequence[Tensor]]: ...

    def effort(self) -> Effort:
        return Effort(0, math.nan, math.nan, math.nan, math.nan)


class Minibatches(Descent):
    def __init__(self, model: nn.Module, rows: Rows, objective: Loss, recipe: Recipe, seed: int) -> None:
        super().__init__(model, rows, objective)
        self._recipe, self._seed = recipe, seed
        self._total, self._squares, self._peak = torch.zeros(3, device=rows.labels.device)
        self._seen, self._first, self._usual = 0, 0.0, min(len(rows), recipe.batch_size)

    def __iter__(self) -> Iterator[Sequence[Tensor]]:
        norms = [m for m in self.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        for norm in norms if self._usual == 1 else ():  # one row has no variance, so use the running one
            norm.eval()
        for batch in _batches(len(self.rows), self._recipe, self._seed, avoid_lone_row=bool(norms)):
            yield self.direction(batch)

    def direction(self, batch: Tensor) -> Sequence[Tensor]:
        """Of the step on this batch."""
        outputs, loss = self.forward(batch)
        found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        count, loss = batch.shape[0], loss.detach()
        self._total.add_(loss, alpha=count)
        self._squares.add_(self.objective.squared_losses(outputs.detach(), self.rows.labels[batch]))
        self._peak = self._peak.maximum(loss if count == self._usual else loss * (count / self._usual))
        self._first = self._first if self._seen else loss.item()
        self._seen += count
        return found

    def forward(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the loss to descend on."""
        outputs = self.rows.outputs(self.model, batch).float()
        return outputs, self.objective.loss(outputs, self.rows.labels[batch])

    def gradients(self, batch: Tensor) -> Sequence[Tensor]:
        """For a look ahead, which is no part of the effort."""
        return torch.autograd.grad(self.forward(batch)[1], self.parameters, materialize_grads=True)

    def effort(self) -> Effort:
        rows = max(self._seen, 1)
        mean, rms = float(self._total) / rows, math.sqrt(self._squares / rows)
        return Effort(self._seen, mean, rms, self._first, float(self._peak))


def train(descent: Descent, recipe: Recipe, rule: Hooks, seed: int, stop: Callable[[], bool]) -> Effort:
    """Train in place until done, or until `stop()` after a step."""
    parameters = descent.parameters
    # Half-precision weights are stepped in float32, where small steps and Adam's epsilon do not vanish.
    weights = [p.detach().to(torch.promote_types(p.dtype, torch.float32)) for p in parameters]
    halves = [(p, weight) for p, weight in zip(parameters, weights, strict=True) if p.dtype != weight.dtype]
    step = OPTIMIZERS[recipe.optimizer](weights, recipe.lr)
    rule.start(weights)
    pull = rule.pull(weights)

    # For dropout. `torch.manual_seed` formats a traceback for each unused kind of device: ten small steps.
    torch.default_generator.manual_seed(seed)
    if weights[0].is_cuda:
        torch.cuda.manual_seed_all(seed)
    decaying = [n for n, weight in enumerate(weights) if recipe.weight_decay and weight.ndim > 1]  # no biases
    descent.model.train()
    for found in descent:
        with torch.no_grad():
            gradients = [g.to_dense().to(w.dtype).contiguous() for g, w in zip(found, weights, strict=True)]
            for place in decaying:
                gradients[place].add_(weights[place], alpha=recipe.weight_decay)
            if pull:
                torch._foreach_add_(gradients, weights, alpha=pull.strength)
                torch._foreach_add_(gradients, list(pull.offsets))
            rule.adjust(weights, gradients)
            step(gradients)
            for parameter, weight in halves:
                parameter.copy_(weight)
        if stop():
            break
    return descent.effort()


def shuffles(count: int, epochs: float, seed: int) -> Iterator[Tensor]:
    """The rows' order in each epoch. Part of an epoch takes that share of the rows."""
    random = torch.Generator().manual_seed(seed)
    for epoch in range(math.ceil(epochs)):
        order = torch.randperm(count, generator=random)
        yield order if epoch + 1 <= epochs else order[: max(2, round(count * (epochs - epoch)))]


def _batches(count: int, recipe: Recipe, seed: int, *, avoid_lone_row: bool) -> Iterator[Tensor]:
    for order in shuffles(count, recipe.epochs if count else 0, seed):
        batches = list(order.split(recipe.batch_size))
        if avoid_lone_row and len(order) % recipe.batch_size == 1:
            batches[-2:] = [torch.cat(batches[-2:])]
        yield from batches
