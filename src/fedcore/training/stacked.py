"""The training loop for dense networks under SGD, for any number of sites at once.

It gives the results of `loop.train`, to rounding. Each layer is one batched product over the sites, and
the step is taken inside the backward pass, so that weight gradients are never stored.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fedcore.data import Rows
from fedcore.layout import Layout
from fedcore.messages import Validation
from fedcore.training.local import LocalRule, Pull
from fedcore.training.loop import shuffles
from fedcore.training.objectives import RowByRow
from fedcore.training.recipe import Recipe

SEGMENT = "trainable.float32"
VALUES_AT_ONCE = 2**21  # of the inputs that are gathered for the next steps


def dense_layers(model: nn.Module, layout: Layout) -> list[str] | None:
    """The prefixes of the layers' names, if the model is only Linear layers with ReLU between them."""
    modules = [(f"{name}.", m) for name, m in model.named_children()] if type(model) is nn.Sequential else []
    modules = modules or [("", model)]
    if type(first := modules[0][1]) is nn.Flatten and (first.start_dim, first.end_dim) == (1, -1):
        modules = modules[1:]
    layers = [name for name, _ in modules[::2]]
    is_dense = [type(module) for _, module in modules] == ([nn.Linear, nn.ReLU] * len(layers))[:-1]
    is_plain = not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    is_whole = list(layout.whole) == [SEGMENT] and len(layout.places) == 2 * len(layers)
    is_once = type(model) is not nn.Sequential or len(model) == len(list(model.children()))
    return layers if is_dense and is_plain and is_whole and is_once else None


class Held(NamedTuple):
    """Several sites' rows, padded to one length."""

    inputs: Tensor
    labels: Tensor
    counts: list[int]

    @classmethod
    def of(cls, rows: Sequence[Rows]) -> "Held":
        inputs = pad_sequence([own.flat() for own in rows], batch_first=True)
        return cls(inputs, pad_sequence([own.labels for own in rows], batch_first=True), list(map(len, rows)))


