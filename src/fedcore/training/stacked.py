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
from fedcore.training.local import LocalRule
from fedcore.training.loop import Pull, shuffles
from fedcore.training.objectives import RowByRow
from fedcore.training.recipe import Effort, Recipe

SEGMENT = "trainable.float32"
VALUES_AT_ONCE = 2**21  # of the inputs that are gathered for the next steps
STEPS_AT_ONCE = 64  # between two looks at whether to stop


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
        stop: Callable[[], bool],
    ) -> list[Effort]:
        """The sites come largest first, so those still training are the first few."""
        device, width = self._weights[0].device, self._weights[0].shape[2]
        batch = max(1, min(recipe.batch_size, max(len(rows[0]), 256)))
        at_once = min(math.ceil(len(rows[0]) / batch), VALUES_AT_ONCE // (len(rows) * batch * width))
        span = batch * max(1, min(at_once, STEPS_AT_ONCE))
        inputs = torch.zeros(len(rows), span, width, device=device)
        labels = rows[0].labels.new_zeros(len(rows), span)
        pull = rule.pull(self._parameters)
        seen, totals, squares, firsts, peaks = torch.zeros(5, len(rows), dtype=torch.float64, device=device)
        epochs = zip(
            *(shuffles(len(r), recipe.epochs, s) for r, s in zip(rows, seeds, strict=True)), strict=True
        )
        spans = ((orders, start) for orders in epochs for start in range(0, len(orders[0]), span))
        for number, (orders, start) in enumerate(spans):
            sizes = [order.shape[0] - start for order in orders]
            for own, order, own_inputs, own_labels in zip(rows, orders, inputs, labels, strict=True):
                if start < order.shape[0]:
                    is_whole = order.shape[0] <= span
                    own.gather(order if is_whole else order[start : start + span], own_inputs, own_labels)
            left, place = torch.tensor(sizes, device=device)[:, None], torch.arange(span, device=device)
            counts = (left - place // batch * batch).clamp(1, batch)  # the rows in each row's batch
            real = place < left
            shares = real / counts
            losses = torch.zeros_like(shares)
            for first in range(0, min(span, sizes[0]), batch):
                active = len(rows) if sizes[-1] > first else sum(size > first for size in sizes)
                cut = slice(active), slice(first, first + batch)
                losses[cut] = self._step(inputs[cut], labels[cut], shares[cut], objective, recipe, pull)
            losses = torch.where(real, losses, 0)
            squares += losses.square().sum(dim=1)
            sums = losses.view(len(rows), -1, batch).sum(dim=2, dtype=torch.float64)
            seen += real.sum(dim=1)
            totals += sums.sum(dim=1)
            firsts, peaks = firsts if number else sums[:, 0], peaks.maximum(sums.amax(dim=1))
            if stop():
                break
        full = torch.tensor(list(map(len, rows)), device=device).clamp(1, batch)
        means = torch.stack(
            [
                totals / seen.clamp(min=1),
                (squares / seen.clamp(min=1)).sqrt(),
                firsts / full.minimum(seen).clamp(min=1),
                peaks / full,
            ]
        )
        return list(map(Effort, seen.long().tolist(), *means.tolist()))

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
