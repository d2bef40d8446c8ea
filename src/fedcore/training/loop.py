"""The one local training loop."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fedcore.data import Rows
from fedcore.training.local import LocalRule
from fedcore.training.objectives import Objective
from fedcore.training.optimizers import OPTIMIZERS
from fedcore.training.recipe import Effort, Recipe


def train(
    model: nn.Module,
    rows: Rows,
    objective: Objective,
    recipe: Recipe,
    rule: LocalRule,
    seed: int,
    stop: Callable[[], bool],
) -> Effort:
    """Train in place until done, or until `stop()` after a step."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # Half-precision weights are stepped in float32, where small steps and Adam's epsilon do not vanish.
    weights = [p.detach().to(torch.promote_types(p.dtype, torch.float32)) for p in parameters]
    halves = [(p, weight) for p, weight in zip(parameters, weights, strict=True) if p.dtype != weight.dtype]
    step = OPTIMIZERS[recipe.optimizer](weights, recipe.lr)
    rule.start(weights)
    pull = rule.pull(weights)

    torch.manual_seed(seed)  # for dropout
    model.train()
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    if min(len(rows), recipe.batch_size) == 1:  # one row has no variance, so use the running one
        for norm in norms:
            norm.eval()

    total, squares, peak = torch.zeros(3, device=rows.labels.device)
    seen, first = 0, 0.0
    for batch in _batches(len(rows), recipe, seed, avoid_lone_row=bool(norms)):
        outputs, labels = rows.outputs(model, batch).float(), rows.labels[batch]
        loss = objective.loss(outputs, labels)
        found = torch.autograd.grad(loss, parameters, materialize_grads=True)
        with torch.no_grad():
            gradients = [g.to_dense().to(w.dtype).contiguous() for g, w in zip(found, weights, strict=True)]
            for gradient, weight in zip(gradients, weights, strict=True):
                if recipe.weight_decay and weight.ndim > 1:  # biases are free
                    gradient.add_(weight, alpha=recipe.weight_decay)
            for gradient, weight, offset in (
                zip(gradients, weights, pull.offsets, strict=True) if pull else ()
            ):
                gradient.add_(weight, alpha=pull.strength if pull else 0).add_(offset)
            rule.adjust(weights, gradients)
            step(gradients)
            for parameter, weight in halves:
                parameter.copy_(weight)
            total.add_(loss, alpha=len(batch))
            squares.add_(objective.squared_losses(outputs, labels))
            peak = peak.maximum(loss * (len(batch) / min(len(rows), recipe.batch_size)))
        first = first if seen else loss.item()
        seen += len(batch)
        if stop():
            break
    return Effort(seen, float(total) / max(seen, 1), math.sqrt(squares / max(seen, 1)), first, float(peak))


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