class Stack:
    """One copy of a network for each site."""

    def __init__(
        self, layers: Sequence[str], layout: Layout, starts: Sequence[Tensor], device: torch.device
    ) -> None:
        self._places = [layout.places[layer + part] for layer in layers for part in ("weight", "bias")]
        shapes = [layout.by_name[layer + "weight"].shape for layer in layers]
        is_shared = all(start is starts[0] for start in starts)
        flat = (
            (starts[0][None] if is_shared else torch.stack(list(starts))).to(device).expand(len(starts), -1)
        )
        parts = [
            flat[:, place.start : place.stop].clone(memory_format=torch.contiguous_format)
            for place in self._places
        ]
        self._weights = [part.view(-1, *shape) for part, shape in zip(parts[::2], shapes, strict=True)]
        self._biases = [part[:, None] for part in parts[1::2]]

    def flat(self) -> Sequence[Tensor]:
        """Each site's weights, in the layout's order."""
        parts = sorted(zip(self._places, self._parameters, strict=True), key=lambda pair: pair[0].start)
        # Each in memory of its own, or one slow site's update would keep the whole stack alive.
        return list(map(torch.cat, zip(*(part.flatten(1).cpu() for _, part in parts), strict=True)))

    @property
    def _parameters(self) -> list[Tensor]:
        return [part for pair in zip(self._weights, self._biases, strict=True) for part in pair]

    @torch.inference_mode()
    def validate(self, held: Held, objective: RowByRow) -> list[Validation | None]:
        outputs = _forward(self._weights, self._biases, held.inputs)[-1].cpu()
        credit = objective.credit(outputs.flatten(0, 1), held.labels.cpu().flatten()).view(outputs.shape[:2])
        real = torch.arange(credit.shape[1]) < torch.tensor(held.counts)[:, None]
        sums = (credit * real).sum(dim=1).tolist()
        return [
            Validation(count, total) if count else None
            for count, total in zip(held.counts, sums, strict=True)
        ]

    @torch.inference_mode()
    def train(
        self,
        rows: Sequence[Rows],
        objective: RowByRow,
        recipe: Recipe,
        rule: LocalRule,
        seeds: Sequence[int],
        withdrawn: Callable[[], bool],
    ) -> list[float]:
        """Each site's mean loss. The sites come largest first, so those still training are the first few."""
        device, width = self._weights[0].device, self._weights[0].shape[2]
        sizes = list(map(len, rows))
        batch = max(1, min(recipe.batch_size, max(sizes[0], 256)))
        steps = [math.ceil(size / batch) for size in sizes]
        span = batch * max(1, min(steps[0], VALUES_AT_ONCE // (len(rows) * batch * width)))
        inputs = torch.zeros(len(rows), span, width, device=device)
        labels = rows[0].labels.new_zeros(len(rows), span)
        left, pull = torch.tensor(sizes, device=device)[:, None], rule.pull(self._parameters)
        totals = torch.zeros(len(rows), dtype=torch.float64, device=device)
        for orders in zip(
            *(shuffles(size, recipe.epochs, seed) for size, seed in zip(sizes, seeds, strict=True)),
            strict=True,
        ):
            for start in range(0, sizes[0], span):
                if withdrawn():
                    break
                for own, order, own_inputs, own_labels in zip(rows, orders, inputs, labels, strict=True):
                    if start < len(order):
                        own.gather(
                            order if len(order) <= span else order[start : start + span],
                            own_inputs,
                            own_labels,
                        )
                place = torch.arange(start, start + span, device=device)
                counts = (left - place // batch * batch).clamp(1, batch)  # the rows in each row's batch
                shares = (place < left) / counts
                losses = torch.zeros_like(shares)
                for first in range(0, min(span, sizes[0] - start), batch):
                    active = (
                        sum(count * batch > start + first for count in steps)
                        if steps[-1] < steps[0]
                        else len(rows)
                    )
                    cut = slice(active), slice(first, first + batch)
                    losses[cut] = self._step(inputs[cut], labels[cut], shares[cut], objective, recipe, pull)
                totals += torch.where(place < left, losses, 0).sum(dim=1, dtype=torch.float64)
        means: list[float] = (totals / (left[:, 0] * recipe.epochs).clamp(min=1)).tolist()
        return means

    def _step(
        self,
        inputs: Tensor,
        labels: Tensor,
        shares: Tensor,
        objective: RowByRow,
        recipe: Recipe,
        pull: Pull | None,
    ) -> Tensor:
        active, lr = len(inputs), recipe.lr
        weights, biases = self._weights, self._biases
        if active < len(weights[0]):
            weights, biases = [w[:active] for w in weights], [b[:active] for b in biases]
        *activations, outputs = _forward(weights, biases, inputs)
        losses, slopes = objective.losses_and_slopes(outputs, labels)
        slopes *= shares[:, :, None]
        kept = 1 - lr * (pull.strength if pull else 0)
        for layer in reversed(range(len(weights))):
            below = (
                torch.ops.aten.threshold_backward(slopes @ weights[layer], activations[layer], 0)
                if layer
                else slopes
            )
            weights[layer].baddbmm_(
                slopes.mT, activations[layer], beta=kept - lr * recipe.weight_decay, alpha=-lr
            )
            (biases[layer].mul_(kept) if pull else biases[layer]).sub_(
                slopes.sum(dim=1, keepdim=True), alpha=lr
            )
            slopes = below
        for parameter, offset in zip(self._parameters, pull.offsets, strict=True) if pull else ():
            parameter[:active].sub_(offset[:active], alpha=lr)
        return losses


def _forward(weights: Sequence[Tensor], biases: Sequence[Tensor], inputs: Tensor) -> list[Tensor]:
    """Each layer's input, and last the outputs."""
    activations = [inputs]
    for weight, bias in zip(weights, biases, strict=True):
        outputs = torch.baddbmm(bias, activations[-1], weight.mT)
        activations.append(outputs if weight is weights[-1] else outputs.relu_())
    return activations
