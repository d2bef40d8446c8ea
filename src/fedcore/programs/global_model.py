"""The model that the federation trains, and the arithmetic that turns replies into its next version."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedcore.aggregation import Aggregate, ServerStep
from fedcore.compression.broadcast import Trail, publish
from fedcore.compression.transfer import Transfer
from fedcore.errors import BadUpdate, Diverged
from fedcore.layout import Layout, Tensors, Weights, is_finite


@dataclass(frozen=True)
class GlobalModel:
    """One version. It never changes, so a slow download can go on reading it.

    `segments` are what sites get. `weights` also hold what half precision or an encoded step has left out
    of those, so small steps add up.
    """

    layout: Layout
    weights: Weights
    segments: Tensors
    version: int
    trail: Trail = field(default_factory=Trail)

    @classmethod
    def of(cls, layout: Layout, weights: Weights, version: int) -> "GlobalModel":
        return cls(layout, weights, layout.narrow(weights), version)

    def checked(self, delta: Tensor, buffers: Tensors) -> Weights:
        """A site's change, with its buffers as they are."""
        layout = self.layout
        weights = Weights(
            delta, layout.widen_role(buffers, "statistic"), layout.widen_role(buffers, "counter")
        )
        if not (is_finite(weights.trainable) and is_finite(weights.statistics)):
            raise Diverged("it holds NaN or infinity; if training diverged, lower the learning rate")
        for name in layout.variances:
            if (layout.view(buffers, name) < 0).any():
                raise BadUpdate(f"the variance '{name}' is negative")
        return weights

    def stepped(
        self, aggregate: Aggregate, step: ServerStep, discount: float, transfer: Transfer
    ) -> "GlobalModel":
        """The next version. Only trainable entries see the server's optimiser."""
        remembered = dict(step.state)
        weights = Weights(
            step.apply(self.weights.trainable, aggregate.delta),
            torch.lerp(self.weights.statistics, aggregate.statistics, step.statistics_rate * discount),
            aggregate.counters,
        )
        model = GlobalModel.of(self.layout, weights, self.version + 1)
        try:
            if transfer.codec.both:
                trainable, trail = publish(
                    transfer, self.segments, self.trail, weights.trainable, self.version
                )
                model = replace(model, segments={**model.segments, **trainable}, trail=trail)
            if not all(map(is_finite, [*model.segments.values(), *step.state.values()])):
                raise BadUpdate("the aggregate made the model overflow, or not a number")
        except BadUpdate:
            step.state = remembered
            raise
        transfer.codec.moved(self.weights.trainable, weights.trainable)
        return model
