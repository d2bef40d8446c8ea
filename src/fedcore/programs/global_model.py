"""The model that the federation trains, and the arithmetic that turns replies into its next version."""

from dataclasses import dataclass

import torch

from fedcore.aggregation import Aggregate, ServerStep
from fedcore.errors import BadUpdate, Diverged
from fedcore.layout import Layout, Tensors, Weights, is_finite


@dataclass(frozen=True)
class GlobalModel:
    """One version. It never changes, so a slow download can go on reading it.

    `weights` are float32 even where `segments` are half precision, so small steps add up.
    """

    layout: Layout
    weights: Weights
    segments: Tensors
    version: int

    @classmethod
    def of(cls, layout: Layout, weights: Weights, version: int) -> "GlobalModel":
        return cls(layout, weights, layout.narrow(weights), version)

    def change(self, trained: Tensors, start: Tensors) -> Weights:
        """A site's weights as a change from `start`, with its buffers as they are. Overwrites `trained`."""
        weights = self.layout.widen(trained)
        weights.trainable.sub_(self.layout.widen_role(start, "trainable"))
        if not (is_finite(weights.trainable) and is_finite(weights.statistics)):
            raise Diverged("it holds NaN or infinity; if training diverged, lower the learning rate")
        for name in self.layout.variances:
            if (self.layout.view(trained, name) < 0).any():
                raise BadUpdate(f"the variance '{name}' is negative")
        return weights

    def stepped(self, aggregate: Aggregate, step: ServerStep, discount: float) -> "GlobalModel":
        """The next version. Only trainable entries see the server's optimiser."""
        remembered = dict(step.state)
        weights = Weights(
            step.apply(self.weights.trainable, aggregate.delta),
            torch.lerp(self.weights.statistics, aggregate.statistics, step.statistics_rate * discount),
            aggregate.counters,
        )
        model = GlobalModel.of(self.layout, weights, self.version + 1)
        if not all(map(is_finite, [*model.segments.values(), *step.state.values()])):
            step.state = remembered
            raise BadUpdate("the aggregate made the model overflow, or not a number")
        return model
