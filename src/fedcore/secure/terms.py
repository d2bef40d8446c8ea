"""What a site puts into a secure sum."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fedcore.aggregation.sums import length
from fedcore.layout import Layout, Tensors, Weights, specs_of
from fedcore.messages import Reply, Step
from fedcore.secure.ring import Buffer, Ring
from fedcore.wire.frames import TensorSpec


class Term:
    """Sums, which are added as they are."""

    def __init__(self, sums: Tensors) -> None:
        self.ring, self._sums = Ring(0, specs_of(sums)), sums

    def encoded(self, terms: Step) -> Buffer:
        return self.ring.encode(torch.empty(0), 0, self._sums)


class Figures(NamedTuple):
    """Those that go with an update."""

    peak: float = 0  # its largest change, times its weight: their sum shows whether the range was enough
    balance: float = 0  # for adaptive clipping
    validation_rows: float = 0
    correct: float = 0
    loss_rows: float = 0
    loss: float = 0
    accuracy_rows: float = 0
    accuracy: float = 0


def ring_for_updates(layout: Layout, size: int) -> Ring:
    buffers = sum(spec.shape[0] for spec in layout.buffers.values())
    counts: Mapping[str, int] = {"buffers": buffers, "figures": len(Figures._fields)}
    return Ring(size, {name: TensorSpec("float64", (count,)) for name, count in counts.items()})


class UpdateTerm(Term):
    def __init__(self, layout: Layout, update: Weights, reply: Reply, *, clips: bool) -> None:
        """With `clips`, the sum's bound is one on this update's length too."""
        self.ring = ring_for_updates(layout, len(update.trainable))
        self._update, self._reply, self._clips = update, reply, clips

    def encoded(self, terms: Step) -> Buffer:
        (delta, statistics, counters), weight, reply = self._update, terms.weights[0], self._reply
        scale, figures = weight / terms.bound, Figures(0, 0, *(reply.validation or (0, 0)))._asdict()
        if self._clips:
            scale *= terms.bound / max(terms.bound, own := length(delta))
            figures["balance"] = 0.5 if own <= terms.bound else -0.5
        else:
            low, high = delta.aminmax()
            figures["peak"] = weight * max(-float(low), float(high))
        for name, value in reply.finite_metrics().items():
            if name in ("loss", "accuracy"):
                figures |= {name: value * reply.examples, f"{name}_rows": reply.examples}
        sums: dict[str, Tensor] = {
            "buffers": weight * torch.cat([statistics.double(), counters.double()]),
            "figures": torch.tensor([*figures.values()], dtype=torch.float64),
        }
        return self.ring.encode(delta, scale, sums, truncate=self._clips)  # rounding up would break the bound
